description: A driven phase boundary, 40 nm wide, that crosses 1.6 micrometres.
domain: {x: [0, 4e-6], t: [0, 0.2]}
fields: phi
parameters: {D: 2e-13, M: 1000, a: 0.1, width: sqrt(2*D/M), speed: sqrt(2*D*M)*(0.5 - a)}
equations: phi_t = D*phi_xx + M*phi*(1 - phi)*(phi - a)
conditions:
  - phi(x, 0) = (1 - tanh((x - 1e-6)/(2*width)))/2
  - dn(phi) = 0 on boundary
exact: {phi: (1 - tanh((x - 1e-6 - speed*t)/(2*width)))/2}

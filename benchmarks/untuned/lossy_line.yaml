description: Voltage and current ring down on a distortionless line that is shorted at both ends.
domain: {x: [0, 30], t: [0, 4e-7]}
fields: [V, I]
parameters: {L: 2.5e-7, C: 1e-10, a: 3e6, k: pi/30, w: pi/30*2e8}
equations:
  - V_x = -L*(I_t + a*I)
  - I_x = -C*(V_t + a*V)
conditions:
  - V(x, 0) = 5*sin(k*x)
  - I(x, 0) = 0
  - V = 0 on boundary
exact:
  V: 5*exp(-a*t)*sin(k*x)*cos(w*t)
  I: -0.1*exp(-a*t)*cos(k*x)*sin(w*t)

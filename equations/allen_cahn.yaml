name: Allen-Cahn equation
description: >-
  Two phases separate, with sharp interfaces. The set-up is that of the maziarraissi/PINNs
  repository.
domain: {x: [-1, 1], t: [0, 1]}
periodic: x
fields: u
equations: u_t = 1e-4*u_xx + 5*u - 5*u^3
conditions: u(x, 0) = x^2*cos(pi*x)

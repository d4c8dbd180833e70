name: Burgers' equation
description: >-
  A sine steepens into a thin viscous front. The set-up is that of the maziarraissi/PINNs
  repository.
domain: {x: [-1, 1], t: [0, 1]}
fields: u
parameters: {nu: 0.01/pi}
equations: u_t + u*u_x = nu*u_xx
conditions:
  - u(x, 0) = -sin(pi*x)
  - u = 0 on boundary

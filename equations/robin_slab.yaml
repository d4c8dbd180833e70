name: Slab cooled by convection
description: >-
  One side is insulated, and the other has a Biot number of 2. A textbook problem.
domain: {x: [0, 1], t: [0, 1]}
fields: u
equations: u_t = u_xx
conditions:
  - u(x, 0) = 1
  - u_x(0, t) = 0
  - u_x(1, t) = -2*u(1, t)

name: Disk warmed by convection
description: >-
  A region in Cartesian coordinates, with a Robin condition on its rim. A textbook problem.
domain: {x: [-1, 1], y: [-1, 1], t: [0, 3]}
region:
  rim: x^2 + y^2 < 1
fields: u
equations: u_t = laplace(u)
conditions:
  - u(x, y, 0) = 0
  - dn(u) = -0.5*(u - 1) on rim

name: Poisson's equation on a square
description: >-
  A smooth source, with values given on all four sides. Example 3 of Liu, Shi, Guo and Yuan (2021),
  doi 10.16559/j.cnki.2095-2295.2021.01.001.
domain: {x: [0, 1], y: [0, 1]}
fields: phi
equations: phi_xx + phi_yy = exp(-x)*(x - 2 + y^3 + 6*y)
conditions:
  - phi(0, y) = y^3
  - phi(1, y) = (1 + y^3)/exp(1)
  - phi(x, 0) = x*exp(-x)
  - phi(x, 1) = (1 + x)*exp(-x)
exact:
  phi: exp(-x)*(x + y^3)

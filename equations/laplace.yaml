name: Laplace's equation on a square
description: >-
  Three sides are held at zero and the fourth at a sine. Example 2 of Liu, Shi, Guo and Yuan (2021),
  doi 10.16559/j.cnki.2095-2295.2021.01.001.
domain: {x: [0, 1], y: [0, 1]}
fields: phi
equations: laplace(phi) = 0
conditions:
  - phi(0, y) = 0
  - phi(1, y) = 0
  - phi(x, 0) = 0
  - phi(x, 1) = sin(pi*x)
exact:
  phi: sin(pi*x)*sinh(pi*y)/sinh(pi)

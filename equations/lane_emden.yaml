name: Lane-Emden equation
description: >-
  A nonlinear initial value problem with a coefficient that is singular at x = 0. Example 1 of Liu,
  Shi, Guo and Yuan (2021), doi 10.16559/j.cnki.2095-2295.2021.01.001.
domain: {x: [0, 1]}
fields: psi
equations: psi'' + 2/x*psi' + 4*(2*exp(psi) + exp(psi/2)) = 0
conditions:
  - psi(0) = 0
  - psi'(0) = 0
exact:
  psi: -2*log(1 + x^2)

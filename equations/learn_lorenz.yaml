name: Lorenz's system, with its parameters drawn from ranges
description: >-
  For 'pdsl train', with windows of 100 steps of 0.01. The set-up follows Wu, Chang, Lang, Pan and Gong.
domain: {t: [0, 100]}
fields: [x, y, z]
unknowns:
  sigma: {range: [9, 15]}
  gamma: {range: [23.5, 28.5]}
  beta: {range: [1.4, 2.8]}
equations:
  - x' = sigma*(y - x)
  - y' = x*(gamma - z) - y
  - z' = x*y - beta*z
conditions:
  - x(0) = -10
  - y(0) = 10
  - z(0) = 20

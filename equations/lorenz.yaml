name: Lorenz system
description: >-
  Five time units on the chaotic attractor. The set-up follows Wu, Chang, Lang, Pan and Gong.
domain: {t: [0, 5]}
fields: [x, y, z]
parameters: {sigma: 10, gamma: 28, beta: 8/3}
equations:
  - x' = sigma*(y - x)
  - y' = x*(gamma - z) - y
  - z' = x*y - beta*z
conditions:
  - x(0) = -10
  - y(0) = 10
  - z(0) = 20

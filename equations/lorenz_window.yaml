name: Lorenz's parameters from a short record
description: >-
  The readings are made up: a run with sigma = 14, gamma = 24 and beta = 1.5 from (-6, -8, 20), and noise of 0.1.
domain: {t: [0, 1]}
fields: [x, y, z]
unknowns:
  sigma: {range: [9, 15]}
  gamma: {range: [22, 30]}
  beta: {range: [1, 3]}
  x0: {range: [-25, 25]}
  y0: {range: [-30, 30]}
  z0: {range: [0, 50]}
data: lorenz_window.csv
equations:
  - x' = sigma*(y - x)
  - y' = x*(gamma - z) - y
  - z' = x*y - beta*z
conditions:
  - x(0) = x0
  - y(0) = y0
  - z(0) = z0

name: Conductivity under 50% noise
description: >-
  The readings are made up: the slab's series solution with k = 1, and noise of half of each value.
domain: {x: [0, 1], t: [0, 1]}
fields: T
unknowns:
  k: {guess: 0.3, range: [0.001, 10]}
data: conductivity_noisy.csv
noise: 0.5*T
equations: T_t = k*T_xx
conditions:
  - T(x, 0) = 0
  - -k*T_x(0, t) = 1
  - T_x(1, t) = 0

name: Plate with four holes
description: >-
  Steady conduction from a warm rim to cold holes. The set-up is from the PINNacle benchmark
  (i207M/PINNacle).
domain: {x: [-0.5, 0.5], y: [-0.5, 0.5]}
region:
  holes: (abs(x) - 0.3)^2 + (abs(y) - 0.3)^2 > 0.1^2
fields: u
equations: laplace(u) = 0
conditions:
  - u = 1 on box
  - u = 0 on holes

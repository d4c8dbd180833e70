name: Robertson's kinetics
description: >-
  Robertson's three reactions, the classic stiff system.
domain: {t: [0, 1e4]}
fields: [A, B, C]
equations:
  - A' = -0.04*A + 1e4*B*C
  - B' = 0.04*A - 1e4*B*C - 3e7*B^2
  - C' = 3e7*B^2
conditions:
  - A(0) = 1
  - B(0) = 0
  - C(0) = 0

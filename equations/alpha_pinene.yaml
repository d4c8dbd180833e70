name: Isomerisation of alpha-pinene
description: >-
  Five rate constants from measured concentrations. The readings are those of the COPS test set.
domain: {t: [0, 36420]}
fields: [y1, y2, y3, y4, y5]
unknowns:
  k1: {range: [1e-7, 1e-2]}
  k2: {range: [1e-7, 1e-2]}
  k3: {range: [1e-7, 1e-2]}
  k4: {range: [1e-7, 1e-2]}
  k5: {range: [1e-7, 1e-2]}
data: alpha_pinene.csv
noise: 1
equations:
  - y1' = -(k1 + k2)*y1
  - y2' = k1*y1
  - y3' = k2*y1 - (k3 + k4)*y3 + k5*y5
  - y4' = k3*y3
  - y5' = k4*y3 - k5*y5
conditions:
  - y1(0) = 100
  - y2(0) = 0
  - y3(0) = 0
  - y4(0) = 0
  - y5(0) = 0

name: Plate cooled by convection
description: >-
  The NAFEMS T4 benchmark, in SI units. Its reference value is T = 18.3 at x = 0.6, y = 0.2.
domain: {x: [0, 0.6], y: [0, 1]}
fields: T
parameters: {k: 52, h: 750, T_inf: 0}
equations: k*laplace(T) = 0
conditions:
  - T(x, 0) = 100
  - T_x(0, y) = 0
  - -k*T_x(0.6, y) = h*(T(0.6, y) - T_inf)
  - -k*T_y(x, 1) = h*(T(x, 1) - T_inf)

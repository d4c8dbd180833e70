name: Heated cylinder
description: >-
  Steady axisymmetric conduction, with no condition on the axis. Made from its exact solution.
domain: {r: [0, 1], z: [0, 1]}
coordinates: cylindrical
fields: T
equations: laplace(T) = -(3 + r^2)*exp(z)
conditions:
  - T(1, z) = 0
  - T(r, 0) = 1 - r^2
  - T_z(r, 1) = T(r, 1)
exact:
  T: (1 - r^2)*exp(z)

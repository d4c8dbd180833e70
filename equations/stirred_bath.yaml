name: Wall against a stirred bath
description: >-
  The bath has one temperature, and exchanges heat with the wall. mu is a root of tan(mu) = -mu,
  which the exact solution needs. A textbook problem.
domain: {x: [0, 1], t: [0, 1]}
fields: {T: [x, t], bath: [t]}
parameters: {mu: 2.028757838110434}
equations:
  - T_t = T_xx
  - bath' = -T_x(1, t)
conditions:
  - T(x, 0) = cos(mu*x)
  - bath(0) = cos(mu)
  - T_x(0, t) = 0
  - T(1, t) = bath(t)
exact:
  T: exp(-mu^2*t)*cos(mu*x)
  bath: exp(-mu^2*t)*cos(mu)

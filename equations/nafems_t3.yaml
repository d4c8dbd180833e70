name: Slab with a sinusoidal surface temperature
description: >-
  The NAFEMS T3 benchmark, in SI units. Its reference value is T = 36.6 at x = 0.08, t = 32.
domain: {x: [0, 0.1], t: [0, 32]}
fields: T
parameters: {k: 35, rho: 7200, c: 440.5}
equations: rho*c*T_t = k*T_xx
conditions:
  - T(x, 0) = 0
  - T(0, t) = 0
  - T(0.1, t) = 100*sin(pi*t/40)

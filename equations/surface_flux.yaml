name: Surface heat flux from buried sensors
description: >-
  A steel plate in SI units. The readings are made up: a flux that rises from t = 10 to 100 kW/m^2 at t = 25
  and is gone at t = 40, and noise of 0.2 K.
domain: {x: [0, 0.02], t: [0, 60]}
fields: T
parameters: {k: 15, rho: 7900, c: 460}
unknowns:
  q: {of: [t], guess: 0}
data: surface_flux.csv
equations: rho*c*T_t = k*T_xx
conditions:
  - T(x, 0) = 293
  - -k*T_x(0, t) = q
  - T_x(0.02, t) = 0

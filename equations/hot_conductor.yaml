name: Conductor with internal heating
description: >-
  The conductivity rises with temperature, so the flux condition is nonlinear. A textbook problem.
domain: {x: [0, 0.5]}
fields: T
equations: diff((100 + 20*(T - 25))*T_x, x) = -1e5
conditions:
  - T(0) = 100
  - (100 + 20*(T(0.5) - 25))*T_x(0.5) = 100
exact:
  T: 20 + sqrt(6400 + 5010*x - 5000*x^2)

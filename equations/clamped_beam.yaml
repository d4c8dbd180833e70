name: Clamped beam
description: >-
  An Euler-Bernoulli beam under a uniform load, in SI units. A textbook problem.
domain: {x: [0, 2]}
fields: w
parameters: {E: 2.1e11, I: 8e-6, q: 5000}
equations: E*I*w_xxxx = -q
conditions:
  - w(0) = 0
  - w_x(0) = 0
  - w(2) = 0
  - w_x(2) = 0
exact:
  w: -q*x^2*(2 - x)^2/(24*E*I)

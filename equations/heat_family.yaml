name: Heat for a range of conductivities
description: >-
  One solve gives the solution for every k. A textbook problem.
domain: {x: [0, 1], k: [0.1, 1], t: [0, 1]}
family: k
fields: u
equations: u_t = k*u_xx
conditions:
  - u(x, k, 0) = sin(pi*x)
  - u(0, k, t) = 0
  - u(1, k, t) = 0
exact:
  u: exp(-k*pi^2*t)*sin(pi*x)

name: Poisson's equation in five dimensions
description: >-
  Too many dimensions for a fine grid. The set-up is from the PINNacle benchmark (i207M/PINNacle).
domain: {x1: [0, 1], x2: [0, 1], x3: [0, 1], x4: [0, 1], x5: [0, 1]}
fields: u
define:
  g: sin(pi*x1/2) + sin(pi*x2/2) + sin(pi*x3/2) + sin(pi*x4/2) + sin(pi*x5/2)
equations: -laplace(u) = pi^2/4*g
conditions: u = g on boundary
exact:
  u: g

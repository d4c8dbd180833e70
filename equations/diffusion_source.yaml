name: Diffusion with a source
description: >-
  A variable coefficient in flux form. Case 2 of the paper on the coupled encoder-decoder ConvLSTM,
  with its source corrected.
domain: {x: [0, 1], y: [0, 1], t: [0, 1]}
fields: u
define:
  r: 1 + x^2 + y^2
  s: sin(pi*x/2)*cos(pi*y/2)
  f: s*(1 + pi^2*t*(1 + x^2 + y^2)/2) - pi*x*t*cos(pi*x/2)*cos(pi*y/2) + pi*y*t*sin(pi*x/2)*sin(pi*y/2)
equations: u_t - div(r*grad(u)) = f
conditions:
  - u(x, y, 0) = 0
  - u = t*s on boundary
exact:
  u: t*s

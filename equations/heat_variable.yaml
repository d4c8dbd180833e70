name: Heat with a variable diffusivity
description: >-
  The diffusivity vanishes in one corner. Case 1 of the paper on the coupled encoder-decoder
  ConvLSTM, with C = 1.
domain: {x: [0, 1], y: [0, 1], t: [0, 1]}
fields: u
define:
  r: (x^2 + y^2)/4
equations: u_t = r*laplace(u)
conditions:
  - u(x, y, 0) = x^2 + y^2
  - u = exp(t)*(x^2 + y^2) on boundary
exact:
  u: exp(t)*(x^2 + y^2)

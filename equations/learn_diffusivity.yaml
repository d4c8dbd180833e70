name: A plate whose diffusivity is a new random field in every run
description: >-
  For 'pdsl train --method convlstm', with windows of 10 frames, 0.002 apart.
domain: {x: [0, 1], y: [0, 1], t: [0, 0.2]}
fields: u
unknowns:
  r: {of: [x, y], range: [0.2, 1], length: 0.3}
equations: u_t = r*laplace(u)
conditions:
  - u(x, y, 0) = x^2 + y^2
  - u = x^2 + y^2 + 2*t on boundary

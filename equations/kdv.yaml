name: Korteweg-de Vries equation
description: >-
  A cosine breaks up into solitons. The set-up is that of the maziarraissi/PINNs repository.
domain: {x: [-1, 1], t: [0, 1]}
periodic: x
fields: u
equations: u_t + u*u_x + 0.0025*u_xxx = 0
conditions: u(x, 0) = cos(pi*x)

name: Strip with a hole
description: >-
  A quarter of a steel strip under a tension of 100 MPa, in plane stress. The hole's diameter is a fifth
  of the strip's width.
domain: {x: [0, 0.2], y: [0, 0.05]}
region: {hole: x^2 + y^2 > 0.01^2}
fields: [u, v]
parameters: {E: 210e9, nu: 0.3}
define:
  U: [u, v]
  S: E/(1 + nu)*(sym(grad(U)) + nu/(1 - nu)*div(U)*identity)
equations: div(S) = 0
conditions:
  - u(0, y) = 0
  - v(x, 0) = 0
  - S[x, y] = 0 on box where x <= 0 or y <= 0
  - dot(S, normal) = [100e6, 0] on box where x >= 0.2
  - dot(S, normal) = 0 on box where y >= 0.05
  - dot(S, normal) = 0 on hole

name: Lid-driven cavity
description: >-
  Steady incompressible flow under a lid with a parabolic speed. The set-up is from the PINNacle
  benchmark (i207M/PINNacle).
domain: {x: [0, 1], y: [0, 1]}
fields: [u, v, p]
parameters: {nu: 0.01}
equations:
  - u*u_x + v*u_y + p_x = nu*laplace(u)
  - u*v_x + v*v_y + p_y = nu*laplace(v)
  - u_x + v_y = 0
conditions:
  - u(x, 1) = 4*x*(1 - x)
  - u(x, 0) = 0
  - u(0, y) = 0
  - u(1, y) = 0
  - v = 0 on boundary
  - p(0, 0) = 0

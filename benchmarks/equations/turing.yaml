description: Schnakenberg's reaction between insulated walls. A faint bump grows into a pattern of spots.
domain: {x: [0, 1], y: [0, 1], t: [0, 1]}
fields: [u, v]
parameters: {a: 0.1305, b: 0.7695}
equations:
  - u_t = 0.05*laplace(u) + 100*(a - u + u^2*v)
  - v_t = laplace(v) + 100*(b - u^2*v)
conditions:
  - u(x, y, 0) = a + b + 1e-3*exp(-100*((x - 1/3)^2 + (y - 1/2)^2))
  - v(x, y, 0) = b/(a + b)^2
  - dn(u) = 0 on boundary
  - dn(v) = 0 on boundary

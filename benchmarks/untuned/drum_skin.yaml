description: A rectangular membrane that is struck in two of its modes.
domain: {x: [0, 0.5], y: [0, 0.3], t: [0, 0.006]}
fields: w
parameters: {c: 95, a: pi/0.5, b: pi/0.3, slow: c*sqrt(a^2 + b^2), fast: c*sqrt(4*a^2 + b^2)}
equations: w_tt = c^2*laplace(w)
conditions:
  - w(x, y, 0) = 0
  - w_t(x, y, 0) = (0.8*sin(a*x) + 0.3*sin(2*a*x))*sin(b*y)
  - w = 0 on boundary
exact:
  w: (0.8*sin(a*x)*sin(slow*t)/slow + 0.3*sin(2*a*x)*sin(fast*t)/fast)*sin(b*y)

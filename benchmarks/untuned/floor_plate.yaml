description: A simply supported steel plate under a uniform pressure, with Navier's series as the answer.
domain: {x: [0, 3], y: [0, 1.2]}
fields: w
parameters: {D: 1.9e4, p: 5000}
equations: D*laplace(laplace(w)) = p
conditions:
  - w = 0 on boundary
  - w_xx(0, y) = 0
  - w_xx(3, y) = 0
  - w_yy(x, 0) = 0
  - w_yy(x, 1.2) = 0

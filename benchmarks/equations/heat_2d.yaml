description: Two modes decay in a square plate with cold edges.
domain: {x: [0, 1], y: [0, 1], t: [0, 0.1]}
fields: u
parameters: {D: 1}
equations: u_t = D*(u_xx + u_yy)
conditions:
  - u(x, y, 0) = (sin(pi*x) + sin(3*pi*x)/2)*sin(pi*y)
  - u = 0 on boundary

description: A spot of dye carried a quarter turn by a rigid rotation. Every side is partly an inflow.
domain: {x: [-1, 1], y: [-1, 1], t: [0, 1.5]}
fields: c
define: {U: exp(-((x - 0.4*cos(t))^2 + (y - 0.4*sin(t))^2)/0.08)}
equations: c_t - y*c_x + x*c_y = 0
conditions:
  - c(x, y, 0) = U(x, y, 0)
  - c(-1, y, t) = U where y < 0
  - c(1, y, t) = U where y > 0
  - c(x, -1, t) = U where x > 0
  - c(x, 1, t) = U where x < 0
exact: {c: U}

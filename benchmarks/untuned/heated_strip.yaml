description: A strip a hundred times longer than wide, with one end hot and its sides cold.
domain: {x: [0, 1], y: [0, 0.01]}
fields: T
equations: laplace(T) = 0
conditions:
  - T(0, y) = 373
  - T(1, y) = 293
  - T(x, 0) = 293
  - T(x, 0.01) = 293
exact:
  T: 293 + 160/pi*atan(sin(100*pi*y)/sinh(100*pi*x))

description: A taut elliptical diaphragm, two millimetres long, under a slight pressure.
domain: {x: [0.004, 0.006], y: [-4e-4, 4e-4]}
parameters: {a: 1e-3, b: 4e-4, tension: 55, pressure: 20}
define: {level: ((x - 0.005)/a)^2 + (y/b)^2}
region: {rim: level < 1}
fields: w
equations: tension*laplace(w) = -pressure*(1 + (x - 0.005)/a)
conditions: w = 0 on rim
exact:
  w: pressure/tension*(1 - level)*(1/(2/a^2 + 2/b^2) + (x - 0.005)/a/(6/a^2 + 2/b^2))

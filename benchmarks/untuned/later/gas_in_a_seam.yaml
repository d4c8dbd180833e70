description: Steady gas pressure in a long coal seam, whose square is harmonic.
domain: {x: [0, 600], y: [0, 45]}
fields: p
parameters: {k: pi/600}
equations: div(p*grad(p)) = 0
conditions:
  - p(0, y) = 4e6
  - p(600, y) = 1e6
  - p_y(x, 0) = 0
  - p(x, 45) = sqrt(16e12 - 15e12*x/600 + 5e12*sin(3*k*x))
exact:
  p: sqrt(16e12 - 15e12*x/600 + 5e12*sin(3*k*x)*cosh(3*k*y)/cosh(3*k*45))

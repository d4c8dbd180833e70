description: A power line sags between pylons of different heights.
domain: {x: [-140, 260]}
fields: y
parameters: {a: 900}
equations: a*y'' = sqrt(1 + y'^2)
conditions: [y(-140) = a*cosh(140/a) - 880, y(260) = a*cosh(260/a) - 880]
exact:
  y: a*cosh(x/a) - 880

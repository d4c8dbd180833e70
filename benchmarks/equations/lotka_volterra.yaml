description: The shipped equation of this name, with a parameter to replace.
domain: {t: [0, 10]}
fields: [r, p]
parameters: {a: 0.04}
equations:
  - r' = 2*r - a*r*p
  - p' = 0.02*r*p - 1.06*p
conditions:
  - r(0) = 100
  - p(0) = 15

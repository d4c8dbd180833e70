name: Predator and prey
description: >-
  Lotka and Volterra's cycle of two populations.
domain: {t: [0, 10]}
fields: [r, p]
equations:
  - r' = 2*r - 0.04*r*p
  - p' = 0.02*r*p - 1.06*p
conditions:
  - r(0) = 100
  - p(0) = 15

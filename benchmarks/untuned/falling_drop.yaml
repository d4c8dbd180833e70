description: A raindrop falls from rest against quadratic drag.
domain: {t: [0, 6]}
fields: h
parameters: {g: 9.81, v: 6.5}
equations: h'' = -g + g*(h'/v)^2
conditions: [h(0) = 1800, h'(0) = 0]
exact:
  h: 1800 - v^2/g*log(cosh(g*t/v))

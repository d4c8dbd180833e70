description: One period of van der Pol's oscillator at mu = 30.
domain: {t: [0, 55]}
fields: v
equations: v'' - 30*(1 - v^2)*v' + v = 0
conditions: [v(0) = 2, v'(0) = 0]

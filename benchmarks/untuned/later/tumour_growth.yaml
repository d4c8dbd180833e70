description: Gompertz growth from a thousand cells, and a marker that builds up with it.
domain: {t: [0, 900]}
fields: [cells, marker]
parameters: {a: 0.008, limit: 2e11, start: 1e3}
equations:
  - cells' = a*cells*log(limit/cells)
  - marker' = 3e-9*log(cells/start)
conditions: [cells(0) = start, marker(0) = 0]
exact:
  cells: limit*exp(log(start/limit)*exp(-a*t))
  marker: 3e-9*log(limit/start)*(t - (1 - exp(-a*t))/a)

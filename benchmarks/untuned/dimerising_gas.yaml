description: A radical that pairs up within microseconds, followed for a millisecond.
domain: {t: [0, 1e-3]}
fields: [radical, dimer]
parameters: {k: 3e-11, start: 4e15}
equations:
  - radical' = -2*k*radical^2
  - dimer' = k*radical^2
conditions: [radical(0) = start, dimer(0) = 0]
exact:
  radical: start/(1 + 2*k*start*t)
  dimer: start/2*(1 - 1/(1 + 2*k*start*t))

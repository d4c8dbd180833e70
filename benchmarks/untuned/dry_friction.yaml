description: A mass on a spring with Coulomb friction, over four half swings.
domain: {t: [0, 1.2]}
fields: s
parameters: {m: 2, k: 200, F: 1.5}
define: {n: floor(10*t/pi)}
equations: m*s'' = -k*s - F*sign(s')
conditions: [s(0) = 0.1, s'(0) = 0]
exact: {s: (0.1 - (2*n + 1)*F/k)*cos(10*t) + cos(pi*n)*F/k}

description: The charge of a series RLC circuit, ringing sixteen times after a step of 12 V.
domain: {t: [0, 1e-3]}
fields: q
parameters: {L: 1e-3, C: 1e-7, R: 10, V: 12, a: R/(2*L), w: sqrt(1/(L*C) - a^2)}
equations: L*q'' + R*q' + q/C = V
conditions: [q(0) = 0, q'(0) = 0]
exact: {q: C*V*(1 - exp(-a*t)*(cos(w*t) + a/w*sin(w*t)))}

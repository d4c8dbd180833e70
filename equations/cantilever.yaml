name: Vibration of a cantilever
description: The natural frequencies of a steel strip that is clamped at one end, in radians a second.
domain: {x: [0, L]}
fields: w
parameters: {L: 0.8, EI: 175, m: 0.785}
eigenvalue: omega
equations: EI*w_xxxx = m*omega^2*w
conditions: [w(0) = 0, w_x(0) = 0, w_xx(L) = 0, w_xxx(L) = 0]

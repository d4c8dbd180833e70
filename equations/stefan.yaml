name: Stefan's problem
description: A warm wall melts a solid that is at its melting point. The melt starts at zero thickness, and grows as sqrt(t).
domain: {x: [0, s(t)], t: [0, 1]}
fields: {u: [x, t], s: [t]}
parameters: {St: 1}
equations:
  - u_t = u_xx
  - s' = -St*u_x(s(t), t)
conditions: [u(0, t) = 1, u(s(t), t) = 0, s(0) = 0]

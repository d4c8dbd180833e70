name: Water flood
description: Buckley and Leverett's displacement of oil by water. The flux is not convex.
domain: {x: [0, 1], t: [0, 0.6]}
fields: s
equations: s_t + diff(s^2/(s^2 + (1 - s)^2/2), x) = 0
conditions:
  - s(x, 0) = 0
  - s(0, t) = 1

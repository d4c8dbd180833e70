description: A stainless support between liquid helium and the room, with its conductivity from a table.
domain: {x: [0, 0.3]}
fields: T
tables:
  k: {points: [2, 10, 20, 40, 80, 150, 320], values: [0.1, 0.9, 2.2, 4.7, 8.3, 11.2, 15.6]}
equations: diff(k(T)*T_x, x) = 0
conditions: [T(0) = 4.2, T(0.3) = 295]

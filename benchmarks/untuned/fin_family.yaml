description: Pin fins for every film coefficient from still air to boiling water.
domain: {x: [0, 0.08], h: [5, 5000]}
family: h
fields: T
define: {m: sqrt(4*h/(180*0.004))}
equations: T_xx = m^2*(T - 298)
conditions:
  - T(0, h) = 358
  - T_x(0.08, h) = 0
exact: {T: 298 + 60*cosh(m*(0.08 - x))/cosh(m*0.08)}

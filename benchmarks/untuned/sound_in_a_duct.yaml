description: A pulse on top of the atmosphere's pressure, which meets a rigid end and leaves by an open one.
domain: {x: [0, 4], t: [0, 0.016]}
fields: [p, v]
parameters: {rho: 1.2, c: 343}
define:
  going: 20*exp(-((x - 2 - c*t)/0.3)^2)
  back: 20*exp(-((6 - x - c*t)/0.3)^2)
equations: [p_t + rho*c^2*v_x = 0, rho*v_t + p_x = 0]
conditions:
  - p(x, 0) = 101325 + going(x, 0)
  - v(x, 0) = going(x, 0)/(rho*c)
  - v(4, t) = 0
  - p(0, t) - 101325 = -rho*c*v(0, t)
exact: {p: 101325 + going + back, v: (going - back)/(rho*c)}

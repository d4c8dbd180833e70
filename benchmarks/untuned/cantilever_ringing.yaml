description: A steel cantilever, released in its second mode.
domain: {x: [0, L], t: [0, 0.02]}
fields: w
parameters: {L: 0.5, EI: 42, m: 0.8, b: 4.694091132974175/L, s: (cosh(b*L) + cos(b*L))/(sinh(b*L) + sin(b*L))}
define: {mode: 1e-3*(cosh(b*x) - cos(b*x) - s*(sinh(b*x) - sin(b*x)))}
equations: m*w_tt + EI*w_xxxx = 0
conditions:
  - w(x, 0) = mode
  - w_t(x, 0) = 0
  - w(0, t) = 0
  - w_x(0, t) = 0
  - w_xx(L, t) = 0
  - w_xxx(L, t) = 0
exact: {w: mode*cos(b^2*sqrt(EI/m)*t)}

description: A step of tracer that enters a sand column at a Peclet number of 200 (Ogata and Banks).
domain: {x: [0, 1], t: [0, 5e4]}
fields: c
parameters: {v: 1e-5, D: 5e-8}
equations: c_t + v*c_x = D*c_xx
conditions:
  - c(x, 0) = 0
  - c(0, t) = 0.25
  - c_x(1, t) = 0
exact: {c: 0.125*(erfc((x - v*t)/sqrt(4*D*t)) + exp(v*x/D)*erfc((x + v*t)/sqrt(4*D*t)))}

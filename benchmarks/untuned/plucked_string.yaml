description: A guitar string plucked at a fifth of its length, over one period. The kink travels.
domain: {x: [0, 0.65], t: [0, 0.005]}
fields: u
parameters: {c: 260}
define:
  p: mod(x + c*t + 0.65, 1.3) - 0.65
  m: mod(x - c*t + 0.65, 1.3) - 0.65
equations: u_tt = c^2*u_xx
conditions:
  - u(x, 0) = 2e-3*min(x/0.13, (0.65 - x)/0.52)
  - u_t(x, 0) = 0
  - u = 0 on boundary
exact:
  u: 1e-3*(sign(p)*min(abs(p)/0.13, (0.65 - abs(p))/0.52) + sign(m)*min(abs(m)/0.13, (0.65 - abs(m))/0.52))

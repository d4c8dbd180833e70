description: A counterflow heat exchanger whose hot inlet swings. Manufactured.
domain: {x: [0, 6], t: [0, 30]}
fields: [H, C]
define:
  A: 330 + 30*exp(-x/5) + 4*sin(0.4*t - x/2)
  B: 290 + 25*(exp(-x/5) - exp(-6/5)) + (6 - x)/4*sin(0.4*t)
equations:
  - H_t + 0.8*H_x + 0.1*(H - C) = A_t + 0.8*A_x + 0.1*(A - B)
  - C_t - 0.5*C_x - 0.07*(H - C) = B_t - 0.5*B_x - 0.07*(A - B)
conditions:
  - H(x, 0) = A(x, 0)
  - C(x, 0) = B(x, 0)
  - H(0, t) = 360 + 4*sin(0.4*t)
  - C(6, t) = 290
exact: {H: A, C: B}

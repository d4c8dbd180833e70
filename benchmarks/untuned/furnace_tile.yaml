description: A ceramic tile whose conductivity rises with temperature, and whose face radiates. Manufactured.
domain: {x: [0, 0.02], t: [0, 300]}
fields: T
parameters: {C: 2.4e6, emission: 0.8*5.67e-8}
define:
  U: 300 + 900*(1 - exp(-t/60))*exp(-x/0.006)
  q: -(1.2 + 1e-3*T)*T_x
  Q: -(1.2 + 1e-3*U)*U_x
equations: C*T_t + q_x = C*U_t + Q_x
conditions:
  - T(x, 0) = 300
  - q(0, t) + emission*T^4 = Q(0, t) + emission*U^4
  - T(0.02, t) = U(0.02, t)
exact: {T: U}

description: Skin touches cold steel. The materials and the initial state jump at the same place.
domain: {x: [-0.008, 0.08], t: [0, 5]}
fields: T
parameters: {k1: 0.37, C1: 3.6e6, k2: 16, C2: 3.9e6, e1: sqrt(k1*C1), e2: sqrt(k2*C2), Tc: (307*e1 + 278*e2)/(e1 + e2)}
define:
  k: if(x < 0, k1, k2)
  C: if(x < 0, C1, C2)
  T0: if(x < 0, 307, 278)
equations: C*T_t = diff(k*T_x, x)
conditions:
  - T(x, 0) = T0
  - dn(T) = 0 on boundary
exact: {T: Tc + (T0 - Tc)*erf(abs(x)/sqrt(4*k/C*t))}

description: A steel ball dropped into oil, at a Biot number of 2.
domain: {r: [0, R], t: [0, 120]}
coordinates: spherical
fields: T
parameters: {R: 0.025, k: 40, rho: 7800, c: 480, h: 3200}
equations: rho*c*T_t = k*laplace(T)
conditions:
  - T(r, 0) = 1123
  - -k*T_r(R, t) = h*(T - 323)

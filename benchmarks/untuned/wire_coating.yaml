description: A wire coating that heats itself, cooled at its rim by air, with a contact flux inside.
domain: {r: [2e-4, 9e-4]}
coordinates: cylindrical
fields: T
parameters: {k: 0.17, q: 3e6, h: 45, air: 296.15, flux: 1800}
define: {inner: flux*2e-4 - q*2e-4^2/2}
equations: k*laplace(T) + q = 0
conditions:
  - -k*T_r(2e-4) = flux
  - -k*T_r(9e-4) = h*(T - air)
exact:
  T: air + (inner/9e-4 + q*9e-4/2)/h + q*(9e-4^2 - r^2)/(4*k) + inner/k*log(9e-4/r)

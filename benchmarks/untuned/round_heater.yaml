description: A disc-shaped heater in a large plate. The source jumps along a circle.
domain: {x: [-0.1, 0.1], y: [-0.06, 0.1]}
fields: T
parameters: {k: 15, q: 2e6, a: 0.02}
define:
  d2: x^2 + y^2
  U: 400 - q*a^2/(4*k)*if(d2 < a^2, d2/a^2, 1 + log(d2/a^2))
equations: k*laplace(T) + if(d2 < a^2, q, 0) = 0
conditions: T = 400 - q*a^2/(4*k)*(1 + log(d2/a^2)) on boundary
exact: {T: U}

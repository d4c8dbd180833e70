description: Laminar flow of oil along a duct whose section is an equilateral triangle.
domain: {x: [-0.002, 0.002], y: [0, 0.0035]}
parameters: {H: 0.002*sqrt(3), gradient: 2e5, mu: 0.08}
region:
  left: y < H + sqrt(3)*x
  right: y < H - sqrt(3)*x
fields: w
equations: mu*laplace(w) = -gradient
conditions: w = 0 on boundary
exact:
  w: gradient/(4*mu*H)*y*((H - y)^2 - 3*x^2)

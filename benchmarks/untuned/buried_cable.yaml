description: The potential between a wire and an eccentric sheath.
domain: {x: [0.02, 0.08], y: [-0.03, 0.03]}
region:
  sheath: (x - 0.05)^2 + y^2 < 0.03^2
  wire: (x - 0.041)^2 + y^2 > 0.009^2
fields: V
equations: laplace(V) = 0
conditions: [V = 0 on sheath, V = 11000 on wire]
exact:
  V: 11000*(log(((x + 0.04)^2 + y^2)/((x - 0.04)^2 + y^2))/2 - log(3))/log(3)

description: A first-order reaction in a sphere at a Thiele modulus of 300.
domain: {r: [0, R]}
coordinates: spherical
fields: c
parameters: {R: 3e-3, D: 1e-9, k: 10, m: sqrt(k/D)}
equations: D*laplace(c) = k*c
conditions: c(R) = 40
exact: {c: 40*R/r*(exp(m*(r - R)) - exp(-m*(r + R)))}

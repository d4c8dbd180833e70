description: Helmholtz's equation over five wavelengths.
domain: {x: [0, 2], y: [0, 1]}
fields: p
define: {U: sin(16*x + 12*y)}
equations: laplace(p) + 400*p = 0
conditions: p = U on boundary
exact: {p: U}

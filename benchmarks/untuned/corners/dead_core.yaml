description: A reaction of order one half, which uses its reactant up halfway.
domain: {x: [0, 1]}
fields: c
equations: c_xx = 48*sqrt(max(c, 0))
conditions: [c(0) = 1, c_x(1) = 0]
exact: {c: "max(1 - 2*x, 0)^4"}

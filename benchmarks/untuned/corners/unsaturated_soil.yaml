description: Steady infiltration by Richards' equation, with Gardner's conductivity.
domain: {z: [0, 1]}
fields: p
equations: diff(exp(8*p)*(p_z + 1), z) = 0
conditions: [p(0) = 0, p(1) = -0.5]
exact: {p: "log((exp(-4) - exp(-8))/(1 - exp(-8)) + (1 - exp(-4))/(1 - exp(-8))*exp(-8*z))/8"}

description: A plate with a hole, in time. Manufactured.
domain: {x: [0, 1], y: [0, 1], t: [0, 0.1]}
region: {hole: (x-0.4)^2 + (y-0.5)^2 > 0.04}
fields: T
define: {U: 300 + 20*exp(-13*t)*sin(2*x)*cos(3*y)}
equations: T_t = laplace(T)
conditions: ["T(x,y,0) = U(x,y,0)", T = U on boundary]
exact: {T: U}

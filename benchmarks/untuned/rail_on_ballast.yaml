description: Half of a long rail on an elastic foundation, under one wheel.
domain: {x: [0, 20]}
fields: w
parameters: {EI: 6.4e6, k: 4e7, P: 1e5, b: (k/(4*EI))^0.25}
equations: EI*w_xxxx + k*w = 0
conditions: [w_x(0) = 0, EI*w_xxx(0) = P/2, w_xx(20) = 0, w_xxx(20) = 0]
exact: {w: P*b/(2*k)*exp(-b*x)*(cos(b*x) + sin(b*x))}

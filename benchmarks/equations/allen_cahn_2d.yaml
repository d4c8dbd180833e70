description: A smooth mixture separates into two phases.
domain: {x: [0, 1], y: [0, 1], t: [0, 4]}
periodic: [x, y]
fields: u
parameters: {D: 1e-3}
equations: u_t = D*(u_xx + u_yy) + u - u^3
conditions: u(x, y, 0) = sin(2*pi*x)*sin(2*pi*y)/2 + cos(2*pi*(2*x + y))/4

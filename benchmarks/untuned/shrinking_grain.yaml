description: An Allen-Cahn grain that shrinks by its curvature, in a periodic box.
domain: {x: [0, 20], y: [0, 20], t: [0, 8]}
periodic: [x, y]
fields: u
equations: u_t = laplace(u) + u - u^3
conditions: u(x, y, 0) = tanh(2*(cos(pi*x/10) + 0.7*cos(pi*y/10) - 0.4))

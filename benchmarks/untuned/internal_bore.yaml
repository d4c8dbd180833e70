description: A viscous bore that runs along a channel at the mean of its two speeds.
domain: {x: [-40, 120], t: [0, 50]}
fields: u
parameters: {nu: 1.5}
define: {U: 1.4 - 0.6*tanh(0.6*(x - 1.4*t)/(2*nu))}
equations: u_t + u*u_x = nu*u_xx
conditions:
  - u(x, 0) = U
  - u = U on boundary
exact: {u: U}

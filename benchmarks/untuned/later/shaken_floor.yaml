description: Water above a plate that slides to and fro twice a second.
domain: {y: [0, 0.003], t: [0, 1.2]}
fields: u
parameters: {nu: 1e-6, omega: 4*pi, k: sqrt(omega/(2*nu))}
define: {U: 0.05*exp(-k*y)*cos(omega*t - k*y)}
equations: u_t = nu*u_yy
conditions: ["u(y, 0) = U", u = U on boundary]
exact: {u: U}

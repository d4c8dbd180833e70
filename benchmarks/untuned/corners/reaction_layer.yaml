description: A reaction layer a ten-thousandth of the domain thick.
domain: {x: [0, 1]}
fields: u
equations: 1e-8*u_xx - u = -1
conditions: [u(0) = 0, u_x(1) = 0]
exact: {u: 1 - exp(-x/1e-4)}

description: Convection and diffusion at a Peclet number of 10,000.
domain: {x: [0, 1]}
fields: u
equations: 1e-4*u_xx - u_x = 0
conditions: [u(0) = 0, u(1) = 1]
exact: {u: exp((x - 1)/1e-4)}

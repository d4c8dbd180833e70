description: Steady Navier-Stokes flow behind a grid, at a Reynolds number of 40.
domain: {x: [-0.5, 1], y: [-0.5, 0.5]}
fields: [u, v, p]
parameters: {nu: 0.025, l: 20 - sqrt(400 + 4*pi^2)}
define: {U: 1 - exp(l*x)*cos(2*pi*y), V: l/(2*pi)*exp(l*x)*sin(2*pi*y)}
equations:
  - u*u_x + v*u_y + p_x = nu*laplace(u)
  - u*v_x + v*v_y + p_y = nu*laplace(v)
  - u_x + v_y = 0
conditions: [u = U on boundary, v = V on boundary, "p(0, 0) = 0"]
exact: {u: U, v: V, p: (1 - exp(2*l*x))/2}

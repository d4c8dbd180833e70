description: Plane stress in pure bending, with tractions on three sides.
domain: {x: [0, 1], y: [-0.05, 0.05]}
fields: [u, v]
parameters: {E: 2e11, nu: 0.3}
define:
  sx: E/(1 - nu^2)*(u_x + nu*v_y)
  sy: E/(1 - nu^2)*(v_y + nu*u_x)
  sxy: E/(2*(1 + nu))*(u_y + v_x)
equations: [sx_x + sxy_y = 0, sxy_x + sy_y = 0]
conditions: ["u(0,y) = 0", "v(0,y) = -nu*1e-3*y^2/2", "sx(1,y) = E*1e-3*y", "sxy(1,y) = 0", "sy(x,0.05) = 0", "sy(x,-0.05) = 0", "sxy(x,0.05) = 0", "sxy(x,-0.05) = 0"]
exact: {u: 1e-3*x*y, v: -1e-3*(x^2 + nu*y^2)/2}

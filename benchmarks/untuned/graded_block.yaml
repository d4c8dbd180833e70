description: A block of graded ceramic, whose conductivity grows eightfold with height, heated on top.
domain: {x: [0, 0.06], y: [0, 0.04], z: [0, 0.015]}
fields: T
parameters: {b: 140, a: pi/0.06, c: pi/0.04, m: sqrt(b^2/4 + a^2 + c^2)}
define: {U: "700 + 250*cos(a*x)*cos(c*y)*exp(-b*(z - 0.015)/2)*sinh(m*z)/sinh(m*0.015)"}
equations: div(2.5*exp(b*z)*grad(T)) = 0
conditions:
  - T(x, y, 0) = 700
  - T(x, y, 0.015) = 700 + 250*cos(a*x)*cos(c*y)
  - T_x(0, y, z) = 0
  - T_x(0.06, y, z) = 0
  - T_y(x, 0, z) = 0
  - T_y(x, 0.04, z) = 0
exact: {T: U}

description: A board that conducts sixty times better along its plane, cooled from below.
domain: {x: [0, 0.1], y: [0, 0.06], z: [0, 1.6e-3]}
fields: T
parameters: {kp: 18, kz: 0.3, h: 50, q: 2000, m: pi*sqrt(kp/kz*(4/0.1^2 + 1/0.06^2)), d: 1.6e-3}
define: {pattern: cos(2*pi*x/0.1)*cos(pi*y/0.06)}
equations: kp*(T_xx + T_yy) + kz*T_zz = 0
conditions:
  - T_x(0, y, z) = 0
  - T_x(0.1, y, z) = 0
  - T_y(x, 0, z) = 0
  - T_y(x, 0.06, z) = 0
  - kz*T_z(x, y, 0) = h*(T - 298)
  - kz*T_z(x, y, d) = q*(1 + pattern)
exact:
  T: 298 + q/h + q*z/kz + q*pattern*(cosh(m*z) + h/(kz*m)*sinh(m*z))/(kz*m*sinh(m*d) + h*cosh(m*d))

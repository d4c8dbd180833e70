description: Pore pressure in a clay layer that drains at its top, over twelve years.
domain: {z: [0, 8], t: [0, 3.8e8]}
fields: p
parameters: {cv: 6e-8, a: pi/16}
equations: p_t = cv*p_zz
conditions:
  - p(z, 0) = 101325 + 9e4*sin(a*z) + 3e4*sin(3*a*z) + 1.8e4*sin(5*a*z)
  - p(0, t) = 101325
  - p_z(8, t) = 0
exact:
  p: 101325 + 9e4*sin(a*z)*exp(-cv*a^2*t) + 3e4*sin(3*a*z)*exp(-9*cv*a^2*t) + 1.8e4*sin(5*a*z)*exp(-25*cv*a^2*t)

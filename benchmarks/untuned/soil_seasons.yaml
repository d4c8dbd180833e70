description: Three years of the seasons' wave in the ground, in kelvin and seconds.
domain: {z: [0, 40], t: [0, 3*year]}
fields: T
parameters: {year: 3.156e7, a: 5e-7, w: 2*pi/year, d: sqrt(2*a/w)}
equations: T_t = a*T_zz
conditions:
  - T(z, 0) = 283 + 0.03*z + 11*exp(-z/d)*cos(z/d)
  - T(0, t) = 283 + 11*cos(w*t)
  - T_z(40, t) = 0.03
exact: {T: 283 + 0.03*z + 11*exp(-z/d)*cos(w*t - z/d)}

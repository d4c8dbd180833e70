description: A wavy water table drives flow through a long, anisotropic aquifer on bedrock.
domain: {x: [0, 5000], z: [0, 120]}
fields: h
parameters: {Kx: 4e-4, Kz: 1e-6, k: 3*pi/5000}
equations: Kx*h_xx + Kz*h_zz = 0
conditions:
  - h(x, 120) = 310 + 4*cos(k*x)
  - h_z(x, 0) = 0
  - h_x(0, z) = 0
  - h_x(5000, z) = 0
exact:
  h: 310 + 4*cos(k*x)*cosh(20*k*z)/cosh(20*k*120)

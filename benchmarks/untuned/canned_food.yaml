description: A can in a retort, whose surface is at once at 121 C.
domain: {r: [0, 0.036], z: [0, 0.11], t: [0, 3600]}
coordinates: cylindrical
fields: T
equations: T_t = 1.5e-7*laplace(T)
conditions:
  - T(r, z, 0) = 70
  - T = 121 on boundary

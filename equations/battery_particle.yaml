name: Charging an electrode particle
description: >-
  Diffusion into a sphere under a constant flux, in SI units. A textbook problem from the single-
  particle battery model.
domain: {r: [0, 8.5e-6], t: [0, 3600]}
fields: c
parameters: {D: 1e-14, j: 3e-10}
equations: c_t = D*(c_rr + 2/r*c_r)
conditions:
  - c(r, 0) = 0.5
  - c_r(0, t) = 0
  - D*c_r(8.5e-6, t) = j

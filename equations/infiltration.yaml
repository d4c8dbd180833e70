name: Infiltration
description: Water enters a dry soil, by Richards' equation. The soil is that of Celia, Bouloutas and Zarba (1990).
domain: {z: [0, 1], t: [0, 86400]}
fields: h
define:
  Se: (1 + (3.35*h)^2)^-0.5
  theta: 0.102 + 0.266*Se
  K: 9.22e-5*sqrt(Se)*(1 - sqrt(1 - Se^2))^2
equations: theta_t = diff(K*(h_z + 1), z)
conditions:
  - h(z, 0) = -10
  - h(0, t) = -10
  - h(1, t) = -0.75

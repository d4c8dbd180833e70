name: Steady convection and diffusion
description: >-
  The velocity varies across the square. Example 4 of Liu, Shi, Guo and Yuan (2021), doi
  10.16559/j.cnki.2095-2295.2021.01.001.
domain: {x: [0, 1], y: [0, 1]}
fields: phi
equations: -laplace(phi) + phi_y/(1 + y) = (1/(1 + y) - 2)*exp(y - x)
conditions: phi = exp(y - x) + (1 + y)^2/2 on boundary
exact:
  phi: exp(y - x) + (1 + y)^2/2

name: Freezing water
description: Neumann's problem of water at 10 degrees against a wall at -20, by the enthalpy.
domain: {x: [0, 0.6], t: [0, 36000]}
fields: H
parameters: {latent: 3.34e8, ice: 2.1e6, water: 4.2e6}
define:
  T: min(H, 0)/ice + max(H - latent, 0)/water
  potential: 2.2*min(T, 0) + 0.6*max(T, 0)
equations: H_t = diff(potential, x, 2)
conditions:
  - H(x, 0) = latent + 10*water
  - H(0, t) = -20*ice
  - H_x(0.6, t) = 0

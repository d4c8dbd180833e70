name: Skin effect in a wire
description: >-
  The complex amplitude of the electric field in a copper wire of radius 2 mm at 10 kHz, relative to
  that at its surface. The current crowds toward the surface, and lags behind on the axis.
domain: {r: [0, a]}
coordinates: cylindrical
fields: E
parameters: {a: 0.002, sigma: 5.8e7, mu: 4e-7*pi, omega: 2*pi*1e4}
equations: laplace(E) = 1j*omega*mu*sigma*E
conditions: E(a) = 1

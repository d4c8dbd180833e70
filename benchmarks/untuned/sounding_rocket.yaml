description: A rocket that burns four fifths of its mass, without drag.
domain: {t: [0, 32]}
fields: [height, mass]
parameters: {burn: 12.5, exhaust: 2300, g: 9.81}
equations:
  - mass*height'' = burn*exhaust - g*mass
  - mass' = -burn
conditions: [height(0) = 1200, height'(0) = 0, mass(0) = 500]
exact:
  height: 1200 + exhaust*(t + (40 - t)*log(1 - t/40)) - g*t^2/2
  mass: 500 - burn*t

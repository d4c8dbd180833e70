description: A fuel pebble whose conductivity falls with its temperature.
domain: {r: [0, 0.03]}
coordinates: spherical
fields: T
parameters: {q: 4e7, b: 2.4e4}
equations: div(b/T*grad(T)) + q = 0
conditions: T(0.03) = 1050
exact:
  T: 1050*exp(q*(0.03^2 - r^2)/(6*b))

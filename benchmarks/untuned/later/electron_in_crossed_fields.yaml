description: An electron that starts at rest and drifts along four arches of a cycloid.
domain: {t: [0, 7e-9]}
fields: [x, y]
parameters: {charge: 1.7588e11, E: 4e4, B: 0.02, omega: charge*B, radius: E/(B*omega)}
equations:
  - x'' = charge*B*y'
  - y'' = charge*(E - B*x')
conditions: [x(0) = 0, x'(0) = 0, y(0) = 0, y'(0) = 0]
exact:
  x: radius*(omega*t - sin(omega*t))
  y: radius*(1 - cos(omega*t))

description: The Gouy-Chapman layer at an electrode held at 150 mV, in SI units.
domain: {x: [0, 1e-7]}
fields: phi
parameters: {Vt: 0.0257, debye: 3e-9, g: tanh(0.15/(4*Vt))}
equations: phi_xx = Vt/debye^2*sinh(phi/Vt)
conditions: [phi(0) = 0.15, phi(1e-7) = 0]
exact: {phi: 4*Vt*atanh(g*exp(-x/debye))}

description: A drug that leaves a gel bead, and decays on its way.
domain: {r: [0, 1.5e-3], t: [0, 1800]}
coordinates: spherical
fields: c
parameters: {D: 2.4e-10, decay: 3e-4, k: pi/1.5e-3}
define: {shape: "if(r > 0, sin(k*r)/(k*r), 1)"}
equations: c_t = D*laplace(c) - decay*c
conditions: ["c(r, 0) = 12*shape", "c(1.5e-3, t) = 0"]
exact:
  c: 12*shape*exp(-(D*k^2 + decay)*t)

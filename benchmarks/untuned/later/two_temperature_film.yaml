description: Electrons and lattice of a gold film, which level out within picoseconds.
domain: {x: [0, 2e-7], t: [0, 3e-12]}
fields: [Te, Tl]
parameters:
  Ce: 2.1e4
  Cl: 2.5e6
  K: 31
  G: 2.6e16
  k: pi/2e-7
  a: (K*k^2 + G)/Ce
  d: G/Cl
  gap: sqrt((a - d)^2 + 4*G^2/(Ce*Cl))
  slow: (a + d - gap)/2
  fast: (a + d + gap)/2
equations:
  - Ce*Te_t = K*Te_xx - G*(Te - Tl)
  - Cl*Tl_t = G*(Te - Tl)
conditions: ["Te(x, 0) = 300 + 250*cos(k*x)", "Tl(x, 0) = 300", dn(Te) = 0 on boundary]
exact:
  Te: 300 + 250*cos(k*x)*((fast - a)*exp(-slow*t) + (a - slow)*exp(-fast*t))/gap
  Tl: 300 + 250*cos(k*x)*d*(exp(-slow*t) - exp(-fast*t))/gap

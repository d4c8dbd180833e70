description: Prandtl's stress function in a shaft of elliptic section.
domain: {x: [-0.03, 0.03], y: [-0.01, 0.01]}
region: {wall: (x/0.03)^2 + (y/0.01)^2 < 1}
fields: phi
parameters: {G: 79e9, twist: 0.02}
equations: laplace(phi) = -2*G*twist
conditions: phi = 0 on wall
exact:
  phi: G*twist/(1/0.03^2 + 1/0.01^2)*(1 - (x/0.03)^2 - (y/0.01)^2)

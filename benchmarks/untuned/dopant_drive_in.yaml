description: Boron enters silicon from a surface that is held at its solubility.
domain: {x: [0, 3e-6], t: [0, 3600]}
fields: C
parameters: {D: 2.5e-17, Cs: 2e26}
equations: C_t = D*C_xx
conditions:
  - C(x, 0) = 0
  - C(0, t) = Cs
  - C_x(3e-6, t) = 0
exact:
  C: Cs*erfc(x/(2*sqrt(D*t)))

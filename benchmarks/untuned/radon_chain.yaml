description: Atoms of radon 222 and its first two daughters over ten days, in seconds.
domain: {t: [0, 864000]}
fields: [Rn, Po, Pb]
parameters: {a: 2.1e-6, b: 3.73e-3, c: 4.31e-4, N: 1e12}
equations: [Rn' = -a*Rn, Po' = a*Rn - b*Po, Pb' = b*Po - c*Pb]
conditions: [Rn(0) = N, Po(0) = 0, Pb(0) = 0]
exact:
  Rn: N*exp(-a*t)
  Po: N*a/(b - a)*(exp(-a*t) - exp(-b*t))
  Pb: N*a*b*(exp(-a*t)/((b - a)*(c - a)) + exp(-b*t)/((a - b)*(c - b)) + exp(-c*t)/((a - c)*(b - c)))

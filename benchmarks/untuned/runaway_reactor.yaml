description: A cooled batch reactor with Arrhenius kinetics, which ignites.
domain: {t: [0, 3600]}
fields: [c, T]
define: {rate: 4e9*exp(-10000/T)*c}
equations: [c' = -rate, T' = 0.06*rate - 5e-4*(T - 330)]
conditions: [c(0) = 2000, T(0) = 330]

description: A dose passes quickly from the gut to the blood, and is cleared slowly.
domain: {t: [0, 172800]}
fields: [gut, blood]
parameters: {ka: 2e-3, ke: 1.6e-5, dose: 5e-7}
equations: [gut' = -ka*gut, blood' = ka*gut - ke*blood]
conditions: [gut(0) = dose, blood(0) = 0]
exact:
  gut: dose*exp(-ka*t)
  blood: dose*ka/(ka - ke)*(exp(-ke*t) - exp(-ka*t))

description: Michaelis-Menten kinetics in mol/l. The complex forms in a millisecond, and the substrate lasts minutes.
domain: {t: [0, 600]}
fields: [S, ES, P]
parameters: {k1: 1e7, k2: 200, k3: 30, E0: 1e-8}
define: {binding: k1*(E0 - ES)*S - k2*ES}
equations: [S' = -binding, ES' = binding - k3*ES, P' = k3*ES]
conditions: [S(0) = 1e-4, ES(0) = 0, P(0) = 0]

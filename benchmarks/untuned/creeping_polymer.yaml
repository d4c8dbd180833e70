description: The strain of a standard linear solid under a constant stress, by its memory integral.
domain: {t: [0, 500]}
fields: e
parameters: {E0: 2e9, E1: 1.5e9, tau: 20, stress: 5e6}
equations: E0*e - integral(E1/tau*exp(-(t - s)/tau)*e(s), s, 0, t) = stress
exact: {e: stress/(E0 - E1)*(1 - E1/E0*exp(-(E0 - E1)/E0*t/tau))}

description: Torricelli's law, beyond the time when the tank is empty.
domain: {t: [0, 150]}
fields: h
equations: h' = -0.02*sqrt(max(h, 0))
conditions: h(0) = 1
exact: {h: "max(1 - 0.01*t, 0)^2"}

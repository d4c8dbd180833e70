description: An aluminium fin that radiates to deep space.
domain: {x: [0, 0.8]}
fields: T
parameters: {k: 200, d: 5e-4, emission: 0.9*5.67e-8}
equations: k*d*T_xx = 2*emission*(T^4 - 3^4)
conditions: [T(0) = 600, T_x(0.8) = 0]

description: Cahn-Hilliard separation on a ring, with the chemical potential as a field.
domain: {x: [0, 32], t: [0, 40]}
periodic: x
fields: [c, mu]
equations: [c_t = mu_xx, mu = c^3 - c - c_xx]
conditions: c(x, 0) = 0.1 + 0.1*cos(6*pi*x/32) + 0.05*sin(2*pi*x/32)

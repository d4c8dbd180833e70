description: "Coordinates far from zero: a survey's metres and a clock's seconds."
domain: {x: [1000, 1000.01], t: [1.7e9, 1.7e9 + 10]}
fields: T
equations: T_t = 1e-6*T_xx
conditions: ["T(x,1.7e9) = 300 + sin(100*pi*(x - 1000))", T = 300 on boundary]
exact: {T: 300 + sin(100*pi*(x - 1000))*exp(-0.01*pi^2*(t - 1.7e9))}

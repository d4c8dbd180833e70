description: A rate that peaks over a thousandth of another field's range.
domain: {t: [0, 10]}
fields: [a, b]
equations: [a' = 1, "b' = 0.1 + 50*exp(-((a - 4.3)/0.01)^2)"]
conditions: [a(0) = 0, b(0) = 0]
exact: {a: t, b: "0.1*t + 0.25*sqrt(pi)*(1 + erf((t - 4.3)/0.01))"}

description: A rate that is switched on over a thousandth of another field's range.
domain: {t: [0, 10]}
fields: [a, b]
equations: [a' = 1, "b' = 0.1 + if(4.3 < a < 4.31, 50, 0)"]
conditions: [a(0) = 0, b(0) = 0]
exact: {a: t, b: "0.1*t + 50*min(max(t - 4.3, 0), 0.01)"}

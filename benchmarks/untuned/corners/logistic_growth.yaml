description: One cell grows to a billion.
domain: {t: [0, 60]}
fields: N
equations: N' = 0.7*N*(1 - N/1e9)
conditions: N(0) = 1
exact: {N: 1e9/(1 + (1e9 - 1)*exp(-0.7*t))}

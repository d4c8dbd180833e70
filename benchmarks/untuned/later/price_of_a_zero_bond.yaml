description: A bond's price under Vasicek's short rate, against the years left to run.
domain: {s: [-0.05, 0.2], t: [0, 10]}
fields: P
parameters: {a: 0.35, level: 0.04, sigma: 0.02}
define:
  B: (1 - exp(-a*t))/a
  V: exp((level - sigma^2/(2*a^2))*(B - t) - sigma^2*B^2/(4*a) - B*s)
equations: P_t = sigma^2/2*P_ss + a*(level - s)*P_s - s*P
conditions: ["P(s, 0) = 100", P = 100*V on boundary]
exact: {P: 100*V}

description: The travelling wave of Fisher's equation that has a closed form.
domain: {x: [-20, 40], t: [0, 10]}
fields: n
define:
  W: 5000/(1 + exp(x/sqrt(6) - 5*t/6))^2
equations: n_t = n_xx + n*(1 - n/5000)
conditions:
  - n(x, 0) = W(x, 0)
  - n = W on boundary
exact: {n: W}

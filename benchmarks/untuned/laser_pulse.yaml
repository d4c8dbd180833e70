description: A flux of 50 MW/m^2 that heats steel for a millisecond and is then switched off.
domain: {x: [0, 2e-3], t: [0, 4e-3]}
fields: T
parameters: {k: 30, a: 8e-6, q: 5e7}
define:
  lit: sqrt(4*a*t)
  dark: sqrt(4*a*max(t - 1e-3, 1e-30))
equations: T_t = a*T_xx
conditions:
  - T(x, 0) = 295
  - -k*T_x(0, t) = if(t < 1e-3, q, 0)
  - T(2e-3, t) = 295
exact:
  T: 295 + q/k*((lit*exp(-(x/lit)^2) - dark*exp(-(x/dark)^2))/sqrt(pi) - x*(erfc(x/lit) - erfc(x/dark)))

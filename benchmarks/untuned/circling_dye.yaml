description: Dye that circles a ring-shaped channel, spreads and bleaches.
domain: {s: [0, 0.04], t: [0, 6]}
periodic: s
fields: c
parameters: {v: 0.011, D: 2e-6, bleach: 0.15, k: 2*pi/0.04}
equations: c_t + v*c_s = D*c_ss - bleach*c
conditions: c(s, 0) = 2e-5*(1 + 0.7*cos(k*s) + 0.2*sin(3*k*s))
exact:
  c: 2e-5*exp(-bleach*t)*(1 + 0.7*cos(k*(s - v*t))*exp(-D*k^2*t) + 0.2*sin(3*k*(s - v*t))*exp(-9*D*k^2*t))

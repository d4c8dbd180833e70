description: A pattern of two scales drifts, spreads and decays on a periodic sheet.
domain: {x: [0, 0.02], y: [0, 0.05], t: [0, 300]}
periodic: [x, y]
fields: c
parameters: {D: 1e-8, U: 5e-5, r: 1e-3, p: 100*pi, q: 80*pi}
equations: c_t + U*c_x = D*laplace(c) - r*(c - 35)
conditions: c(x, y, 0) = 35 + sin(p*x)*cos(q*y) + 0.3*cos(3*p*x)
exact:
  c: 35 + exp(-r*t)*(exp(-D*(p^2 + q^2)*t)*sin(p*(x - U*t))*cos(q*y) + 0.3*exp(-9*D*p^2*t)*cos(3*p*(x - U*t)))

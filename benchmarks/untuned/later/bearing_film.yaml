description: Oil pressure under a tilted slider pad, from Reynolds's equation.
domain: {x: [0, 0.08]}
fields: p
parameters: {mu: 0.03, U: 9, inlet: 6e-5, outlet: 2.2e-5, L: 0.08}
define: {h: inlet + (outlet - inlet)*x/L}
equations: diff(h^3*p_x, x) = 6*mu*U*h_x
conditions: p = 1e5 on boundary
exact:
  p: 1e5 + 6*mu*U*L*(inlet - h)*(h - outlet)/((inlet^2 - outlet^2)*h^2)

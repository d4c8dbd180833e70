description: Barenblatt's mound in a dry aquifer. Diffusion vanishes at the front.
domain: {x: [0, 60], t: [0, 400]}
fields: h
parameters: {K: 0.5}
define:
  s: 1 + t/50
  U: max(2/s^(1/3) - x^2/(6*K*50*s), 0)
equations: h_t = K*diff(h*h_x, x)
conditions:
  - h(x, 0) = max(2 - x^2/150, 0)
  - h_x(0, t) = 0
  - h(60, t) = 0
exact: {h: U}

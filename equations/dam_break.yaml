name: Dam break
description: Ten metres of water released onto two. A bore runs downstream, and a rarefaction upstream.
domain: {x: [0, 1000], t: [0, 30]}
fields: [h, q]
parameters: {g: 9.81}
equations:
  - h_t + q_x = 0
  - q_t + diff(q^2/h + g*h^2/2, x) = 0
conditions:
  - h(x, 0) = if(x < 500, 10, 2)
  - q(x, 0) = 0
  - q = 0 on boundary

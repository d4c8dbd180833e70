name: Wall of two materials
description: >-
  The conductivity jumps at the joint, where the flux stays continuous. A textbook problem.
domain: {x: [0, 1]}
fields: u
define:
  a: if(x < 0.37, 1.14, 0.01)
  flux: (1 + 0.37^2/(2*1.14) + (1 - 0.37^2)/(2*0.01))/(0.37/1.14 + 0.63/0.01)  # a*u_x at x = 0
equations: -diff(a*u_x, x) = 1
conditions:
  - u(0) = 0
  - u(1) = 1
exact:
  u: if(x < 0.37, (flux*x - x^2/2)/1.14, 1 + (flux*(x - 1) - (x^2 - 1)/2)/0.01)

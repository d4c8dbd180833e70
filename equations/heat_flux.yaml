name: Slab heated by a constant flux
description: >-
  The flux starts suddenly, so the data disagree at a corner. After Zhao, Zhou, Cheng and Qian's
  study of PINNs for heat conduction.
domain: {x: [0, 1], t: [0, 1]}
fields: T
parameters: {k: 1}
equations: T_t = k*T_xx
conditions:
  - T(x, 0) = 0
  - -k*T_x(0, t) = 1
  - T_x(1, t) = 0

description: A puff that drifts and spreads in three dimensions.
domain: {x: [0, 400], y: [-100, 100], z: [0, 60], t: [0, 60]}
fields: c
define:
  s: t + 40
  U: 1e-6*(40/s)^1.5*exp(-((x - 100 - 3*t)^2 + y^2)/(60*s) - z^2/(12*s))
equations: c_t + 3*c_x = 15*(c_xx + c_yy) + 3*c_zz
conditions:
  - c(x, y, z, 0) = U(x, y, z, 0)
  - c = U on boundary
exact: {c: U}

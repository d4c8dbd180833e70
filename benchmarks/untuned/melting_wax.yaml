description: Paraffin that melts between 326 and 330 K, by the apparent heat capacity.
domain: {x: [0, 0.15], t: [0, 1800]}
fields: T
parameters: {k: 0.2, rho: 850, c: 2200, latent: 1.8e5}
equations: rho*(c + if(326 < T < 330, latent/4, 0))*T_t = k*T_xx
conditions:
  - T(x, 0) = 300
  - T(0, t) = 360
  - T(0.15, t) = 300

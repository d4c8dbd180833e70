description: A steam pipe of steel under mineral wool, with convection on both sides.
domain: {r: [0.05, 0.105]}
coordinates: cylindrical
fields: T
parameters:
  Q: 160/(1/(2000*0.05) + log(1.1)/45 + log(0.105/0.055)/0.04 + 1/(10*0.105))
define:
  k: if(r < 0.055, 45, 0.04)
equations: div(k*grad(T)) = 0
conditions:
  - -45*T_r(0.05) = 2000*(453 - T)
  - -0.04*T_r(0.105) = 10*(T - 293)
exact:
  T: 453 - Q*(0.01 + log(min(r, 0.055)/0.05)/45 + log(max(r, 0.055)/0.055)/0.04)

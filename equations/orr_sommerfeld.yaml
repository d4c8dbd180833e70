name: Stability of plane Poiseuille flow
description: Orr and Sommerfeld's equation. The mode near c = 0.24 has a positive imaginary part, so it grows.
domain: {y: [-1, 1]}
fields: v
parameters: {Re: 10000, k: 1}
define: {U: 1 - y^2}
eigenvalue: c
equations: (v_yyyy - 2*k^2*v_yy + k^4*v)/(1j*k*Re) = (U - c)*(v_yy - k^2*v) - diff(U, y, 2)*v
conditions: [v = 0 on boundary, v_y = 0 on boundary]

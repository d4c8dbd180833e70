description: A shear-thickening fluid in a channel. Its viscosity vanishes on the centre line.
domain: {y: [0, 0.01]}
fields: u
equations: diff(5*abs(u_y)^0.5*u_y, y) = -1e4
conditions: [u_y(0) = 0, u(0.01) = 0]
exact: {u: 0.6*2000^(2/3)*(0.01^(5/3) - y^(5/3))}

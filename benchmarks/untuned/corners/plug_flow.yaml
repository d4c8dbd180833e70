description: Heat carried along a channel, with x in the role of time.
domain: {x: [0, 2], y: [0, 1]}
fields: T
equations: T_x = 0.1*T_yy
conditions: ["T(0,y) = 300 + cos(pi*y/2)", "T_y(x,0) = 0", "T(x,1) = 300"]
exact: {T: 300 + cos(pi*y/2)*exp(-0.1*pi^2/4*x)}

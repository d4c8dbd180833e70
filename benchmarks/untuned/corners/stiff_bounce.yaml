description: A mass that bounces off a stiff wall.
domain: {t: [0, 0.05]}
fields: s
equations: s'' = -if(s < 0, 1e6*s, 0)
conditions: [s(0) = 0.01, s'(0) = -1]
exact: {s: "if(t < 0.01, 0.01 - t, if(t < 0.01 + pi/1000, -sin(1000*(t - 0.01))/1000, t - 0.01 - pi/1000))"}

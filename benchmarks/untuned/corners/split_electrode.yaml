description: A potential that jumps in the middle of a wall.
domain: {x: [-1, 1], y: [0, 1]}
fields: u
define: {U: "0.5 + atan(x/y)/pi"}
equations: laplace(u) = 0
conditions: ["u(x,0) = if(x > 0, 1, 0)", "u(x,1) = 0.5 + atan(x)/pi", "u(1,y) = 1 - atan(y)/pi", "u(-1,y) = atan(y)/pi"]
exact: {u: U}

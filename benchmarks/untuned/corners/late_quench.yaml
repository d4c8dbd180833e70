description: A wall whose value jumps in the middle of the run.
domain: {x: [0, 10], t: [0, 1]}
fields: u
equations: u_t = u_xx
conditions: ["u(x,0) = 0", "u(0,t) = if(t > 0.3, 1, 0)", "u(10,t) = 0"]
exact: {u: "erfc(x/sqrt(4*max(t-0.3,1e-30)))"}

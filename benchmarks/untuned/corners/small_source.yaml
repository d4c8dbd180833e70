description: A source on a ten-thousandth of a disc, beside a uniform one.
domain: {x: [-1, 1], y: [-1, 1]}
region: {disc: x^2 + y^2 < 1}
fields: u
define: {d: (x^2 + y^2)/1e-4}
equations: laplace(u) = 4 + if(d < 1, 400, 0)
conditions: u = 1 + 0.01*(1 + log(1e4)) on disc
exact: {u: "x^2 + y^2 + 0.01*if(d < 1, d, 1 + log(d))"}

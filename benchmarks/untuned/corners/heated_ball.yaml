description: A ball as a region in three dimensions, with a Robin condition.
domain: {x: [-1, 1], y: [-1, 1], z: [-1, 1]}
region: {ball: x^2 + y^2 + z^2 < 1}
fields: T
equations: laplace(T) = -600
conditions: -dn(T) = 5*(T - 300) - 60*x on ball
exact: {T: 440 - 100*(x^2 + y^2 + z^2) + 10*x}

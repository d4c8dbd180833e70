name: Modes of an L-shaped membrane
description: The first is singular at the inner corner, and has lambda = 9.6397238. The third has 2*pi^2.
domain: {x: [-1, 1], y: [-1, 1]}
region: {notch: x < 0 or y > 0}
fields: u
eigenvalue: lambda
equations: -laplace(u) = lambda*u
conditions: u = 0 on boundary

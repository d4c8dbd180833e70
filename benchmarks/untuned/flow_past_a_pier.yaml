description: Potential flow around a round pier.
domain: {x: [-12, 20], y: [-8, 8]}
region: {pier: x^2 + y^2 > 1.5^2}
fields: phi
define: {U: 2*x*(1 + 1.5^2/(x^2 + y^2))}
equations: laplace(phi) = 0
conditions: [dn(phi) = 0 on pier, phi = U on box]
exact: {phi: U}

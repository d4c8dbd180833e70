description: Two turns of a satellite on an orbit of eccentricity 0.72, in SI units.
domain: {t: [0, 86000]}
fields: [X, Y]
parameters: {mu: 3.986e14}
define: {d: sqrt(X^2 + Y^2)}
equations: [X'' = -mu*X/d^3, Y'' = -mu*Y/d^3]
conditions: [X(0) = 7.4e6, Y(0) = 0, X'(0) = 0, Y'(0) = 9625]

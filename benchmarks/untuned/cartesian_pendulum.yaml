description: A pendulum with its length as a constraint, which is a system of index 3.
domain: {t: [0, 3]}
fields: [X, Y, F]
equations: [X'' = -F*X, Y'' = -F*Y - 9.81, X^2 + Y^2 = 1]
conditions: [X(0) = 0.6, Y(0) = -0.8, X'(0) = 0, Y'(0) = 0]

name: Bouncing ball
description: A ball is dropped from one metre, and keeps four fifths of its speed at each bounce.
domain: {t: [0, 3]}
fields: y
parameters: {g: 9.81, restitution: 0.8}
equations: y'' = -g
conditions:
  - y(0) = 1
  - y'(0) = 0
events: y' = -restitution*y' when y < 0

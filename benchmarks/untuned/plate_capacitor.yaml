description: Love's integral equation for two discs at a fifth of their radius.
domain: {x: [-1, 1]}
fields: f
equations: f = 1 + integral(0.2/pi*f(s)/(0.2^2 + (x - s)^2), s, -1, 1)

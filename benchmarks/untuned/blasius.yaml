description: The laminar boundary layer on a flat plate.
domain: {x: [0, 12]}
fields: f
equations: 2*f''' + f*f'' = 0
conditions: [f(0) = 0, f'(0) = 0, f'(12) = 1]

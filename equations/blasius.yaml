name: Blasius's boundary layer
description: The stream function of the flow along a flat plate. The shear at the wall is f''(0) = 0.332057.
domain: {z: [0, inf]}
fields: f
equations: f''' + f*f''/2 = 0
conditions: [f(0) = 0, f'(0) = 0, f'(inf) = 1]

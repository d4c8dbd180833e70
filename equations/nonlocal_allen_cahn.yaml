name: Nonlocal Allen-Cahn equation
description: >-
  Phase separation with a Gaussian kernel. From Zhu (2025), doi 10.12677/aam.2025.141008, with
  another initial state.
domain: {x: [-1, 1], y: [-1, 1], t: [0, 1]}
periodic: [x, y]
fields: u
parameters: {epsilon: 0.01, delta: 0.05}
define:
  K: 4/(pi*delta^4)*exp(-(x^2 + y^2)/delta^2)
equations: u_t = -epsilon^2*(convolve(K, 1)*u - convolve(K, u)) + u - u^3
conditions: u(x, y, 0) = 0.5*sin(pi*x)*sin(pi*y) + 0.2*cos(2*pi*x)

name: Nonlinear Schrödinger equation
description: >-
  A breather, written as its real and imaginary parts. The set-up is that of the maziarraissi/PINNs
  repository.
domain: {x: [-5, 5], t: [0, pi/2]}
periodic: x
fields: [u, v]
equations:
  - u_t = -v_xx/2 - (u^2 + v^2)*v
  - v_t = u_xx/2 + (u^2 + v^2)*u
conditions:
  - u(x, 0) = 2/cosh(x)
  - v(x, 0) = 0

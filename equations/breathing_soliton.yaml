name: A breathing soliton
description: >-
  The nonlinear Schrödinger equation for one complex field. The pulse narrows to twice its height and
  returns, as in Satsuma and Yajima's closed form.
domain: {x: [-15, 15], t: [0, pi/2]}
periodic: x
fields: h
equations: 1j*h_t + h_xx/2 + abs(h)^2*h = 0
conditions: h(x, 0) = 2*sech(x)
exact: 4*exp(0.5j*t)*(cosh(3*x) + 3*exp(4j*t)*cosh(x))/(cosh(4*x) + 4*cosh(2*x) + 3*cos(4*t))

description: A half-wave rectifier with a smoothing capacitor. The diode's current is algebraic.
domain: {t: [0, 0.04]}
fields: [v, i]
parameters: {C: 1e-4, R: 1000, Rs: 10, Is: 1e-9, Vt: 0.045}
equations:
  - C*v' = i - v/R
  - i = Is*(exp((5*sin(100*pi*t) - v - Rs*i)/Vt) - 1)
conditions: v(0) = 0

description: The wind turns with height under the Coriolis force.
domain: {z: [0, 3000]}
fields: [u, v]
parameters: {f: 1.1e-4, K: 5, G: 12, s: sqrt(f/(2*K))}
define: {U: G*(1 - exp(-s*z)*cos(s*z)), V: G*exp(-s*z)*sin(s*z)}
equations:
  - K*u'' = -f*v
  - K*v'' = f*(u - G)
conditions: [u(0) = 0, v(0) = 0, u(3000) = U, v(3000) = V]
exact: {u: U, v: V}

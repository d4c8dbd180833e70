description: A flux quantum that runs along a Josephson junction, in picoseconds.
domain: {x: [0, 4e-4], t: [0, 2e-11]}
fields: phase
parameters: {c: 1.1e7, depth: 2.5e-5, v: 0.6*c, width: 0.8*depth}
define: {U: 4*atan(exp((x - 1.3e-4 - v*t)/width))}
equations: phase_tt = c^2*(phase_xx - sin(phase)/depth^2)
conditions: ["phase(x, 0) = U", "phase_t(x, 0) = U_t", phase = U on boundary]
exact: {phase: U}

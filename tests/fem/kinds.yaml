# Problems with closed forms, one for each kind that the weak form treats in its own way.
# With `manufacture`, the sources and the conditions are changed so that those expressions are the solution.
_square: &square {x: [0, 1], y: [0, 1]}
_ring: &ring
  domain: {x: [-2, 2], y: [-2, 2]}
  region: {bore: x^2 + y^2 > 1, rim: x^2 + y^2 < 4}
_solid: &solid
  U: [u, v]
  S: E/(1 + nu)*(sym(grad(U)) + nu/(1 - 2*nu)*div(U)*identity)
  f: dot(S, normal)

outflow_layer_on_a_line:
  domain: {x: [0, 1]}
  fields: u
  equations: u_x = 1e-5*u_xx
  conditions: [u(0) = 0, u(1) = 1]
  exact: {u: exp((x - 1)*1e5)}
outflow_layer_in_a_plane:
  domain: *square
  fields: u
  equations: u_x = 1e-4*laplace(u)
  conditions: ["u(0, y) = 0", "u(1, y) = 1", dn(u) = 0 on box where 0 < x < 1]
  exact: {u: exp((x - 1)*1e4)}
oblique_and_nonlinear_conditions:
  domain: *square
  fields: u
  equations: (2 + x)*u_xx + u_xy + u_yy = 0
  conditions: ["u(0, y) = 0", "u_x(1, y) + 0.3*u_y + u^3 = 0", "u_y(x, 0) = 0", dn(u) = -u on box where y >= 1]
  manufacture: {u: exp(x*y)}
jump_outside_the_derivative:
  domain: {x: [0, 1]}
  fields: u
  equations: if(x < 0.5, 1, 4)*(u_xx - 2) = 0
  conditions: [u(0) = 0, u(1) = 1]
  exact: {u: x^2}
line_load:
  domain: {x: [0, 1]}
  fields: u
  equations: -u_xx = diff(if(x > 0.25, 1, 0), x)
  conditions: [u(0) = 0, u(1) = 0]
  exact: {u: "min(3*x, 1 - x)/4"}
undeclared_axis:
  domain: {r: [0, 1]}
  fields: u
  equations: u_rr + 2/r*u_r = u
  conditions: u(1) = sinh(1)
  exact: {u: sinh(r)/r}
polar:
  domain: {r: [1, 2], theta: [0, 2*pi]}
  periodic: theta
  coordinates: cylindrical
  fields: u
  equations: laplace(u) = 0
  conditions: ["u(1, theta) = sin(2*theta)", dn(u) = 4*sin(2*theta) on box where r >= 2]
  exact: {u: r^2*sin(2*theta)}
periodic_line:
  domain: {x: [0, 1]}
  periodic: x
  fields: u
  equations: u - u_xx = 0
  manufacture: {u: exp(9*sin(2*pi*x + 1))}
periodic_cell_with_a_hole:
  domain: *square
  periodic: [x, y]
  region: {hole: (x - 0.5)^2 + (y - 0.5)^2 > 0.01}
  fields: u
  equations: u - laplace(u) = 0
  conditions: u = 0 on hole
  manufacture: {u: exp(2*sin(2*pi*x)*cos(2*pi*y + 1))}
narrow_source:
  domain: *square
  region: {corner: x^2 + y^2 > 0.01}
  fields: u
  equations: laplace(u) = 0
  conditions: u = 0 on boundary
  manufacture: {u: x + exp(-((x - 0.61)^2 + (y - 0.37)^2)/1e-6)}
peak_of_the_solution_between_nodes:
  domain: {x: [0, 1]}
  fields: [a, b]
  equations: [a_xx = 0, b_xx = 100*exp(-((a - 0.37)/0.001)^2)]
  conditions: [a(0) = 0, a(1) = 1, b(0) = 0, b_x(1) = 1 + 0.1*sqrt(pi)]
  define: {z: (x - 0.37)/0.001}
  exact: {b: x + 0.00005*(sqrt(pi)*z*(1 + erf(z)) + exp(-z^2))}
reentrant_corner:
  domain: {x: [-1, 1], y: [-1, 1]}
  region: {notch: x > 0 or y > 0}
  fields: u
  define: {shape: "(x^2 + y^2)^(1/3)*cos(2/3*atan2(y - x, x + y))"}
  equations: laplace(u) = 0
  conditions: [u = shape on box, u = 0 on notch]
  exact: {u: shape}
tabulated_conductivity:
  domain: *square
  fields: T
  tables: {k: {points: [-0.5, 0.5, 1.5], values: [0.5, 1.5, 2.5]}}
  equations: div(k(T)*grad(T)) = 0
  conditions: ["T(0, y) = 0", "T(1, y) = 1", dn(T) = 0 on box where 0 < x < 1]
  exact: {T: sqrt(1 + 3*x) - 1}
power_law_flux:
  <<: *ring
  fields: u
  define: {q: norm(grad(u))*grad(u)}
  equations: div(q) = 0
  conditions: [u = 2 on bore, "dot(q, normal) = 1/2 on rim"]
  guess: {u: x^2 + y^2}
  exact: {u: 2*(x^2 + y^2)^0.25}
level_from_an_integral:
  <<: *ring
  fields: u
  equations: laplace(u) = 0
  conditions: [dn(u) = 0 on boundary, integral(u) = 0]
  manufacture: {u: sin(x)*exp(y)}
floating_electrode:
  <<: *ring
  fields: {T: [x, y], V: []}
  equations: laplace(T) = 0
  conditions: [T = V on bore, T = 0 on rim, integral(dn(T) on bore) = 2*pi]
  exact: {T: log(4/(x^2 + y^2))/2, V: log(2)}
integral_in_the_equation:
  domain: {x: [0, 1]}
  fields: u
  equations: u_xx = -2 + 30*(integral(u, x, 0, 1) - 1/6)
  conditions: [u(0) = 0, u(1) = 0]
  exact: {u: x*(1 - x)}
contact_resistance:
  <<: *ring
  fields: T
  define: {liner: x^2 + y^2 < 1.5^2, k: "if(liner, 1, 4)", ring: log(x^2 + y^2)/2}
  equations: div(k*grad(T)) = 0
  conditions: [T = 0 on bore, k*dn(T) = 1/2 on rim, jump(T) = 0.6*k*dn(T) on liner]
  exact: {T: "if(liner, ring, log(1.5) + 0.4 + (ring - log(1.5))/4)"}
contact_on_part_of_an_interface:
  domain: *square
  fields: c
  define: {chip: x < 0.5 and y < 0.5}
  equations: laplace(c) = 0
  conditions: ["c(0, y) = 0", "c(1, y) = 1", dn(c) = 0 on box where 0 < x < 1, jump(c) = dn(c) on chip where y >= 0.5]
  exact: {c: x}
partition_coefficient:
  domain: *square
  fields: c
  define: {left: x < 0.5, k: "if(left, 1, 2)"}
  equations: div(k*grad(c)) = 0
  conditions: ["c(0, y) = 0", "c(1, y) = 2.5", dn(c) = 0 on box where 0 < x < 1, jump(c) = c on left]
  exact: {c: "if(left, 2*x, 1.5 + x)"}
darcy:
  <<: *ring
  fields: [u, v, p]
  define: {U: [u, v]}
  equations: [U = -3*grad(p), div(U) = 0]
  conditions: [p = 0 on bore, "dot(U, normal) = -3 on rim"]
  exact: {p: log(x^2 + y^2), u: -6*x/(x^2 + y^2), v: -6*y/(x^2 + y^2)}
clamped_plate:
  domain: {x: [-1, 1], y: [-1, 1]}
  region: {rim: x^2 + y^2 < 1}
  fields: [w, m]
  equations: [laplace(w) = m, laplace(m) = 64]
  conditions: [w = 0 on rim, dn(w) = 0 on rim]
  exact: {w: (1 - x^2 - y^2)^2}
sliding_on_a_curved_wall:
  <<: *ring
  fields: [u, v]
  parameters: {E: 1e9, nu: 0.3}
  define: *solid
  equations: div(S) = 0
  conditions: ["U = [x - y, x + y] on bore", "dot(U, normal) = 0 on rim", "f = dot(f, normal)*normal on rim"]
  exact: {u: (4/(x^2 + y^2) - 1)/3*x - y, v: (4/(x^2 + y^2) - 1)/3*y + x}
rubber_tube_held_at_points:
  <<: *ring
  fields: [u, v]
  parameters: {E: 1, nu: 0.49999}
  define: {<<: *solid, stretch: (1 + nu)/3*(1 - 2*nu + 4/(x^2 + y^2))}
  equations: div(S) = 0
  conditions: [f = -normal on bore, f = 0 on rim, "v(2, 0) = 0", "v(-2, 0) = 0", "u(0, 2) = 0"]
  exact: {u: stretch*x, v: stretch*y}
thin_beam_in_bending:
  domain: {x: [0, 1], y: [-0.002, 0.002]}
  fields: [u, v]
  parameters: {E: 1, nu: 0}
  define: *solid
  equations: div(S) = 0
  conditions: ["U(0, y) = 0", "f = [y, 0] on box where x >= 1", f = 0 on box where 0 < x < 1]
  exact: {u: x*y, v: -x^2/2}
axisymmetric_solid:
  domain: {r: [0, 1], z: [0, 1]}
  coordinates: cylindrical
  fields: [u, v]
  parameters: {E: 1, nu: 0.3}
  define: *solid
  equations: div(S) = 0
  conditions: [f = 0 on boundary where z > 0, "v(r, 0) = 0", "S[r, z] = 0 on box where z <= 0"]
  manufacture: {u: r*cos(z + r^2), v: exp(z)*cos(r)}
channel_driven_by_pressures:
  domain: {x: [0, 4], y: [0, 1]}
  fields: [u, v, p]
  define: {U: [u, v]}
  equations: ["dot(grad(U), U) = 0.1*laplace(U) - grad(p)", div(U) = 0]
  conditions: [U = 0 on boundary where 0 < x < 4, "p(0, y) = 4", "v(0, y) = 0", "p(4, y) = 0", "U_x(4, y) = 0"]
  exact: {u: 5*y*(1 - y), p: 4 - x}
flow_that_slips:
  <<: *ring
  fields: [u, v, p]
  define: {U: [u, v], S: 2*sym(grad(U)) - p*identity}
  equations: ["div(S) = dot(grad(U), U)", div(U) = 0]
  conditions:
    - U = [-y, x] on bore
    - dot(U, normal) = 0 on rim
    - cross(normal, dot(S, normal)) = 0 on rim
    - p(1, 0) = 0.5
  exact: {u: -y, v: x, p: (x^2 + y^2)/2}
pressure_that_jumps_with_the_viscosity:
  domain: *square
  fields: [u, v, p]
  define: {U: [u, v], S: "if(x < 0.5, 1, 10)*sym(grad(U)) - p*identity"}
  equations: [div(S) = 0, div(U) = 0]
  conditions: ["U = [x, -y] on boundary", "p(0, 0) = 0"]
  exact: {u: x, v: -y, p: "if(x < 0.5, 0, 9)"}
ball_in_a_cube:
  domain: {x: [0, 1], y: [0, 1], z: [0, 1]}
  region: {ball: x^2 + y^2 + z^2 > 0.4^2}
  fields: u
  equations: div((1 + u^2)*grad(u)) = 0
  conditions: [u = 0 on ball, dn(u) = -u on box]
  manufacture: {u: x*y + sin(z)}
  tol: 1.0e-3
heat_with_data_that_change:
  domain: {x: [0, 1], y: [0, 1], t: [0, 1]}
  region: {corner: x^2 + y^2 > 0.1}
  fields: u
  equations: u_t = laplace(u)
  conditions: ["u(x, y, 0) = 0", u = 0 on corner, dn(u) = -u on box]
  manufacture: {u: cos(x + 2*t)*exp(y)}
wave:
  domain: {x: [0, 1], y: [0, 1], t: [0, 1]}
  fields: u
  equations: u_tt = laplace(u)
  conditions: ["u(x, y, 0) = sin(pi*x)*sin(pi*y)", "u_t(x, y, 0) = 0", u = 0 on boundary]
  exact: {u: sin(pi*x)*sin(pi*y)*cos(sqrt(2)*pi*t)}
stirred_bath:
  domain: {x: [0, 1], t: [0, 1]}
  fields: {T: [x, t], b: [t]}
  equations: [T_t = T_xx, "b_t = -T_x(1, t) + exp(t + 1)"]
  conditions: ["T(x, 0) = cosh(x)", b(0) = cosh(1), "T_x(0, t) = 0", "T(1, t) = b(t)"]
  exact: {T: exp(t)*cosh(x), b: exp(t)*cosh(1)}
pure_advection:
  domain: {x: [0, 1], t: [0, 1]}
  fields: u
  equations: u_t + u_x = 0
  conditions: ["u(x, 0) = sin(5*x)", "u(0, t) = -sin(5*t)"]
  exact: {u: sin(5*(x - t))}
condition_that_changes_its_kind:
  domain: {x: [0, 1], t: [0, 1]}
  fields: u
  equations: u_t = u_xx
  conditions:
    - u(x, 0) = cos(x)
    - u_x(0, t) = 0
    - u(1, t) = exp(-t)*cos(1) where t < 0.5
    - u_x(1, t) = -exp(-t)*sin(1) where t >= 0.5
  exact: {u: exp(-t)*cos(x)}
field_that_does_not_spread:
  domain: {x: [0, 1], t: [0, 1]}
  fields: [u, s]
  equations: [u_t = u_xx, "s_t = if(x < 0.5, 1, 2)*u"]
  conditions: ["u(x, 0) = cos(x)", "s(x, 0) = 0", "u_x(0, t) = 0", "u(1, t) = exp(-t)*cos(1)"]
  exact: {s: "if(x < 0.5, 1, 2)*(1 - exp(-t))*cos(x)"}
flow_that_speeds_up:
  domain: {x: [0, 1], y: [0, 1], t: [0, 1]}
  fields: [u, v, p]
  define: {U: [u, v], W: [x, -y]}
  equations: ["U_t + dot(grad(U), U) = laplace(U) - grad(p)", div(U) = 0]
  conditions: ["U(x, y, 0) = W", U = (1 + t)*W on boundary, "p(0, 0, t) = 0"]
  exact: {u: (1 + t)*x, p: (y^2 - x^2)/2 - (1 + t)^2*(x^2 + y^2)/2}
flow_in_a_cube:
  domain: {x: [0, 1], y: [0, 1], z: [0, 1]}
  fields: [u, v, w, p]
  define: {U: [u, v, w], S: 2*sym(grad(U)) - p*identity, W: [y^2, z^2, x^2]}
  equations: [div(S) = 0, div(U) = 0]
  conditions: [U = W on boundary, "p(0, 0, 0) = 0"]
  exact: {u: y^2, p: 2*(x + y + z)}
  tol: 1.0e-3
  size: 0.5
buoyant_flow_in_a_cube:
  domain: {x: [0, 1], y: [0, 1], z: [0, 1]}
  fields: [u, v, w, p, T]
  define: {U: [u, v, w], W: [y^2, z, x]}
  equations:
    - dot(grad(U), U) + grad(p) - laplace(U)/10 - [0, 0, T] = dot(grad(W), W) - laplace(W)/10 + [1, 0, -x*y]
    - div(U) = 0
    - dot(U, grad(T)) - laplace(T)/10 = dot(W, grad(x*y))
  conditions: [U = W on boundary, T = x*y on boundary, "p(0, 0, 0) = 0"]
  exact: {u: y^2, p: x, T: x*y}
  tol: 1.0e-2
  size: 1
thin_plate_of_mindlin:
  domain: {x: [-1, 1], y: [-1, 1]}
  region: {rim: x^2 + y^2 < 1}
  fields: [w, a, b]
  define: {R: [a, b], Q: 3.5e6*(grad(w) - R), M: 0.7*sym(grad(R)) + 0.3*div(R)*identity, s: 1 - x^2 - y^2}
  equations: [div(Q) + 1 = 0, div(M) + Q = 0]
  conditions: [w = 0 on rim, R = 0 on rim]
  exact: {w: s^2/64 + s/14e6, a: -x*s/16}
flow_along_a_pipe:
  domain: {r: [0, 1], z: [0, 5]}
  coordinates: cylindrical
  fields: [u, w, p]
  define: {U: [u, w]}
  equations: ["100*dot(grad(U), U) = div(2*sym(grad(U)) - p*identity)", div(U) = 0]
  conditions: ["U(1, z) = 0", "U(r, 0) = [0, 1 - r^2]", "u(r, 5) = 0", "p(r, 5) = 0"]
  exact: {w: 1 - r^2, p: 4*(5 - z)}

# Problems with closed forms, one for each kind that the grid lowering treats in its own way.
two_reaction_layers:
  domain:
    x: [0, 1]
  fields: u
  equations: 1e-10*u_xx - u = -1
  conditions: [u(0) = 0, u(1) = 0]
  exact: {u: 1 - exp(-x/1e-5) - exp((x - 1)/1e-5)}
turning_point:
  domain:
    x: [-1, 1]
  fields: u
  equations: 1e-6*u_xx + x*u_x = 0
  conditions: [u(-1) = -1, u(1) = 1]
  exact: {u: erf(x/sqrt(2e-6))}
outflow_layer:
  domain:
    x: [0, 1]
  fields: u
  equations: 1e-6*u_xx - u_x = 0
  conditions: [u(0) = 0, u(1) = 1]
  exact: {u: exp((x - 1)/1e-6)}
viscous_front:
  domain:
    x: [-1, 1]
  fields: u
  equations: 0.05*u_xx = u*u_x
  conditions: [u(-1) = tanh(10), u(1) = -tanh(10)]
  exact: {u: -tanh(10*x)}
flux_data_with_one_value:
  domain:
    x: [0, 1]
    y: [0, 1]
  fields: u
  equations: laplace(u) = cos(pi*x)
  conditions: [dn(u) = 0 on boundary, 'u(0, 0) = 0']
  exact: {u: (1 - cos(pi*x))/pi^2}
flux_data_with_a_mean:
  domain:
    x: [0, 1]
    y: [0, 1]
  fields: u
  equations: laplace(u) = cos(pi*x)
  conditions: [dn(u) = 0 on boundary, 'integral(integral(u, x, 0, 1), y, 0, 1) = 0']
  exact: {u: (-cos(pi*x))/pi^2}
periodic_poisson:
  domain:
    x: [0, 1]
    y: [0, 1]
  fields: u
  equations: laplace(u) = cos(2*pi*x)*sin(4*pi*y)
  conditions: ['u(0, 0) = 0']
  exact: {u: -cos(2*pi*x)*sin(4*pi*y)/(20*pi^2)}
  periodic: [x, y]
catenary:
  domain:
    x: [-1, 1]
  fields: y
  equations: y'' = sqrt(1 + y'^2)
  conditions: [y(-1) = cosh(1), y(1) = cosh(1)]
  exact: {y: cosh(x)}
minimal_surface:
  domain:
    x: [0, 1]
    y: [0, 1]
  fields: u
  equations: div(grad(u)/sqrt(1 + dot(grad(u), grad(u)))) = 0
  conditions: [u = log(cos(y)/cos(x)) on boundary]
  exact: {u: log(cos(y)/cos(x))}
advection:
  domain:
    x: [0, 1]
    t: [0, 1]
  fields: u
  equations: u_t + u_x = 0
  conditions: ['u(x, 0) = sin(5*x)', 'u(0, t) = sin(-5*t)']
  exact: {u: sin(5*(x - t))}
advection_with_a_redundant_outflow:
  domain:
    x: [0, 1]
    t: [0, 1]
  fields: u
  equations: u_t - u_x = 0
  conditions: ['u(x, 0) = sin(5*x)', u = sin(5*(x + t)) on boundary]
  exact: {u: sin(5*(x + t))}
flow_that_parts:
  domain:
    x: [-1, 1]
    t: [0, 1]
  fields: u
  equations: u_t + x*u_x = 0
  conditions: ['u(x, 0) = sin(5*x)']
  exact: {u: sin(5*x*exp(-t))}
exponential_growth:
  domain:
    t: [0, 50]
  fields: u
  equations: u' = u
  conditions: [u(0) = 1]
  exact: {u: exp(t)}
slow_start:
  domain:
    t: [0, 1]
  fields: u
  equations: u' = t^10
  conditions: [u(0) = 0]
  exact: {u: t^11/11}
narrow_pulse_in_time:
  domain:
    t: [0, 100]
  fields: u
  equations: u' = exp(-((t - 37.3)/0.001)^2)
  conditions: [u(0) = 0]
  exact: {u: 0.001*sqrt(pi)/2*(1 + erf((t - 37.3)/0.001))}
thin_layer_in_a_thick_wall:
  domain:
    x: [0, 1]
    t: [0, 10]
  fields: u
  equations: u_t = 1e-7*u_xx
  conditions: ['u(x, 0) = 293', 'u(0, t) = 393', 'u(1, t) = 293']
  exact: {u: 293 + 100*erfc(x/sqrt(4e-7*t))}
step_in_the_initial_state:
  domain:
    x: [-5, 5]
    t: [0, 0.1]
  fields: u
  equations: u_t = u_xx
  conditions: ['u(x, 0) = sign(x)', 'u_x(-5, t) = 0', 'u_x(5, t) = 0']
  exact: {u: erf(x/sqrt(4*t))}
vibrating_beam:
  domain:
    x: [0, 1]
    t: [0, 1]
  fields: w
  equations: w_tt + w_xxxx = 0
  conditions: ['w(x, 0) = sin(pi*x)', 'w_t(x, 0) = 0', w = 0 on boundary, 'w_xx(0, t) = 0', 'w_xx(1, t) = 0']
  exact: {w: sin(pi*x)*cos(pi^2*t)}
stepped_beam:
  domain:
    x: [0, 1]
  fields: w
  equations: diff(if(x<0.4, 2, 1)*w_xx, x, 2) = 1
  conditions: [w(0) = 0, w_x(0) = 0, w_xx(1) = 0, w_xxx(1) = 0]
  exact: {w: '((1 - x)^4/24 + x/6 - 1/24)/2 + if(x<0.4, 0, ((1 - x)^4/24 - 0.6^4/24 + 0.6^3/6*(x - 0.4))/2)'}
membrane:
  domain:
    x: [0, 1]
    y: [0, 1]
    t: [0, 1]
  fields: u
  equations: u_tt = laplace(u)
  conditions: ['u(x, y, 0) = sin(pi*x)*sin(2*pi*y)', 'u_t(x, y, 0) = 0', u = 0 on boundary]
  exact: {u: sin(pi*x)*sin(2*pi*y)*cos(sqrt(5)*pi*t)}
sphere:
  domain:
    r: [0, 1]
    t: [0, 0.3]
  fields: u
  equations: u_t = laplace(u)
  conditions: ['u(r, 0) = sin(pi*r)/r', 'u(1, t) = 0']
  exact: {u: sin(pi*r)/r*exp(-pi^2*t)}
  coordinates: spherical
disc:
  domain:
    r: [0, 1]
    theta: [0, 2*pi]
  fields: u
  equations: laplace(u) = 0
  conditions: ['u(1, theta) = exp(cos(theta))*cos(sin(theta))']
  exact: {u: exp(r*cos(theta))*cos(r*sin(theta))}
  coordinates: cylindrical
  periodic: theta
disc_in_time:
  domain:
    r: [0, 1]
    theta: [0, 2*pi]
    t: [0, 1]
  fields: u
  equations: u_t = laplace(u)
  conditions: ['u(1, theta, t) = exp(cos(theta) + t)', 'u(r, theta, 0) = exp(r*cos(theta))']
  exact: {u: exp(r*cos(theta) + t)}
  coordinates: cylindrical
  periodic: theta
round_plate:
  domain:
    r: [0, 1]
  fields: w
  equations: laplace(laplace(w)) = 64
  conditions: [w(1) = 0, w_r(1) = 0]
  exact: {w: (1 - r^2)^2}
  coordinates: cylindrical
conditions_at_both_times:
  domain:
    t: [0, 1]
  fields: u
  equations: u'' = -u
  conditions: [u(0) = 0, u(1) = 1]
  exact: {u: sin(t)/sin(1)}
condition_in_the_middle:
  domain:
    t: [0, 2]
  fields: u
  equations: u' = -u^2
  conditions: [u(1) = 0.5]
  exact: {u: 1/(1 + t)}
volterra:
  domain:
    t: [0, 3]
  fields: u
  equations: u' = -integral(u(s), s, 0, t)
  conditions: [u(0) = 1]
  exact: {u: cos(t)}
fredholm:
  domain:
    x: [0, 1]
  fields: u
  equations: u = x + integral(x*s*u(s), s, 0, 1)
  exact: {u: 1.5*x}
integral_condition:
  domain:
    x: [0, 1]
    t: [0, 1]
  fields: u
  equations: u_t = u_xx
  conditions: ['u(x, 0) = cos(pi*x) + 1', 'u_x(0, t) = 0', 'integral(u, x, 0, 1) = 1']
  exact: {u: 1 + cos(pi*x)*exp(-pi^2*t)}
family:
  domain:
    x: [0, 1]
    k: [0.1, 1]
    t: [0, 1]
  fields: u
  equations: u_t = k*u_xx
  conditions: ['u(x, k, 0) = sin(pi*x)', u = 0 on boundary]
  exact: {u: sin(pi*x)*exp(-k*pi^2*t)}
  family: k
family_of_odes:
  domain:
    k: [0.1, 10]
    t: [0, 1]
  fields: u
  equations: u_t = -k*u^2
  conditions: ['u(k, 0) = 1']
  exact: {u: 1/(1 + k*t)}
  family: k
first_order_waves:
  domain:
    x: [0, 1]
    t: [0, 1]
  fields: [p, v]
  equations: [p_t + v_x = 0, v_t + p_x = 0]
  conditions: ['p(x, 0) = cos(pi*x)', 'v(x, 0) = 0', v = 0 on boundary]
  exact: {p: cos(pi*x)*cos(pi*t)}
heat_in_a_cube:
  domain:
    x: [0, 1]
    y: [0, 1]
    z: [0, 1]
    t: [0, 0.1]
  fields: u
  equations: u_t = laplace(u)
  conditions: ['u(x, y, z, 0) = sin(pi*x)*sin(pi*y)*sin(pi*z)', u = 0 on boundary]
  exact: {u: sin(pi*x)*sin(pi*y)*sin(pi*z)*exp(-3*pi^2*t)}
third_order:
  domain:
    x: [0, 1]
    t: [0, 1]
  fields: u
  equations: u_t + u_xxx = 0
  conditions: ['u(x, 0) = sin(x)', 'u(0, t) = sin(t)', 'u(1, t) = sin(1 + t)', 'u_x(1, t) = cos(1 + t)']
  exact: {u: sin(x + t)}
condition_on_a_rate:
  domain:
    x: [0, 1]
    t: [0, 1]
  fields: u
  equations: u_t = u_xx
  conditions: ['u(x, 0) = exp(x)', 'u_t(0, t) = u_x(0, t)', 'u(1, t) = exp(1 + t)']
  exact: {u: exp(x + t)}
linked_ends:
  domain:
    x: [0, 1]
    t: [0, 1]
  fields: c
  equations: c_t = c_xx
  conditions: ['c(x, 0) = 1 + x', 'c(0, t) = c(1, t)/2', 'c_x(0, t) = c_x(1, t)']
  exact: {c: 1 + x}
nanometres:
  domain:
    x: [0, 1.0e-08]
    t: [0, 1.0e-09]
  fields: n
  equations: n_t = 1e-7*n_xx
  conditions: ['n(x, 0) = 1e24*sin(pi*x/1e-8)', n = 0 on boundary]
  exact: {n: 1e24*sin(pi*x/1e-8)*exp(-pi^2*1e9*t)}
flux_to_be_found:
  domain:
    x: [0, 1]
    t: [0, 1]
  fields:
    u: [x, t]
    q: [t]
  equations: u_t = u_xx
  conditions: ['u(x, 0) = exp(x)', 'u_x(0, t) = q(t)', 'u(1, t) = exp(1 + t)', 'u(0, t) = exp(t)']
  exact: {u: exp(x + t), q: exp(t)}
constant_to_be_found:
  domain:
    x: [0, 1]
  fields:
    u: [x]
    G: []
  equations: u_xx = -G
  conditions: [u(0) = 0, u(1) = 0, 'integral(u, x, 0, 1) = 1']
  exact: {u: 6*x*(1 - x)}
narrow_initial_peak:
  domain:
    x: [0, 100]
    t: [0, 1]
  fields: u
  equations: u_t = 1e-3*u_xx
  conditions: ['u(x, 0) = exp(-(x - 61.7)^2/4e-4)', u = 0 on boundary]
  exact: {u: exp(-(x - 61.7)^2/(4e-4 + 4e-3*t))/sqrt(1 + 10*t)}
wave_that_coarse_grids_alias:
  domain:
    x: [0, 1]
    t: [0, 1.0e-05]
  periodic: x
  fields: u
  equations: u_t = u_xx
  conditions: u(x, 0) = cos(160*pi*x) + sin(2*pi*x)
  exact: {u: cos(160*pi*x)*exp(-160^2*pi^2*t) + sin(2*pi*x)*exp(-4*pi^2*t)}
point_source:
  domain:
    x: [0, 1]
  fields: u
  equations: -u_xx = diff(if(x > 0.4, 1, 0), x)
  conditions: u = 0 on boundary
  exact: {u: 'min(0.6*x, 0.4*(1 - x))'}
mass_that_jumps_in_time:
  domain:
    t: [0, 2]
  fields: u
  equations: diff(if(t < 1, 1, 2)*u, t) = 0
  conditions: u(0) = 1
  exact: {u: 'if(t < 1, 1, 0.5)'}
flow_that_meets:
  domain:
    x: [-1, 1.5]
    t: [0, 2]
  fields: u
  equations: u_t - x*u_x = 0
  conditions: ['u(x, 0) = sin(2*x)', 'u(-1, t) = sin(-2*exp(t))', 'u(1.5, t) = sin(3*exp(t))']
  exact: {u: sin(2*x*exp(t))}
flow_that_turns:
  domain:
    x: [0, 1]
    t: [0, 12]
  fields: u
  define: {U: sin(5*(x - sin(t)))}
  equations: u_t + cos(t)*u_x = 0
  conditions: ['u(x, 0) = sin(5*x)', 'u(0, t) = U where cos(t) > 0', 'u(1, t) = U where cos(t) < 0']
  exact: {u: U}
friction_that_sticks:
  domain:
    t: [0, 3]
  fields: s
  define: {w: 'min(t, 0.3*pi - 1e-12)', n: floor(10*w/pi)}
  equations: 2*s'' = -200*s - 3*sign(s')
  conditions: [s(0) = 0.1, s'(0) = 0]
  exact: {s: (0.1 - (2*n + 1)*0.015)*cos(10*w) + cos(pi*n)*0.015}
thermostat:
  domain:
    t: [0, 1000]
  fields: T
  equations: 100*T' = if(T < 330, 80, 0) - (T - 290)
  conditions: T(0) = 290
  exact: {T: 'min(330, 370 - 80*exp(-t/100))'}
conductivity_that_nearly_vanishes:
  domain:
    x: [0, 1]
  fields: u
  tables: {k: {points: [0, 2], values: [0, 2]}}
  equations: diff(k(u)*u_x, x) = 0
  conditions: [u(0) = 0.03, u(1) = 1]
  exact: {u: sqrt(0.0009 + 0.9991*x)}
peak_between_steps:
  domain: {t: [0, 10]}
  fields: [a, b]
  equations: [a' = 1, "b' = 0.1 + 50*exp(-((a - 4.3)/0.01)^2)"]
  conditions: [a(0) = 0, b(0) = 0]
  exact: {a: t, b: "0.1*t + 0.25*sqrt(pi)*(1 + erf((t - 4.3)/0.01))"}
peak_between_nodes:
  domain: {x: [0, 1]}
  fields: [a, b]
  equations: [a_xx = 0, "b_xx = 100*exp(-((a - 0.37)/0.001)^2)"]
  conditions: [a(0) = 0, a(1) = 1, b(0) = 0, b_x(1) = 1 + 0.1*sqrt(pi)]
  define: {z: (x - 0.37)/0.001}
  exact: {b: x + 0.00005*(sqrt(pi)*z*(1 + erf(z)) + exp(-z^2))}
peak_in_a_table:
  domain: {t: [0, 100]}
  fields: T
  tables: {C: {points: [250, 333, 333.05, 333.1, 450], values: [1, 1, 201, 1, 1]}}
  equations: C(T)*T' = 1
  conditions: T(0) = 300
  define: {s: t - 33, r: 43.1 - t}
  exact: {T: "if(t < 33, 300 + t, if(t < 38.05, 333 + (sqrt(1 + 8000*s) - 1)/4000, if(t < 43.1, 333.1 - (sqrt(1 + 8000*r) - 1)/4000, 290 + t)))"}
root_that_reaches_zero:
  domain: {t: [0, 150]}
  fields: h
  equations: h' = -0.02*sqrt(max(h, 0))
  conditions: h(0) = 1
  exact: {h: "max(1 - 0.01*t, 0)^2"}
peak_between_two_smooth_steps:
  domain: {t: [0, 10]}
  fields: [a, b]
  equations: [a' = 1, "b' = 0.1 + 25*(tanh((a - 4.3)/0.001) - tanh((a - 4.31)/0.001))"]
  conditions: [a(0) = 0, b(0) = 0]
  define: {p: abs(t - 4.3), q: abs(t - 4.31)}
  exact: {b: "0.1*t + 25*(p - q + 0.01 + 0.001*(log(1 + exp(-2000*p)) - log(1 + exp(-2000*q))))"}
decay_that_grows_back:
  domain: {t: [0, 80]}
  fields: u
  equations: u' = (t - 40)*u/10
  conditions: u(0) = 1
  exact: {u: exp((t^2/2 - 40*t)/10)}
second_wave:
  domain: {t: [0, 100]}
  fields: [S, I]
  equations: [S' = 0.02, I' = (S - 1)*I]
  conditions: [S(0) = 0, I(0) = 0.1]
  exact: {I: 0.1*exp(0.01*t^2 - t)}
narrow_weight_in_an_integral:
  domain: {x: [0, 1]}
  fields: u
  equations: u = x + 100*integral(exp(-((s - 0.37)/0.001)^2)*u(s), s, 0, 1)
  exact: {u: x + 0.037*sqrt(pi)/(1 - 0.1*sqrt(pi))}
train_of_narrow_pulses:
  domain: {t: [0, 100]}
  fields: u
  equations: u' = 0.01 + 10*exp(-((mod(t, 10) - 3.3)/0.002)^2)
  conditions: u(0) = 0
  exact: {u: "0.01*t + 0.01*sqrt(pi)*(2*floor(t/10) + 1 + erf((t - 10*floor(t/10) - 3.3)/0.002))"}
peak_that_all_sites_pass_at_once:
  domain: {x: [0, 1], t: [0, 10]}
  fields: [a, b]
  equations: [a_t = a_xx + 1, "b_t = b_xx + 0.1 + 50*exp(-((a - 4.3)/0.01)^2)"]
  conditions: ["a(x,0) = 0", "b(x,0) = 0", dn(a) = 0 on boundary, dn(b) = 0 on boundary]
  exact: {b: "0.1*t + 0.25*sqrt(pi)*(1 + erf((t - 4.3)/0.01))"}
narrow_peaks_in_integrals_of_data:
  domain: {x: [0, 1]}
  fields: u
  equations: u = x + 100*x^2*integral(exp(-((s - 0.37)/0.0002)^2) + if(0.71 < s < 0.7102, 1, 0), s, 0, 1)
  exact: {u: x + 0.02*x^2*(sqrt(pi) + 1)}
moving_peak_in_an_integral_of_data:
  domain: {x: [0, 1]}
  fields: u
  equations: u = x + 100*integral(s*exp(-((s - x)/0.001)^2), s, 2, -1)
  exact: {u: x - 0.1*sqrt(pi)*x}
mode_that_dies_out_and_grows_back:
  domain: {x: [0, 1], t: [0, 80]}
  fields: u
  equations: u_t = u_xx/pi^2 + u + (t - 40)*u/10
  conditions: ["u(x, 0) = sin(pi*x)", u = 0 on boundary]
  exact: {u: sin(pi*x)*exp((t^2/2 - 40*t)/10)}
ripple_that_only_its_force_shows:
  domain: {t: [0, 1]}
  fields: [u, F]
  equations: [u'' + F = 0, F = 1e6*(u - t)]
  conditions: [u(0) = 0, u'(0) = 1.001]
  exact: {F: sin(1000*t)}
strong_drift_along_one_axis:
  domain: {x: [0, 1], y: [0, 1], t: [0, 0.4]}
  fields: u
  define: {U: "exp(-((x - 0.3 - t)^2 + (y - 0.5)^2)/(0.04*(1 + t)))/(1 + t)"}
  equations: u_t + u_x = 0.01*laplace(u)
  conditions: ["u(x, y, 0) = U", u = U on boundary]
  exact: {u: U}
viscosity_that_vanishes_with_the_gradient:
  domain: {y: [0, 1]}
  fields: u
  equations: diff(abs(u_y)^0.5*u_y, y) = -1
  conditions: [u_y(0) = 0, u(1) = 0]
  exact: {u: 0.6*(1 - y^(5/3))}
thermostat_with_a_sensor:
  domain: {x: [0, 1], t: [0, 1]}
  fields: u
  equations: u_t = u_xx + if(u(0.5, t) < 0.37, 1, -0.1)
  conditions: ["u(x, 0) = 0", dn(u) = 0 on boundary]
  exact: {u: "min(t, 0.37)"}
thermostat_on_the_mean_that_switches_a_flux:
  domain: {x: [0, 1], t: [0, 1]}
  fields: [u, heat]
  equations: [u_t = u_xx, "heat = integral(u, x, 0, 1)"]
  conditions: ["u(x, 0) = 0", "u_x(0, t) = 0", "u_x(1, t) = if(integral(u, x, 0, 1) < 0.37, 1, -0.1)"]
  exact: {heat: "min(t, 0.37)"}
pulse_written_as_a_power_of_two:
  domain: {t: [0, 1]}
  fields: u
  equations: u' = 0.1 + 1e3*2^(-((t - 0.37)/1e-3)^2)
  conditions: u(0) = 0
  exact: {u: 0.1*t + sqrt(pi/log(2))*(1 + erf((t - 0.37)*1e3*sqrt(log(2))))/2}
peak_whose_exponent_is_a_parameter:
  domain: {t: [0, 1]}
  fields: [a, u]
  parameters: {n: 2}
  define: {z: 1e5*(t - 0.37)}
  equations: [a' = 1, u' = 0.1 + 1e5*(1 + ((a - 0.37)/1e-5)^2)^(-n)]
  conditions: [a(0) = 0, u(0) = 0]
  exact: {u: 0.1*t + pi/4 + (atan(z) + z/(1 + z^2))/2}
window_between_two_floors:
  domain: {t: [0, 1]}
  fields: [a, u]
  equations: [a' = 1, u' = 0.1 + 1000*(floor(a + 0.631) - floor(a + 0.63))]
  conditions: [a(0) = 0, u(0) = 0]
  exact: {u: "0.1*t + 1000*min(max(t - 0.369, 0), 0.001)"}

"""Problems of every kind that the evolutional networks take, against answers in closed form."""

import numpy as np
import pytest
from scipy.special import erfc

import pdsl
from pdsl.solvers import Ednn
from tutorials.energy_stable_networks import one_run

ALONE = Ednn(reference=False)
LINE = {"x": [0, 1], "t": [0, 1]}


def made(equations, conditions, domain=LINE, fields=None, exact="exp(-t)*sin(3*x + t) + 2", **more):
    exact = exact if isinstance(exact, dict) else {"u": exact}
    problem = pdsl.Problem(
        domain=domain, fields=fields or list(exact), equations=equations, conditions=conditions, **more
    )
    return problem.manufacture(**exact)


START, WALLS = "u(x, 0) = 0", ["u(x, 0) = 0", "u = 0 on boundary"]
KINDS = {
    "moving walls": lambda: made("u_t + u*u_x = diff((1 + u^2)*u_x, x)", WALLS),
    "flux and radiation": lambda: made("u_t = u_xx", [START, "u_x(0, t) = 0", "u_x(1, t) = -u(1, t)^4"]),
    "inflow": lambda: made("u_t + u_x = 0", [START, "u(0, t) = 0"]),
    "fourth order": lambda: made("u_t = -u_xxxx", [*WALLS, "u_x(0, t) = 0", "u_x(1, t) = 0"]),
    "mixed derivative": lambda: made("u_t - u_xxt + u*u_x = 0", WALLS),
    "SI units": lambda: made(
        "3.6e6*u_t = 45*u_xx",
        [START, "u(0, t) = 0", "-45*u_x(0.002, t) = 900*(u(0.002, t) - 293)"],
        {"x": [0, 0.002], "t": [0, 60]},
        exact="900 + 40*cos(2000*x)*exp(-t/20)",
    ),
    "sphere": lambda: made(
        "u_t = laplace(u)",
        ["u(r, 0) = 0", "u_r(1, t) = -u(1, t)"],
        {"r": [0, 1], "t": [0, 1]},
        exact="cos(3*r)*exp(-t)",
        coordinates="spherical",
    ),
    "algebraic field": lambda: made(
        ["m = u^3 - u - 0.1*u_xx", "u_t = m_xx"],
        [START, "dn(u) = 0 on boundary", "dn(m) = 0 on boundary"],
        exact={"u": "cos(3*x + t)/2", "m": "1e3*sin(2*x)*exp(-t)"},
    ),
    "plate": lambda: made(
        "u_t = (1 + x*y)*laplace(u)",
        ["u(x, y, 0) = 0", "u(0, y, t) = 0", "u(1, y, t) = 0", "u_y(x, 0, t) = 0", "u_y(x, 1, t) = -u(x, 1, t)"],
        {"x": [0, 1], "y": [0, 1], "t": [0, 1]},
        exact="sin(2*x + y - t)",
    ),
    "cube": lambda: made(
        "u_t = laplace(u) - u^3",
        ["u(x, y, z, 0) = 0", "u = 0 on boundary"],
        {"x": [0, 1], "y": [0, 1], "z": [0, 1], "t": [0, 0.5]},
        exact="cos(x + 2*y*z)*exp(-t)",
    ),
    "time first, and a family": lambda: pdsl.Problem(
        domain={"t": [0, 1], "k": [0.1, 0.3], "x": [0, 1]},
        family="k",
        fields="u",
        equations="u_t = k*u_xx",
        conditions=["u(0, k, x) = sin(pi*x)", "u = 0 on boundary"],
        exact={"u": "sin(pi*x)*exp(-k*pi^2*t)"},
    ),
    "integrals": lambda: pdsl.Problem(
        domain=LINE,
        fields="u",
        equations="u_t = integral(u(s, t), s, 0, x) + exp(t) + u*(integral(u(s, t), s, 0, 1) - exp(t)*(exp(1) - 1))",
        conditions="u(x, 0) = exp(x)",
        exact={"u": "exp(x + t)"},
    ),
    "narrow kernel": lambda: pdsl.Problem(
        domain={"x": [-1, 1], "t": [0, 1]},
        periodic="x",
        fields="u",
        define={"K": "4/(sqrt(pi)*0.01^3)*exp(-(x/0.01)^2)"},
        equations="u_t = 0.1*(convolve(K, u) - convolve(K, 1)*u)",
        conditions="u(x, 0) = sin(pi*x)",
        exact={"u": "sin(pi*x)*exp(4e3*(exp(-(0.005*pi)^2) - 1)*t)"},
    ),
    "a field of time alone": lambda: pdsl.Problem(
        domain=LINE,
        fields={"T": ["x", "t"], "bath": ["t"]},
        parameters={"mu": 2.028757838110434},
        equations=["T_t = T_xx", "bath' = -T_x(1, t)"],
        conditions=["T(x, 0) = cos(mu*x)", "bath(0) = cos(mu)", "T_x(0, t) = 0", "T(1, t) = bath(t)"],
        exact={"T": "cos(mu*x)*exp(-mu^2*t)", "bath": "cos(mu)*exp(-mu^2*t)"},
    ),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_its_own_estimate_bounds_the_true_error(kind):
    solution = KINDS[kind]().solve(ALONE, tol=1e-4, max_seconds=20)
    assert solution.true_error <= max(2 * solution.error_estimate, 1e-7)
    assert solution.error_estimate <= 1e-4


def test_given_values_hold_exactly():
    solution, t = KINDS["moving walls"]().solve("ednn", tol=1e-2), np.linspace(0, 1, 17)
    assert solution["u"](x=1, t=t) == pytest.approx(np.exp(-t) * np.sin(3 + t) + 2, abs=1e-13)


def test_derivatives_can_be_read_anywhere():
    solution = KINDS["moving walls"]().solve("ednn", tol=1e-8)
    x, t = np.random.default_rng(0).random((2, 50))
    assert solution["u_xx"](x=x, t=t) == pytest.approx(-9 * np.exp(-t) * np.sin(3 * x + t), abs=1e-4)
    assert solution["u_xt"](x=x, t=t) == pytest.approx(
        -3 * np.exp(-t) * (np.cos(3 * x + t) + np.sin(3 * x + t)), abs=1e-4
    )


def test_a_wall_that_is_switched_on_and_off():
    conditions = [START, "u(0, t) = if(t < 0.4, 1, 0)", "u_x(1, t) = 0"]
    solution = pdsl.Problem(domain=LINE, fields="u", equations="u_t = 0.01*u_xx", conditions=conditions).solve(
        "ednn", tol=1e-3
    )
    x = np.linspace(0, 0.5, 21)
    assert solution["u"](x=x, t=0.7) == pytest.approx(erfc(x / 0.2 / 0.7**0.5) - erfc(x / 0.2 / 0.3**0.5), abs=5e-4)


def test_the_network_grows_as_a_front_forms():
    solution = pdsl.Problem.load("burgers").solve("ednn", tol=1e-3)
    sizes = [len(epoch.network.weights) for epoch in solution.fields["u"].epochs]
    assert sizes[-1] > 2 * sizes[0]
    assert solution["u_x"](x=0, t=0.51047) == pytest.approx(-152.005, rel=0.02)  # Basdevant et al. (1986)


def test_a_narrow_source_is_not_missed():
    problem = pdsl.Problem(
        domain=LINE,
        fields="u",
        equations="u_t = 0.1*u_xx + exp(-((x - 0.37)/0.001)^2)",
        conditions=[START, "dn(u) = 0 on boundary"],
    )
    heat = problem.solve(ALONE, tol=1e-3)["integral(u(s, t), s, 0, 1)"](t=1)
    assert heat == pytest.approx(0.001 * np.pi**0.5, rel=1e-3)


def test_a_blow_up_is_reported():
    problem = pdsl.Problem(
        domain=LINE, periodic="x", fields="u", equations="u_t = u_xx + u^2", conditions="u(x, 0) = 2"
    )
    with pytest.raises(pdsl.ConvergenceError, match=r"blow up near t = 0\.(5|4999)"):
        problem.solve(ALONE, tol=1e-2)


DRIFT = {"domain": {"x": [0, 1], "t": [0, 0.2]}, "exact": "sin(2*x + 3*t)"}


@pytest.mark.parametrize("options", [{}, {"linear_solver": "cg"}, {"layers": (8,), "points": 64}], ids=str)
def test_forward_euler_is_of_first_order(options):
    problem, x = made("u_t = -u^3", START, **DRIFT), np.linspace(0, 1, 41)
    runs = [one_run(problem, Ednn(stepper="euler", step=step, **options)) for step in (0.004, 0.002)]
    errors = [np.abs(run.fields["u"].at([x, 0 * x + 0.2]) - np.sin(2 * x + 0.6)).max() for run in runs]
    assert np.log2(errors[0] / errors[1]) == pytest.approx(1, abs=0.1)
    assert errors[1] < 5e-3


def test_a_dense_network_keeps_to_its_conditions():
    problem = made("u_t = 0.01*u_xx", [START, "u(0, t) = 0", "u_x(1, t) = 0"], **DRIFT)
    solution = problem.solve(Ednn(stepper="euler", step=0.002, layers=(8,), points=64), tol=1e-2)
    assert solution.true_error < 1e-2
    assert solution["u_x"](x=1, t=0.2) == pytest.approx(2 * np.cos(2.6), abs=1e-2)

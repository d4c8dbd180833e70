"""One problem of each kind, solved with the method's own check alone and judged by its closed form."""

import pytest

import pdsl
from pdsl.solvers import Lagaris, Pinn

SQUARE = {"x": [0, 1], "y": [0, 1]}

KINDS = {
    "a quench in SI units": dict(
        domain={"x": [0, 0.2], "t": [0, 100]},
        equations="u_t = 1e-6*u_xx",
        conditions=["u(x, 0) = 900", "u(0, t) = 300", "u(0.2, t) = 900"],
        exact="300 + 600*erf(x/(2*sqrt(1e-6*t)))",
    ),
    "a small variation on a large offset": dict(
        domain={"x": [1000, 1001]},
        equations="u_xx = -1e-3*pi^2*sin(pi*x)",
        conditions="u = 1e4 on boundary",
        exact="1e4 + 1e-3*sin(pi*x)",
    ),
    "two materials": dict(
        domain={"x": [0, 1]},
        equations="diff(if(x < 0.4, 100, 1)*u_x, x) = 0",
        conditions=["u(0) = 0", "u(1) = 60.4"],
        exact="if(x < 0.4, x, 0.4 + 100*(x - 0.4))",
    ),
    "a steady corner where values disagree": dict(
        domain=SQUARE,
        equations="laplace(u) = 0",
        conditions=["u(x, 0) = 0", "u(0, y) = pi/2", "u(1, y) = atan(y)", "u(x, 1) = pi/2 - atan(x)"],
        exact="atan(y/x)",
    ),
    "a periodic wave": dict(
        domain={"x": [0, 2], "t": [0, 1]},
        periodic="x",
        equations="u_t + u_x = 0",
        conditions="u(x, 0) = exp(sin(pi*x))",
        exact="exp(sin(pi*(x - t)))",
    ),
    "a long oscillation": dict(
        domain={"t": [0, 80]},
        equations="u'' + u = 0",
        conditions=["u(0) = 1", "u'(0) = 0"],
        exact="cos(t)",
    ),
    "a front": dict(
        domain={"x": [-1, 1]},
        equations="u*u_x = 0.02*u_xx + (tanh(-x/0.04) - u)",
        conditions="u = tanh(-x/0.04) on boundary",
        exact="tanh(-x/0.04)",
    ),
    "a ring": dict(
        domain={"x": [-2, 2], "y": [-2, 2]},
        region={"outer": "x^2 + y^2 < 4", "inner": "x^2 + y^2 > 0.25"},
        equations="laplace(u) = 0",
        conditions=["u = 0 on outer", "u = 1 on inner"],
        exact="log((x^2 + y^2)/4)/log(1/16)",
    ),
    "a family": dict(
        domain={"k": [1, 3], "t": [0, 1]},
        family="k",
        equations="u_t = -k*u",
        conditions="u(k, 0) = 1",
        exact="exp(-k*t)",
    ),
    "an integral with a moving limit": dict(
        domain={"t": [0, 3]},
        equations="u' = -integral(u(s), s, 0, t)",
        conditions="u(0) = 1",
        exact="cos(t)",
    ),
    "a branch chosen by the guess": dict(
        domain={"x": [0, 1]},
        equations="u_xx - u^2 = 2 - (5 + x^2)^2",
        conditions=["u_x(0) = 0", "u_x(1) = 2"],
        guess={"u": "5"},
        exact="5 + x^2",
    ),
}

PENALTIES_ONLY = {
    "a flux through a round wall": dict(
        domain={"x": [-1, 1], "y": [-1, 1]},
        region={"rim": "x^2 + y^2 < 1"},
        equations="laplace(u) = 0",
        conditions="dn(u) + u = 3*x*y on rim",
        exact="x*y",
    ),
    "a re-entrant corner": dict(
        domain={"x": [-1, 1], "y": [-1, 1]},
        region={"notch": "x < 0 or y < 0"},
        define={
            "angle": "2*atan((y - x)/(sqrt(2*(x^2 + y^2)) - x - y))",
            "wedge": "(x^2 + y^2)^(1/3)*cos(2*angle/3)",
        },
        equations="laplace(u) = 0",
        conditions=["u = 0 on notch", "u = wedge on box"],
        exact="wedge",
    ),
    "a condition that changes along a face": dict(
        domain={"x": [-1, 1], "y": [0, 1]},
        define={"root": "sqrt((sqrt(x^2 + y^2) + x)/2)"},
        equations="laplace(u) = 0",
        conditions=[
            "u(x, 0) = 0 where x < 0",
            "u_y(x, 0) = 0 where x > 0",
            "u(x, 1) = root",
            "u(-1, y) = root",
            "u(1, y) = root",
        ],
        exact="root",
    ),
    "a thin layer": dict(
        domain={"x": [0, 1]},
        equations="1e-3*u_xx = u_x - 1",
        conditions=["u(0) = 0", "u(1) = 0"],
        exact="x - exp(1e3*(x - 1))",
    ),
    "a plate quenched from two sides": dict(
        domain={"x": [0, 1], "y": [0, 1], "t": [0, 0.005]},
        equations="u_t = laplace(u)",
        conditions=["u(x, y, 0) = 1", "u(0, y, t) = 0", "u(x, 0, t) = 0", "u_x(1, y, t) = 0", "u_y(x, 1, t) = 0"],
        exact="erf(x/(2*sqrt(t)))*erf(y/(2*sqrt(t)))",
    ),
    "a convolution": dict(
        domain={"x": [0, "2*pi"]},
        periodic="x",
        equations="u + convolve(cos(x), u) = (1 + pi)*sin(x) + cos(2*x)",
        exact="sin(x) + cos(2*x)",
    ),
    "six dimensions": dict(
        domain={name: [0, 1] for name in "abcdef"},
        define={"g": "sin(a) + b*c + exp(d) + e^2 - f"},
        equations="laplace(u) = 2 + exp(d) - sin(a)",
        conditions="u = g on boundary",
        exact="g",
    ),
}


def problem_of(kind):
    keys = {**KINDS, **PENALTIES_ONLY}[kind]
    return pdsl.Problem(**{**keys, "fields": "u", "exact": {"u": keys["exact"]}})


SLOW = {("six dimensions", Pinn), ("a plate quenched from two sides", Pinn), ("a ring", Lagaris)}
RUNS = [(kind, Pinn) for kind in KINDS | PENALTIES_ONLY] + [(kind, Lagaris) for kind in KINDS]


@pytest.mark.parametrize(
    ("kind", "method"), [pytest.param(*run, marks=pytest.mark.slow if run in SLOW else ()) for run in RUNS]
)
def test_the_error_is_within_tol(kind, method, true_error):
    problem = problem_of(kind)
    solution = problem.solve(method=method(reference=False), tol=1e-4)
    assert "finite-difference" not in solution.report.check
    assert solution.error_estimate <= 1e-4
    assert true_error(problem, solution) <= 1e-4


def test_a_long_run_is_cut_into_windows():
    assert problem_of("a long oscillation").solve(method="pinn", tol=1e-6).report.details["windows"] > 1


def test_kovasznay_flow(true_error):
    problem = pdsl.Problem(
        domain={"x": [0, 1], "y": [0, 0.5]},
        fields=["u", "v", "p"],
        parameters={"nu": 0.05, "m": "1/(2*nu) - sqrt(1/(4*nu^2) + 4*pi^2)"},
        define={"U": "1 - exp(m*x)*cos(2*pi*y)", "V": "m/(2*pi)*exp(m*x)*sin(2*pi*y)"},
        equations=["u*u_x + v*u_y + p_x = nu*laplace(u)", "u*v_x + v*v_y + p_y = nu*laplace(v)", "u_x + v_y = 0"],
        conditions=["u = U on boundary", "v = V on boundary", "p(0, 0) = 0"],
        exact={"u": "U", "v": "V", "p": "(1 - exp(2*m*x))/2"},
    )
    assert true_error(problem, problem.solve(method=Pinn(reference=False), tol=1e-3)) <= 1e-3


def test_a_narrow_source_is_not_missed(true_error):
    problem = pdsl.Problem(domain={"x": [0, 1]}, fields="u", equations="u_xx = 0", conditions="u = 0 on boundary")
    problem = problem.manufacture(u="x + exp(-((x - 0.613)/0.002)^2)")
    assert true_error(problem, problem.solve(method=Pinn(reference=False), tol=1e-3)) <= 1e-3


def test_a_fit_that_leaps_to_rounding_is_still_checked():
    assert pdsl.Problem.load("lane_emden").solve(method=Pinn(reference=False), tol=1e-8).true_error <= 1e-8

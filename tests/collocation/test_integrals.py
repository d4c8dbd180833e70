"""Integrals within equations, with integrands and kernels that no fixed rule could take."""

from math import cos, erfc, exp, pi, sqrt

import pytest

from pdsl import Problem, ProblemError
from pdsl.compiler.grid.convolution import separated
from pdsl.language.symbols import Convolve
from pdsl.solvers import FiniteDifferences


def solved(equation, conditions=()):
    return Problem(domain={"x": [0, 1]}, fields="u", equations=equation, conditions=list(conditions)).solve("fd")["u"]


@pytest.mark.parametrize(
    ("rate", "expected"),
    [
        ("integral(s/sqrt(x - s), s, 0, x)", 1 + 8 / 15),
        ("integral(log(s), s, 0, 2*exp(1))", 1 + 2 * exp(1) * 0.6931471805599453),
        ("3000*integral(sin(3000*s), s, 0, 1)", 2 - cos(3000)),
        ("integral(exp(-((s - 0.3 - 0.2*x)/1e-5)^2), s, 0, 1)/1e-5", 1 + sqrt(pi)),
        ("integral(if(s < x/3, 1, 0), s, 0, 1)", 1 + 1 / 6),
        ("integral(exp(-((s - 0.37 - u/10)/1e-4)^2), s, 0, 1)/1e-4", 1 + sqrt(pi)),
        ("-integral(u/sqrt(s), s, 0, 1)", exp(-2)),
    ],
)
def test_an_integral_that_runs_along_no_field(rate, expected):
    assert solved(f"u' = {rate}", ["u(0) = 1"])(x=1) == pytest.approx(expected, rel=1e-4)


def test_a_divergent_integral_is_refused_with_its_line(tmp_path):
    path = tmp_path / "divergent.yaml"
    path.write_text("domain: {t: [0, 1]}\nfields: u\nequations: u' = integral(1/s, s, 0, 1)\nconditions: u(0) = 0\n")
    with pytest.raises(ProblemError, match="line 3: the integral over s diverges"):
        Problem.load(path).solve()


@pytest.mark.slow
def test_a_batch_varies_a_parameter_under_a_singular_integral():
    keys = {"domain": {"t": [0, 1]}, "fields": "u", "parameters": {"a": 0.5}, "conditions": "u(0) = 0"}
    batch = Problem(**keys, equations="u' = integral(s^(-a), s, 0, 1)").solve_batch({"a": [0.2, 0.5]}, {"t": [0, 1]})
    assert batch["u"][:, -1].tolist() == pytest.approx([1.25, 2], rel=1e-4)


@pytest.mark.parametrize(
    ("equation", "expected"),
    [
        ("u = 1 - integral(u(s)/sqrt(x - s), s, 0, x)", exp(pi / 2) * erfc(sqrt(pi / 2))),
        ("integral(u(s)/sqrt(x - s), s, 0, x) = 4/3*x^1.5", 0.5),
        ("u = 1 - integral(if(s < x, s*(1 - x), x*(1 - s))*u(s), s, 0, 1)", 2 / (exp(0.5) + exp(-0.5))),
        ("u = 1 + integral(exp(-((x - s)/1e-4)^2)*u(s), s, 0, 1)/(2e-4*sqrt(pi))", 2),
    ],
)
@pytest.mark.slow
def test_a_singular_kinked_or_narrow_kernel(equation, expected):
    assert solved(equation)(x=0.5) == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_a_fractional_derivative_takes_its_initial_value():
    found = solved("integral(u'(s)/sqrt(x - s), s, 0, x)/sqrt(pi) = -u", ["u(0) = 1"])
    assert found(x=1) == pytest.approx(exp(1) * erfc(1), rel=1e-4)


def test_a_narrow_convolution_kernel_away_from_the_origin_is_found():
    equation = "u_t = convolve(exp(-((x - 0.2)/1e-5)^2), u)"
    keys = {"domain": {"x": [0, 1], "t": [0, 1]}, "periodic": "x", "fields": "u", "conditions": "u(x, 0) = 1"}
    statement = Problem(**keys, equations=equation).statement
    (term,) = statement.equations[0].residual.atoms(Convolve)
    (axis,), (factors,), _ = separated(statement, term.args[0])
    assert factors[0] @ axis.quadrature == pytest.approx(1e-5 * sqrt(pi), rel=1e-8)


def test_the_error_of_a_slope_allows_for_what_both_passes_share():
    equation = "M = 1 - exp(-0.8*t)*(1 + 0.8*t) + integral(0.64*(t - s)*exp(-0.8*(t - s))*M(s), s, 0, t)"
    reading = Problem(domain={"t": [0, 20]}, fields="M", equations=equation).solve()["M'"].read(t=20)
    assert abs(reading.value - 0.4) < reading.error < 1e-6  # the renewal density of Erlang's distribution


def test_a_population_balance_needs_few_nodes():
    keys = {"domain": {"x": [0, 30], "t": [0, 5]}, "fields": "n", "conditions": "n(x, 0) = exp(-x)"}
    solution = Problem(**keys, equations="n_t = -x*n + 2*integral(n(s, t), s, x, 30)").solve()
    assert solution["n"](x=0.5, t=2) == pytest.approx(9 * exp(-1.5), rel=1e-5)
    assert solution.report.details["unknowns"] < 1000


@pytest.mark.slow
def test_births_enter_through_an_integral():
    # The stable age distribution, which grows at the rate 1: its births are the integral of exp(a)*n.
    conditions = ["n(a, 0) = exp(-a)", "n(0, t) = integral(exp(a)*n, a, 0, 4)/4"]
    problem = Problem(domain={"a": [0, 4], "t": [0, 2]}, fields="n", equations="n_t + n_a = 0", conditions=conditions)
    solution = problem.solve(FiniteDifferences(points=600))  # enough unknowns for the iteration to take over
    assert solution["n"](a=1, t=2) == pytest.approx(exp(1), rel=1e-4)

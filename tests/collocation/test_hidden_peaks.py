"""A peak of unit area in a term of the solution, far narrower than any first cell or step, adds one to a total."""

import numpy as np
import pytest
import sympy
from scipy.integrate import quad

from pdsl import ConvergenceError, Problem
from pdsl.solvers import FiniteDifferences

SLAB, SQUARE, SPAN = {"x": [0, 1], "t": [0, 1]}, {"x": [0, 1], "y": [0, 1]}, {"t": [0, 1]}
INSULATED = ["u(x, 0) = 0", "dn(u) = 0 on boundary"]
ONE_WAY_OUT = ["a = x on boundary", "u(0, y) = 0", "u_x(1, y) = 0", "u_y(x, 0) = 0", "u_y(x, 1) = 0"]
STORED = "integral(u(x, 1), x, 0, 1)"


def peak(level, width=1e-3):
    return f"exp(-(({level} - 0.43)/{width})^2)/({width}*sqrt(pi))"


def total(domain, equations, conditions, reading, fields=("a", "u"), method="fd"):
    return Problem(domain=domain, fields=list(fields), equations=equations, conditions=conditions).solve(method)[
        reading
    ]()


@pytest.mark.parametrize(
    "source",
    [
        pytest.param(peak("a - x"), marks=pytest.mark.slow),
        peak("a_t*t"),
        peak("integral(a, x, 0, 1) - 0.5"),
        pytest.param(f"integral({peak('a - x')}, x, 0, 1)", marks=pytest.mark.slow),
        "500*(tanh((a - x - 0.43)/1e-4) - tanh((a - x - 0.431)/1e-4))",
        "1e-6/pi/(1e-12 + (a - x - 0.43)^2)",
        "diff(tanh((a - x - 0.43)/1e-4)/2, t)",
        pytest.param("diff(1/(1 + exp(-(a - x - 0.43)/2e-3)), t)", marks=pytest.mark.slow),
    ],
)
def test_a_peak_between_steps(source):
    found = total(SLAB, ["a_t = 1", f"u_t = u_xx + 0.1 + {source}"], ["a(x, 0) = x", *INSULATED], STORED)
    assert found == pytest.approx(1.1, rel=1e-4)


@pytest.mark.parametrize(
    "form",
    [
        pytest.param("1 - tanh(z^2 - 1)", marks=pytest.mark.slow),
        pytest.param("erfc(abs(z))", marks=pytest.mark.slow),
        "pi/2 - atan(z^4)",
        "1/sqrt(1 + z^8)",
        pytest.param("min(1, 1/z^6)", marks=pytest.mark.slow),
        pytest.param("tanh(1/z^6)", marks=pytest.mark.slow),
        pytest.param("abs(1 - z^2) + 1 - z^2", marks=pytest.mark.slow),
        "1 + cos(pi*tanh(z))",
    ],
)
def test_a_peak_in_any_form(form):
    shape = sympy.lambdify("z", sympy.sympify(form), "math")
    area = 2 * (quad(shape, 0, 1)[0] + quad(shape, 1, 200)[0])
    source = f"({form.replace('z', '((a - 0.43)/w)')})/w"
    keys = {"domain": SPAN, "fields": ["a", "u"], "parameters": {"w": 1e-5}, "conditions": ["a(0) = 0", "u(0) = 0"]}
    problem = Problem(**keys, equations=["a' = 1", f"u' = 1 + {source}"])
    assert problem.solve("fd")["u(1)"]() == pytest.approx(1 + area, rel=1e-4)
    batch = problem.solve_batch({"w": [1e-3, 1e-4]}, {"t": [0.0, 1.0]})
    assert batch["u"][:, -1].tolist() == pytest.approx([1 + area] * 2, rel=1e-4)


@pytest.mark.parametrize("width", [1e-6, 1e-8])
def test_a_very_narrow_capacity_is_not_taken_for_a_pole(width):
    found = total({"t": [0, 2]}, f"(1 + {peak('u', width)})*u' = 1", "u(0) = 0", "u(2)", fields="u")
    assert found == pytest.approx(1, rel=1e-4)


def test_a_peak_that_stands_between_nodes():
    found = total(SLAB, ["a_t = 0", f"u_t = u_xx + 0.1 + {peak('a')}"], ["a(x, 0) = x", *INSULATED], STORED)
    assert found == pytest.approx(1.1, rel=1e-4)


def test_a_peak_in_a_condition():
    conditions = ["a(x, 0) = 0", "u(x, 0) = 0", "dn(a) = 0 on boundary", "u_x(0, t) = 0"]
    conditions.append(f"u_x(1, t) = {peak('a(1, t)')}")
    assert total(SLAB, ["a_t = a_xx + 1", "u_t = u_xx + 0.1"], conditions, STORED) == pytest.approx(1.1, rel=1e-4)


def test_a_peak_in_the_initial_state():
    conditions = ["a(x, 0) = x", f"u(x, 0) = {peak('a(x, 0)')}", "dn(u) = 0 on boundary"]
    assert total(SLAB, ["a_t = 0", "u_t = u_xx + 0.1"], conditions, STORED) == pytest.approx(1.1, rel=1e-4)


@pytest.mark.parametrize("source", [peak("a"), "1e6/pi*exp(-((a - 0.43)^2 + (y - 0.61)^2)/1e-6)"])
def test_a_line_or_a_spot_in_a_steady_problem(source):
    equations = ["laplace(a) = 0", f"-laplace(u) = 0.1 + {source}"]
    assert total(SQUARE, equations, ONE_WAY_OUT, "integral(u(1, y), y, 0, 1)") == pytest.approx(0.48, rel=1e-4)


@pytest.mark.parametrize(
    "method", [pytest.param(FiniteDifferences(stepper="rk4"), marks=pytest.mark.slow), FiniteDifferences(order=4)]
)
def test_options_do_not_switch_the_search_off(method):
    found = total(SPAN, ["a' = 1", f"u' = 0.1 + {peak('a')}"], ["a(0) = 0", "u(0) = 0"], "u(1)", method=method)
    assert found == pytest.approx(1.1, rel=1e-4)


def test_a_pole_that_its_factor_cancels_is_no_peak():
    problem = Problem(
        domain=SLAB,
        fields="u",
        equations="u_t = u_xx + sin(u)/u",
        conditions=["u(x, 0) = x - 0.5", "u(0, t) = -0.5", "u(1, t) = 0.5"],
    )
    solution = problem.manufacture(u="(x - 0.37)*exp(t)").solve("fd")
    assert solution.true_error < 1e-4 and np.prod([*solution.report.details["cells"].values()]) < 20


@pytest.mark.long
def test_a_network_is_not_trusted_on_a_peak_that_no_point_of_its_check_meets(monkeypatch):
    monkeypatch.setattr("pdsl.solvers.solving.reference_for", lambda statement: None)
    problem = Problem(
        domain={"x": [-1, 1], "y": [-1, 1]},
        region={"rim": "x^2 + y^2 < 1"},
        fields=["a", "u"],
        equations=["laplace(a) = 0", f"-laplace(u) = 4 + {peak('a', 1e-7)}"],
        conditions=["a = x on rim", "u = 0 on rim"],
    )
    with pytest.raises(ConvergenceError, match=r"-laplace\(u\)") as caught:
        problem.solve("pinn", tol=1e-2)
    assert not caught.value.solution.checked


def test_a_thin_slanted_strip_is_never_passed_over():
    problem = Problem(domain=SQUARE, fields="u", equations="u = x + if(0.37 < x + 0.31*y < 0.3701, 1 + u/2, 0)")
    with pytest.raises(ConvergenceError, match="would need a grid"):
        problem.solve(FiniteDifferences(memory_gb=0.01))


@pytest.mark.parametrize("width", [1e-3, 1e-6])
def test_a_peak_at_a_wall_or_at_the_start(width):
    source = f"1 + exp(-a/{width})/{width}"
    conditions = ["a(0) = 0", "a(1) = 1", "u(0) = 0", "u'(0) = 0"]
    found = total({"x": [0, 1]}, ["a'' = 0", f"u'' = {source}"], conditions, "u(1)")
    assert found == pytest.approx(1.5 - width, rel=1e-4)
    assert total(SPAN, ["a' = 1", f"u' = {source}"], ["a(0) = 0", "u(0) = 0"], "u(1)") == pytest.approx(2, rel=1e-4)

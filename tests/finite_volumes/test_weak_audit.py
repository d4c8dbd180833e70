"""The audit, by sabotage: the scheme is handed other equations than the user's, and its answer must be refused."""

import re

import pytest

from pdsl import ConvergenceError, Problem
from pdsl.compiler.conservation import form
from pdsl.solvers import driver
from pdsl.solvers.finite_volumes import discretisation  # noqa: F401  # imported later, it would keep a patched function

STEP = ["u(x, 0) = if(x < 0.2, 2, 0.5)", "u(0, t) = 2"]
DAM = ["h(x, 0) = if(x < 0.5, 1, 0.1)", "u(x, 0) = 0", "u = 0 on boundary"]
MASS = "h_t + diff(h*u, x) = 0"
HEATED = ["u(x, 0) = 0", "u(0, t) = 1", "u_x(1, t) = 0"]
PEAK = "(1 + if(abs(u - 0.3) < 0.001, {}, 0))*u_t = u_xx".format

SABOTAGE = {
    "the square is conserved": ("u_t + u*u_x = 0", "diff(u^2/2, t) + diff(u^3/3, x) = 0", STEP),
    "velocity is conserved": (
        [MASS, "diff(h*u, t) + diff(h*u^2 + h^2/2, x) = 0"],
        [MASS, "u_t + diff(u^2/2 + h, x) = 0"],
        DAM,
    ),
    "a source is lost": ("u_t + diff(u^2/2, x) = -u/5", "u_t + diff(u^2/2, x) = 0", STEP),
    "a latent heat is too small": (PEAK(500), PEAK(400), HEATED),
    "a diffusivity is moved outside": ("u_t = diff((1 + 3*u)*u_x, x)", "u_t = (1 + 3*u)*u_xx", HEATED),
}
QUICK, *SLOW = SABOTAGE


def problem(equations, conditions):
    fields = ["h", "u"] if conditions is DAM else "u"
    return Problem(domain={"x": [0, 1], "t": [0, 0.4]}, fields=fields, equations=equations, conditions=conditions)


def solve_in_its_place(monkeypatch, stated, solved):
    misread = form.conservation_form(solved.statement)
    monkeypatch.setattr(form, "conservation_form", lambda statement: misread)
    monkeypatch.setattr(driver, "_RETURNS", 1)  # of the finer passes that confirm a defect
    return stated.solve("fv", tol=3e-2)


@pytest.mark.parametrize("fault", [QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
def test_a_misread_equation_is_caught(monkeypatch, fault):
    stated, solved, conditions = SABOTAGE[fault]
    with pytest.raises(ConvergenceError, match=r"fails its audit.*not satisfied near x"):
        solve_in_its_place(monkeypatch, problem(stated, conditions), problem(solved, conditions))


def test_a_misread_initial_state_is_caught(monkeypatch):
    stated, solved = (problem("u_t + u*u_x = 0", [f"u(x, 0) = if(x < {at}, 2, 0.5)", STEP[1]]) for at in (0.2, 0.3))
    with pytest.raises(ConvergenceError, match=r"fails its audit.*u\(x, 0\)"):
        solve_in_its_place(monkeypatch, stated, solved)


@pytest.mark.parametrize(
    ("equation", "conditions", "misread"),
    [
        ("u_t + u*u_x = 0", STEP, "u(0, t) = 2 - t"),
        pytest.param("u_t = u_xx", HEATED, "u_x(1, t) = -2*u(1, t)", marks=pytest.mark.slow),
    ],
)
def test_a_misread_side_is_caught(monkeypatch, equation, conditions, misread):
    stated, solved = problem(equation, conditions), problem(equation, [*conditions[:-1], misread])
    with pytest.raises(ConvergenceError, match=f"fails its audit.*{re.escape(conditions[-1])}"):
        solve_in_its_place(monkeypatch, stated, solved)


@pytest.mark.slow
def test_a_narrow_source_is_not_mistaken_for_a_defect():
    solution = problem("u_t + u*u_x = if(abs(x - 0.63) < 0.002, 300, 0)", STEP).solve("fv", tol=3e-2)
    assert solution["u"](x=0.7, t=0.2) == pytest.approx((0.5**2 + 2 * 1.2) ** 0.5, rel=0.01)


def test_a_capacity_that_is_a_bare_coordinate():
    keys = {"domain": {"r": [1, 2], "t": [0, 0.5]}, "fields": "c", "equations": "diff(r*c, t) + diff(r*c, r) = 0"}
    solution = Problem(**keys, conditions=["c(r, 0) = 0", "c(1, t) = 1"]).solve("fv", tol=2e-2)
    assert solution["c"](r=[1.25, 1.75], t=0.5) == pytest.approx([0.8, 0], abs=0.01)

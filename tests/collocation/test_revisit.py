"""A pass refines where the audit has found a defect in the one before."""

import numpy as np
import pytest

from pdsl import Problem
from pdsl.compiler.audit.defect import Defect
from pdsl.solvers import FiniteDifferences
from pdsl.solvers.base import Task

HEAT = {"domain": {"x": [0, 1], "t": [0, 1]}, "fields": "u", "equations": "u_t = u_xx/10"}
START = "u(x, 0) = sin(2*pi*x)"


def revisited(problem, cells, times=1, **options):
    statement = problem.statement
    candidates = FiniteDifferences(**options).candidates(statement, Task(1e-4))
    candidate = next(candidates)
    for _ in range(times):
        places = {name: np.array([ends]) for name, ends in cells.items()}
        candidate.revisit([Defect(statement.equations[0], 1.0, places, "is out of balance")])
        candidate = candidates.send(1.0)
    return candidate


@pytest.mark.parametrize("ends", [{"conditions": [START, "u = 0 on boundary"]}, {"conditions": START, "periodic": "x"}])
def test_cells_and_steps_end_at_a_defect(ends):
    field = revisited(Problem(**HEAT, **ends), {"x": [0.3, 0.301], "t": [0.7, 0.702]}).fields["u"]
    assert {0.3, 0.301} <= set(field.breaks("x"))
    assert {0.7, 0.702} <= set(field.breaks("t"))
    assert field.at([np.array([0.25]), np.array([1.0])]) == pytest.approx(np.exp(-0.4 * np.pi**2), rel=1e-5)


def test_passes_that_agree_are_no_stall_while_the_audit_objects():
    problem = Problem(domain={"t": [0, 1]}, fields="u", equations="u' = 1", conditions="u(0) = 0")
    assert revisited(problem, {"t": [0.5, 0.6]}, times=8).compare() is not None


def test_equal_steps_are_shortened():
    problem = Problem(domain={"t": [0, 1]}, fields="u", equations="u' = -u", conditions="u(0) = 1")
    first, second = (revisited(problem, {"t": [0.5, 0.6]}, times, stepper="rk4").details["step"] for times in (0, 1))
    assert second == pytest.approx(first / 4)


def test_the_estimate_allows_for_a_singular_corner():
    """A square checkerboard conducts as the geometric mean of its two conductivities (Keller, 1964)."""
    conditions = ["u(0, y) = 0", "u(1, y) = 1", "u_y(x, 0) = 0", "u_y(x, 1) = 0"]
    keys = {
        "domain": {"x": [0, 1], "y": [0, 1]},
        "define": {"k": "if(x > 0.5, if(y > 0.5, 1, 25), if(y > 0.5, 25, 1))"},
    }
    problem = Problem(**keys, fields="u", equations="div(k*grad(u)) = 0", conditions=conditions)
    solution = problem.solve("fd", tol=1e-2)
    assert solution.report.factor >= 3
    assert solution["integral(k*u_x, y, 0, 1)"](x=0.1) == pytest.approx(5, rel=1e-2)

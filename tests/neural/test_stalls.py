"""A fit that has stalled says so, and asks for more time only where that may help. Budgets are cut, to be quick."""

import pytest

from pdsl import ConvergenceError, Problem
from pdsl.solvers import Pinn
from pdsl.solvers.base import OutOfTime
from pdsl.solvers.neural.window_fit import UnitBudget

OWN = Pinn(reference=False)


@pytest.fixture(autouse=True)
def few_units(monkeypatch):
    monkeypatch.setattr(UnitBudget, "usual", classmethod(lambda cls, dimensions, networks: cls(240, 80)))


def plate(source):
    square = {"x": [0, 1], "y": [0, 1]}
    return Problem(domain=square, fields="u", equations=f"laplace(u) = {source}", conditions="u = 0 on boundary")


def until_units(most):
    """A progress callback that lets the time run out once a fit has that many units."""

    def progress(step):
        if "units" in step.activity and int(step.activity.split()[0]) > most:
            raise OutOfTime

    return progress


def test_more_time_is_not_advised_where_the_units_cannot_suffice():
    with pytest.raises(ConvergenceError, match="residual stays at") as caught:
        plate("sin(60*x*y)").solve(OWN, tol=1e-8, progress=until_units(150))
    assert "max_seconds" not in str(caught.value)


def test_more_time_is_advised_while_the_fit_is_young():
    with pytest.raises(ConvergenceError, match="larger max_seconds"):
        plate("sin(60*x*y)").solve(OWN, tol=1e-8, progress=until_units(40))


def test_a_solution_that_is_too_rough_gets_no_other_start():
    activities = []
    with pytest.raises(ConvergenceError, match="too rough"):
        plate("u^2 + 1 + sin(30*x*y)").solve(OWN, tol=1e-8, progress=lambda step: activities.append(step.activity))
    assert not any(activity.startswith("step") for activity in activities)  # those of a dense network


def test_windows_are_not_halved_for_ever(monkeypatch):
    monkeypatch.setattr("pdsl.solvers.neural.marching._MOST_IDLE_WORK", 6 * 80**3)
    monkeypatch.setattr("pdsl.solvers.neural.lattice._MOST_UNITS", 32)  # so a lattice is tried, and given up
    problem = Problem(
        domain={"x": [0, 1], "t": [0, 1]},
        periodic="x",
        fields="u",
        equations="u_t + u_x = 0",
        conditions="u(x, 0) = sin(40*sin(2*pi*x))",
    )
    with pytest.raises(ConvergenceError, match=r"residual stays at .* from t = 0 on"):
        problem.solve(OWN, max_seconds=60)

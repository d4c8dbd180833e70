"""Large factorisations are right, can be stopped, and keep to the limits of time and memory."""

import numpy as np
import pytest

import pdsl
from pdsl.compiler.grid.plan import make_plan
from pdsl.compiler.point import Point
from pdsl.numerics import multifrontal
from pdsl.solvers import FiniteDifferences
from pdsl.solvers.base import OutOfTime, Task
from pdsl.solvers.collocation import linear_solvers
from pdsl.solvers.collocation.discretisation import SplineCollocation
from pdsl.solvers.collocation.meshing import first_mesh
from pdsl.solvers.collocation.nested_dissection import dissection_of
from pdsl.solvers.discretisation import cost_model, level

SQUARE = {"x": [0, 1], "y": [0, 2]}
PLAIN = {"domain": SQUARE, "fields": "u", "equations": "laplace(u) = 1", "conditions": "u = 0 on boundary"}
KINDS = {
    "drift": {"equations": "1e-5*laplace(u) = (y - 1)*u_x - (x - 0.5)*u_y"},
    "a constant left open": {"conditions": ["dn(u) = 1/3 on boundary", "u(0.3, 0.4) = 0"]},
    "a plate": {"equations": "laplace(laplace(u)) = 1", "conditions": ["u = 0 on boundary", "dn(u) = 0 on boundary"]},
    "periodic": {"periodic": "y", "equations": "laplace(u) = exp(sin(pi*y))*u + 1"},
    "units far apart": {
        "fields": ["u", "v"],
        "equations": ["1e-9*laplace(u) = 1e3*v_x", "1e9*laplace(v) = 1e-3*u_y + 1"],
        "conditions": ["u = 0 on boundary", "v = 0 on boundary"],
    },
    "in time, with a bath": {
        "domain": SQUARE | {"t": [0, 1]},
        "fields": {"u": ["x", "y", "t"], "b": ["t"]},
        "equations": ["u_t = laplace(u) + b - u", "b_t = u(0.2, 0.7, t) - b"],
        "conditions": ["u(x, y, 0) = 0", "b(0) = 1", "dn(u) = 0 on boundary"],
    },
    "a cube": {"domain": SQUARE | {"z": [0, 1]}},
}


def jacobian_of(keys):
    plan = make_plan(pdsl.Problem(**PLAIN | keys).statement)
    system = SplineCollocation(plan, first_mesh(plan, 4, 1e-4, 14 if len(plan.grid) > 2 else 40, None))
    return system.linearise(Point([np.zeros((1, system.size))] * (2 if plan.march else 1)))


@pytest.mark.parametrize("keys", KINDS.values(), ids=KINDS)
def test_fronts_invert_the_jacobian(keys):
    jacobian = jacobian_of(keys)
    system = jacobian.system
    shifts = np.array([3 + 2j if system.plan.march else 0.0])
    truth = np.random.default_rng(0).standard_normal(system.size) * system.spread({"u": 1, "v": 1e-12, "b": 1})
    values = (shifts[:, None] ** np.arange(jacobian.depth) @ jacobian.entries[0])[0]
    solve = dissection_of(jacobian, lambda: None).factor(values, lambda: None)
    found = solve(jacobian.apply(truth[None].astype(shifts.dtype), shifts)[0])
    inner = slice(system.size - len(system.plan.multipliers))
    assert found[inner] / truth[inner] == pytest.approx(1, abs=1e-3)


def test_a_solve_by_fronts_is_right_and_ticks_among_them(monkeypatch):
    monkeypatch.setattr(linear_solvers, "_QUICK_FACTORS", 0)
    monkeypatch.setattr(multifrontal, "_TICK_ENTRIES", 1000)
    problem = pdsl.Problem(**PLAIN | {"equations": "exp(5*x*y)*u_xx + u_yy = 1"}).manufacture(u="sin(3*x)*exp(y)")
    activities = []
    assert (
        problem.solve(
            FiniteDifferences(points=24), 1e-7, progress=lambda step: activities.append(step.activity)
        ).true_error
        < 1e-7
    )
    assert any(activity.startswith("factorising") for activity in activities)


def test_a_call_that_would_outlast_the_deadline_is_not_begun(monkeypatch):
    now, timer, task = [0.0], cost_model.CostModel(), Task(1e-4, deadline=10.0)
    monkeypatch.setattr(cost_model.time, "monotonic", lambda: now[0])
    with timer.timed(task, "modes", 1e9, "a small one"):
        now[0] += 2
    with timer.timed(task, "modes", 2e9, "one that fits"):
        now[0] += 4
    with pytest.raises(OutOfTime, match="6 s"), timer.timed(task, "modes", 3e9, "a large one"):
        now[0] += 6
    assert now == [6]


@pytest.mark.parametrize(
    ("source", "points", "free", "said", "unsaid"),
    [
        ("1", 2000, 1e12, "--memory-gb", "looser"),
        ("1", 2000, 1e7, "would not do", "--memory-gb"),
        ("1e4*u - 1", None, 1e12, "looser tol", "would not do"),
    ],
)
def test_the_advice_on_memory_is_only_what_would_help(monkeypatch, source, points, free, said, unsaid):
    monkeypatch.setattr(level, "available_bytes", lambda: free)
    problem = pdsl.Problem(**PLAIN | {"equations": f"laplace(u) = {source}"})
    with pytest.raises(pdsl.ConvergenceError, match=said) as failure:
        problem.solve(FiniteDifferences(points=points, memory_gb=0.01), tol=1e-11)
    assert unsaid not in str(failure.value)

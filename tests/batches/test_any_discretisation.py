"""A discretisation that has only the interface's required methods gets `solve_batch` and `simulate`."""

import numpy as np
import pytest
from scipy.optimize import brentq

import pdsl
from pdsl.compiler.plan import plan_of
from pdsl.compiler.point import Point
from pdsl.solvers.batches.check import RunCheck
from tests.discretisation.linear_element import HatFunctions, LinearElements

K, X = np.linspace(1, 3, 6), np.linspace(0, 1, 9)
ROD = {"domain": {"x": [0, 1]}, "fields": "u", "conditions": ["u(0) = 0", "u(1) = 1"]}
SLAB = {
    "domain": {"x": [0, 1], "t": [0, 0.1]},
    "fields": "u",
    "equations": "u_t = diff(k*u_x, x)",
    "conditions": ["u(x, 0) = sin(pi*x)", "u = 0 on boundary"],
}


@pytest.fixture
def evaluations(monkeypatch):
    """For each value of k that a `Point` has brought, the meshes and the times at which its residual was taken."""
    found, residual = {}, HatFunctions.residual

    def recorded(self, point):
        if point.parameters:
            found.setdefault(point.parameters["k"][0], set()).add((id(self), *np.ravel(point.time)))
        return residual(self, point)

    monkeypatch.setattr(HatFunctions, "residual", recorded)
    return found


def test_a_steady_batch_shares_its_meshes(evaluations, solved_alone):
    problem = pdsl.Problem(**ROD, parameters={"k": 1}, equations="diff((1 + k*x)*u_x, x) = 0")
    batch = problem.solve_batch({"k": K}, {"x": X}, method=LinearElements())
    assert batch["u"].numpy() == pytest.approx(np.log1p(np.outer(K, X)) / np.log1p(K)[:, None], abs=3e-5)
    assert not solved_alone and len(set.intersection(*(evaluations[k] for k in K))) >= 2


def test_a_march_shares_its_meshes_and_steps(evaluations, solved_alone):
    t = np.array([0, 0.03, 0.1])
    batch = pdsl.Problem(**SLAB, parameters={"k": 1}).solve_batch(
        {"k": K}, {"x": X, "t": t}, tol=1e-2, method=LinearElements()
    )
    k, x, t = np.ix_(K, X, t)
    assert batch["u"].numpy() == pytest.approx(np.exp(-(np.pi**2) * k * t) * np.sin(np.pi * x), abs=3e-3)
    assert not solved_alone and len(set.intersection(*(evaluations[k] for k in K))) >= 2


def test_a_simulation_shares_them_too(evaluations, solved_alone):
    problem = pdsl.Problem(**SLAB, unknowns={"k": {"range": [1, 3]}})
    data = problem.simulate(runs=8, dt=0.02, grid=9, tol=1e-2, method=LinearElements())
    assert abs(data.u - np.exp(-(np.pi**2) * data.k * data.t) * np.sin(np.pi * data.x)).max() < 3e-3
    assert not solved_alone and set.intersection(*(evaluations[k] for k in data.k.values))


def test_nonlinear_runs_keep_to_the_stable_branch(solved_alone):
    keys = ROD | {"conditions": "u = 0 on boundary", "equations": "diff(u_x, x) + k*exp(u) = 0"}
    batch = pdsl.Problem(**keys, parameters={"k": 1}).solve_batch(
        {"k": K / 3}, {"x": [0.5]}, 1e-3, method=LinearElements()
    )
    roots = [brentq(lambda a, k=k: a - np.sqrt(2 * k) * np.cosh(a / 4), 0, 4) for k in K / 3]  # Bratu's lower branch
    assert batch["u"].ravel().numpy() == pytest.approx(2 * np.log(np.cosh(np.array(roots) / 4)), abs=1e-4)
    assert not solved_alone


def test_a_narrow_source_that_moves_is_seen_without_a_grid():

    problem = pdsl.Problem(**ROD, parameters={"k": 0.3, "w": 1}, equations="diff(u_x, x) = exp(-((x - k)/w)^2)")
    system = LinearElements().discretise(problem.statement, 1e-4)
    parameters = {"k": np.array([0.43, 0.43, 0.5, 3.0]), "w": np.array([0.5, 1e-4, 1e-4, 1e-4])}
    point = Point([np.zeros((4, system.size))], parameters=parameters)
    assert RunCheck(system.plan, parameters, 1e-4).of_states(system, point).tolist() == [False, True, True, False]


def test_materials_with_polynomial_terms_need_no_watching():
    keys = ROD | {"parameters": {"k": 1}}
    for loss, is_watched in (("u^2", False), ("exp(u)", True)):
        problem = pdsl.Problem(**keys, equations=f"diff(if(x < 0.5, k, 2)*u_x, x) = if(x < 0.5, k*{loss}, 0)")
        assert bool(RunCheck(plan_of(problem.statement), ["k"], 1e-4)) == is_watched

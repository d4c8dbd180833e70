"""The frozen grid's sensitivities are exact, forward and by adjoints."""

import numpy as np
import pytest

from pdsl import Problem
from pdsl.language.experiments import experiments
from pdsl.numerics.linear import factor_sparse
from pdsl.solvers import FiniteDifferences
from pdsl.solvers.base import Task
from pdsl.solvers.inverse import frozen, tangent_adjoint
from pdsl.solvers.inverse.discrete_model import DiscreteModel
from pdsl.solvers.inverse.parameter_space import ParameterSpace, expansion_for
from pdsl.solvers.inverse.structure import is_affine

X, Y, T = np.random.default_rng(0).random((3, 40))
PROBLEMS = {
    "nonlinear, second order": {
        "domain": {"t": [0, 1]},
        "equations": "u'' + a*u' + f*sin(u) = 0",
        "conditions": ["u(0) = a", "u'(0) = a*u(0)"],
        "of": "t",
    },
    "backward": {"domain": {"x": [0, 1]}, "equations": "u' = a*u*f", "conditions": "u(1) = a", "of": "x"},
    "a function of the field": {
        "domain": {"x": [0, 1], "t": [0, 1]},
        "equations": "u_t = diff(f*u_x, x)",
        "conditions": ["u(x, 0) = a*x^2", "u_x(0, t) = 0", "u(1, t) = a + t"],
        "of": "u",
    },
    "coefficients that vary in time": {
        "domain": {"x": [0, 1], "t": [0, 1]},
        "equations": "u_t = f*(1 + 5*t)*u_xx + if(t < 0.5, a, 0)",
        "conditions": ["u(x, 0) = 0", "u = 0 on boundary"],
        "of": "t",
    },
    "a plane": {
        "domain": {"x": [0, 1], "y": [0, 1], "t": [0, 1]},
        "equations": "u_t = a*div(f*grad(u))",
        "conditions": ["u(x, y, 0) = x*y", "u = x*y + t^2 on boundary"],
        "of": "x",
    },
    "steady": {
        "domain": {"x": [0, 1]},
        "equations": "u'' = f*u^3",
        "conditions": ["u(0) = a", "u'(1) = a^2"],
        "of": "x",
    },
    "a steady plane": {
        "domain": {"x": [0, 1], "y": [0, 1]},
        "equations": "laplace(u) = f*u^2 + u_x",
        "conditions": "u = a + x on boundary",
        "of": ["x", "y"],
    },
    "a wave": {
        "domain": {"x": [0, 1], "t": [0, 1]},
        "equations": "u_tt + u_t = a*u_xx",
        "conditions": ["u(x, 0) = 0", "u_t(x, 0) = f*x^2*(1 - x)^2", "u = 0 on boundary"],
        "of": "x",
    },
    "a small linear system": {
        "domain": {"x": [0, 1], "t": [0, 1]},
        "equations": "u_t = a*u_xx + f*sin(pi*x)",
        "conditions": ["u(x, 0) = a*sin(pi*x)", "u = 0 on boundary"],
        "of": "t",
    },
}
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def modelled(name):
    keys = dict(PROBLEMS[name])
    unknowns = {"a": {"guess": 0.8}, "f": {"of": keys.pop("of"), "range": [0.1, 10]}}
    data = {c: points for c, points in zip("xyt", (X, Y, T)) if c in keys["domain"]} | {"u": X, "w": Y}
    statement = Problem(**keys, fields="u", define={"w": "a*f*u^2"}, unknowns=unknowns, data=data).statement
    space = ParameterSpace(statement, {"f": expansion_for(statement, "f", {"u": (0, 2)})})
    model = DiscreteModel(experiments(statement)[0], FiniteDifferences(), Task(1e-4))
    model.tighten(10)
    return model, space


@pytest.mark.parametrize("windows", [False, True])
@pytest.mark.parametrize("name", PROBLEMS)
def test_taylor_remainder_forward_and_by_adjoints(name, windows, monkeypatch):
    if windows:
        monkeypatch.setattr(frozen, "_WINDOW_BYTES", 1)
    model, space = modelled(name)
    direction = np.random.default_rng(0).standard_normal(space.size) * (np.arange(space.size) < 6)
    direction[0] = 1 / space.slopes(space.guess)[0]
    monkeypatch.setattr(frozen.FrozenDiscretisation, "prefers_adjoints", lambda self, count: False)
    base = model.predict(space.values(space.guess))
    monkeypatch.setattr(frozen.FrozenDiscretisation, "prefers_adjoints", lambda self, count: True)
    backward = model.predict(base.values, base)
    assert backward.state.solved.shape[-1] == 1
    assert np.linalg.norm(backward.jacobian - base.jacobian) < 1e-4 * np.linalg.norm(base.jacobian)

    def remainders(step):
        place = space.guess + step * direction
        moved, change = (
            model.predict(space.values(place), base).fitted,
            space.natural(place) - space.natural(space.guess),
        )
        return np.array([np.linalg.norm(moved - base.fitted - p.jacobian @ change) for p in (base, backward)])

    assert np.log10(remainders(3e-3) / remainders(3e-4)) == pytest.approx([2, 2], abs=0.1)


@pytest.mark.parametrize("name", PROBLEMS)
def test_dot_products_of_the_steps_and_the_sensors(name, monkeypatch):
    monkeypatch.setattr(frozen, "_WINDOW_BYTES", 1e12)
    model, space = modelled(name)
    base, normal = model.predict(space.values(space.guess)), np.random.default_rng(0).standard_normal
    own, path = base.state.frozen, base.state.solved[..., 0]
    steps, size = own.steps, own.system.size
    linear_steps = own.solve(path, base.values, tangents=False)[1][0]
    change, first = normal((len(steps), steps.stages, size, 2)), normal((steps.depth, size, 2))
    seed = normal((*path.shape, 2))
    by_change, by_first = linear_steps.adjoint(seed, 1e-11)
    backward = np.vdot(by_change, change) + np.vdot(by_first, first)
    assert backward == pytest.approx(np.vdot(seed, linear_steps.tangent(change, first, 1e-11)), rel=1e-7)

    moved, weights = normal((*path.shape, space.size)), normal((len(base.fitted), 1))
    forward = weights.T @ own.observation(np.concatenate([path[..., None], moved], -1), base.values)[:, 1:]
    seed, direct = own.observation.transposed(path, base.values, weights)
    assert direct + np.tensordot(seed, moved, ((0, 1, 2),) * 2) == pytest.approx(forward, rel=1e-9, abs=1e-9)


@pytest.mark.parametrize("size", [10, 70, 200])
def test_transposed_solves(size):
    generator = np.random.default_rng(0)
    pattern = (np.eye(size) + np.eye(size, k=3) + (generator.random((size, size)) < (0.5 if size < 100 else 0.01))) > 0
    partners = generator.permutation(size)
    columns, rows = np.nonzero(pattern[partners].T)
    values = (generator.standard_normal((2, len(rows))) + 1j) * 10.0 ** (rows % 5)
    matrices, right = np.zeros((2, size, size), complex), generator.standard_normal((2, size, 3)) + 0j
    matrices[:, rows, columns] = values
    solve = factor_sparse(rows, columns, values, size, partners)
    assert matrices @ solve(right) == pytest.approx(right, abs=1e-6)
    assert matrices.swapaxes(1, 2) @ solve(right, transposed=True) == pytest.approx(right, abs=1e-6)


def test_a_large_steady_state_has_the_same_tangents_by_its_own_solver(monkeypatch):
    model, space = modelled("a steady plane")
    base = model.predict(space.values(space.guess))
    monkeypatch.setattr(tangent_adjoint, "_LARGE", 0)
    monkeypatch.setattr(tangent_adjoint, "_FEW_COLUMNS", space.size)
    for adjoints in (False, True):
        monkeypatch.setattr(frozen.FrozenDiscretisation, "prefers_adjoints", lambda self, count, own=adjoints: own)
        found = model.predict(base.values, base).jacobian
        assert np.linalg.norm(found - base.jacobian) < 1e-4 * np.linalg.norm(base.jacobian)


def test_counts_choose_the_direction(monkeypatch):
    model, space = modelled("a steady plane")
    own = model.predict(space.values(space.guess)).state.frozen
    assert own.prefers_adjoints(257) and not own.prefers_adjoints(own.observation.count)
    monkeypatch.setattr(frozen, "_TANGENT_BYTES", 1)
    assert own.prefers_adjoints(2)


@pytest.mark.parametrize(
    ("equation", "unknown", "affine"),
    [
        ("u' = -t*u + if(t < 0.5, 2*f, 0)", {"of": "t", "guess": 0}, True),
        ("u' = f", {"of": "t", "range": [0, 1]}, False),
        ("u' = f", {"of": "u", "guess": 0}, False),
        ("u' = f*u", {"guess": 1}, False),
        ("u' = f^2", {"guess": 1}, False),
        ("u' = f - abs(u)", {"guess": 1}, False),
    ],
)
def test_only_a_linear_problem_keeps_its_sensitivities(equation, unknown, affine):
    keys = {"domain": {"t": [0, 1]}, "fields": "u", "conditions": "u(0) = 1", "data": {"t": T, "u": X}}
    problem = Problem(**keys, equations=equation, unknowns={"f": unknown})
    assert is_affine(experiments(problem.statement)[0], ["f"]) == affine

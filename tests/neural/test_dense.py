"""Perceptrons and the user's own modules, with the windows, joints and points of the default network."""

import numpy as np
import pytest
import torch

import pdsl
from pdsl.compiler.residuals.lowering import Residuals
from pdsl.fields.perceptron import Inputs, Perceptron
from pdsl.solvers import Lagaris, Pinn
from pdsl.solvers.base import Task
from pdsl.solvers.neural.dense_models import DenseModels
from pdsl.solvers.neural.formulation import with_penalties, with_trial_functions
from pdsl.solvers.neural.leverage import importance, thinned
from pdsl.solvers.neural.objective import Objective
from pdsl.solvers.neural.training import DenseTraining

LINE = {"domain": {"x": [0, 1]}, "fields": "u"}
LAYERED = {**LINE, "equations": "diff(if(x < 0.5, 5, 1)*u_x, x) = 0", "conditions": ["u(0) = 1", "u(1) = 0"]}
MEMORY = {**LINE, "equations": "u_xx = u^2 + integral(u, x, 0, 1)", "conditions": ["u(0) = 1", "u_x(1) = 0"]}
CIRCLE = {
    "domain": {"t": [0, 2]},
    "fields": ["u", "v"],
    "equations": ["u' = -v*(u^2 + v^2)", "v' = u"],
    "conditions": ["u(0) = 1", "v(0) = 0"],
}


def pair(inputs):
    return torch.nn.Sequential(torch.nn.Linear(inputs, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))


def objective_of(keys, options, formulate=with_penalties, points=30):
    formulation, random = formulate(pdsl.Problem(**keys).statement), np.random.default_rng(0)
    base = DenseTraining(formulation, options, Task(1e-3)).last[1].base
    model = DenseModels(formulation, options, formulation.statement, random, Task(1e-3)).fresh(base)
    return Objective(model, Residuals(formulation.statement, formulation.scales).sample(points, random))


@pytest.mark.parametrize(
    ("keys", "options", "formulate"),
    [
        (LAYERED, Pinn(layers=(4, 3), steps=1), with_penalties),
        (MEMORY, Pinn(layers=(4, 3), steps=1, activation="sin"), with_trial_functions),
        (CIRCLE, Pinn(layers=(4,), steps=1, activation="sigmoid"), with_penalties),
        (CIRCLE, Pinn(network=pair, steps=1), with_penalties),
    ],
)
def test_the_objective_is_the_residual_with_its_true_jacobian(keys, options, formulate):
    objective = objective_of(keys, options, formulate)
    weights = objective.model.weights
    ((residual, jacobian),) = objective.chunks(weights)
    assert torch.allclose(residual, objective.batch.linearise(objective.model.fields).residual, atol=1e-13)
    move = 1e-5 * torch.from_numpy(np.random.default_rng(1).standard_normal(len(weights)))
    change = (objective.residual(weights + move) - objective.residual(weights - move)) / 2
    assert (change - jacobian @ move).norm() < 1e-7 * change.norm()


@pytest.mark.parametrize("points", [10, 200])
def test_leverage_scores_add_up_to_the_rank(points):
    objective = objective_of(CIRCLE, Pinn(layers=(8,), steps=1), points=points)
    ((_, jacobian),) = objective.chunks(objective.model.weights)
    gram = jacobian @ jacobian.T if points == 10 else jacobian.T @ jacobian
    squares = torch.linalg.eigvalsh(gram)
    rank = float((squares / (squares + 1e-8 * gram.trace())).sum())
    assert importance(objective, 1e-6, np.random.default_rng(0)).rank == pytest.approx(rank, rel=0.15)


def test_thinning_leaves_the_expected_loss():
    objective, random = objective_of(LAYERED, Pinn(layers=(4,), steps=1), points=200), np.random.default_rng(0)
    shares = importance(objective, 1e-6, random).shares
    batches = [thinned(objective.batch, shares, 30, random) for _ in range(30)]
    losses = [batch.linearise(objective.model.fields).norm ** 2 for batch in batches]
    assert {len(batch.points) for batch in batches} <= {29, 30, 31}
    assert np.mean(losses) == pytest.approx(objective.batch.linearise(objective.model.fields).norm ** 2, rel=0.05)


def test_new_scaling_and_wider_layers_keep_the_function():
    random, wraps = np.random.default_rng(0), (True, False)
    network = Perceptron.drawn(Inputs(((0, 3), (1, 5)), wraps), (4, 4), "tanh", 2.0, random, "cpu")
    changed = network.on(Inputs(((0, 3), (2, 2.5)), wraps)).widened((6, 5), random)
    points, orders = torch.from_numpy(random.uniform(2, 2.5, (5, 2))), [(0, 0), (1, 1), (0, 2)]
    assert torch.allclose(changed.jet(points, orders), network.jet(points, orders), atol=1e-13)


def test_a_joint_gives_each_part_its_own_perceptron():
    solution = pdsl.Problem(**LAYERED).solve(Pinn(layers=(4,)), tol=1e-5)
    assert solution["u"](x=0.5) == pytest.approx(5 / 6, abs=1e-5)


@pytest.mark.parametrize("method", [Pinn(layers=(6,), reference=False), Lagaris(layers=(6,))])
def test_a_small_network_follows_many_swings_in_windows(method):
    keys = {"domain": {"t": [0, 25]}, "fields": "u", "equations": "u'' = -u", "conditions": ["u(0) = 1", "u'(0) = 0"]}
    solution, t = pdsl.Problem(**keys).solve(method, tol=1e-2), np.linspace(0, 25, 200)
    assert solution.report.details["windows"] > 1
    assert np.std(solution["u"](t=t) - np.cos(t)) < 1e-2 * np.std(np.cos(t))


def test_one_module_serves_all_fields_and_is_loaded_again(tmp_path):
    problem = pdsl.Problem(**CIRCLE | {"domain": {"t": [0, 0.5]}})
    solution = problem.solve(Pinn(network=pair), tol=1e-3)
    assert solution.report.details["weights"] == 34 * solution.report.details["windows"]
    solution.save(tmp_path / "pair.nc")
    loaded, expected = pdsl.load(tmp_path / "pair.nc", network=pair), problem.solve("fd")
    for name in "uv":
        assert loaded[name](t=0.4) == solution[name](t=0.4) == pytest.approx(expected[name](t=0.4), abs=1e-3)

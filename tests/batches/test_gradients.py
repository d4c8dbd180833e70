"""Gradients of `solve_batch` in torch, against those of closed forms."""

import numpy as np
import pytest
import torch

from pdsl import Problem, ProblemError
from pdsl.solvers.batches import gradients

FIN = {
    "domain": {"x": [0, "L"]},
    "fields": "T",
    "parameters": {"h": 2, "k": 1, "m2": "h/k", "L": 1},
    "equations": "T'' = m2*T",
    "conditions": ["T(0) = 1", "T'(L) = 0"],
}


def leaves(*values):
    return [torch.tensor(value, dtype=torch.float64, requires_grad=True) for value in values]


def fin(h, k, L, x):
    m = torch.sqrt(h / k).reshape(-1, 1)
    return torch.cosh(m * (L - torch.tensor(x))) / torch.cosh(m * L)


def assert_same_gradients(found, exact, inputs, precision):
    weights = torch.tensor(np.random.default_rng(0).standard_normal(found.shape))
    ours, right = (torch.autograd.grad((weights * values**2).sum(), inputs) for values in (found, exact))
    for own, expected in zip(ours, right):
        assert own.numpy() == pytest.approx(expected.numpy(), rel=precision)


@pytest.fixture
def by_adjoints(monkeypatch):
    monkeypatch.delattr(gradients, "_difference_quotients")


def test_a_steady_problem_with_a_shared_and_a_derived_parameter(by_adjoints):
    h, k = leaves([0.5, 2, 30], 1.5)
    x = [0.2, 0.5, 1.0]
    batch = Problem(**FIN).solve_batch({"h": h, "k": k}, {"x": x})
    assert_same_gradients(batch["T"], fin(h, k, 1, x), [h, k], 1e-3)


def test_a_nonlinear_march_by_its_rate_and_its_start(by_adjoints):
    keys = {"domain": {"t": [0, 4]}, "fields": "u", "equations": "u' = r*u*(1 - u/K)", "conditions": "u(0) = a"}
    r, first, second = leaves([0.5, 2], 0.1, 0.3)
    K, t = torch.tensor([1.0, 2.0]), torch.tensor([1.0, 4.0])
    problem = Problem(**keys, parameters={"r": 1, "a": 0.1, "K": 1})
    batch = problem.solve_batch({"r": r, "a": [first, second], "K": K}, {"t": t})
    exact = K[:, None] / (1 + (K / torch.stack([first, second]) - 1)[:, None] * torch.exp(-r[:, None] * t))
    assert_same_gradients(batch["u"], exact, [r, first, second], 1e-3)


def test_a_parameter_that_moves_a_bound_even_under_a_point():
    (L,) = leaves(0.8)
    x = [0.3, 0.8]
    batch = Problem(**FIN).solve_batch({"L": L}, {"x": x})
    assert_same_gradients(batch["T"], fin(torch.tensor(2.0), 1, L, x), [L], 2e-3)


def test_what_has_no_derivative_is_refused():
    h, x = leaves([2.0], [0.5])
    with pytest.raises(ProblemError, match="not by its points"):
        Problem(**FIN).solve_batch({"h": h}, {"x": x})
    with pytest.raises(ProblemError, match="first derivatives only"):
        torch.autograd.grad(Problem(**FIN).solve_batch({"h": h}, {"x": [0.5]})["T"].sum(), h, create_graph=True)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fd", "fem"])
def test_a_plate_in_time(method, by_adjoints):
    plate = Problem(
        domain={"x": [0, 1], "y": [0, 1], "t": [0, 0.1]},
        fields="u",
        parameters={"D": 1},
        equations="u_t = D*laplace(u)",
        conditions=["u(x, y, 0) = sin(pi*x)*sin(pi*y)", "u = 0 on boundary"],
    )
    (D,) = leaves([0.7])
    batch = plate.solve_batch({"D": D}, {"x": [0.5], "y": [0.25, 0.5], "t": [0.1]}, tol=1e-3, method=method)
    exact = torch.exp(-0.2 * np.pi**2 * D) * torch.tensor([0.5**0.5, 1]).reshape(1, 1, 2, 1)
    assert_same_gradients(batch["u"], exact, [D], 1e-2)

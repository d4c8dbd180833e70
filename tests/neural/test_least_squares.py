"""The optimisers, on problems whose answers are known."""

import numpy as np
import pytest
import torch

from pdsl.numerics.gradient_descent import GradientOptimiser
from pdsl.numerics.gram import add_lower_gram, gram, inverse_of_lower
from pdsl.numerics.levenberg import Levenberg
from pdsl.numerics.subsets import RidgeQR


def normal(*shape, seed=0):
    return torch.tensor(np.random.default_rng(seed).normal(size=shape))


def test_gram_of_several_blocks():
    matrix = normal(30, 450)
    torch.testing.assert_close(gram(matrix), matrix.T @ matrix)


def test_qr_keeps_the_digits_that_normal_equations_lose():
    x = torch.linspace(0, 1, 200, dtype=torch.float64)
    matrix = x[:, None] ** torch.arange(16)
    weights = RidgeQR(matrix, x.exp(), 1e-14).reduced.solution()
    assert (matrix @ weights - x.exp()).abs().max() < 1e-12


def test_the_needed_columns_are_found_in_a_pool_and_the_idle_ones_dropped():
    matrix, pool = normal(80, 4), normal(80, 40, seed=1) * torch.logspace(-2, 2, 40)
    target = 2 * matrix[:, 1] + 300 * pool[:, 7] - 0.1 * pool[:, 31]
    reduced = RidgeQR(matrix, target, 1e-14).extended(pool, 5).pruned(1e-9, 20)
    assert dict(zip(reduced.columns.tolist(), reduced.solution().tolist())) == pytest.approx({1: 2, 11: 300, 35: -0.1})
    assert reduced.remainder < 1e-9


def test_pruning_keeps_to_its_allowance():
    matrix, target = normal(60, 20), normal(60, seed=1)
    full = RidgeQR(matrix, target, 1e-14).reduced
    pruned = full.pruned(1.5, 20)
    left = float((matrix[:, pruned.columns] @ pruned.solution() - target).norm())
    assert len(pruned.columns) < 20
    assert left == pytest.approx(pruned.remainder)
    assert left**2 <= full.remainder**2 + 1.5**2


class Exponentials:
    """Fits exp(matrix @ weights) to values that it can reach."""

    def __init__(self, rows, columns, chunk):
        self.matrix, self.chunk = normal(rows, columns) / columns**0.5, chunk
        self.values = (self.matrix @ normal(columns, seed=1)).exp()

    def residual(self, weights):
        return (self.matrix @ weights).exp() - self.values

    def chunks(self, weights):
        jacobian = (self.matrix @ weights).exp()[:, None] * self.matrix
        return iter(zip(self.residual(weights).split(self.chunk), jacobian.split(self.chunk)))


@pytest.mark.parametrize(("rows", "columns", "chunk"), [(40, 6, 40), (40, 6, 7), (6, 40, 40), (6, 40, 2)])
def test_levenberg_converges_in_every_form(rows, columns, chunk):
    problem, optimiser, weights = Exponentials(rows, columns, chunk), Levenberg(), torch.zeros(columns).double()
    losses = []
    for _ in range(25):
        weights, loss = optimiser.step(problem, weights)
        losses.append(float(loss))
    assert losses == sorted(losses, reverse=True)
    assert problem.residual(weights).abs().max() < 1e-10


@pytest.mark.parametrize(("name", "steps", "reached"), [("adam", 400, 1e-4), ("gd", 400, 1e-4), ("lbfgs", 60, 1e-20)])
def test_descent_lowers_the_loss(name, steps, reached):
    problem = Exponentials(40, 6, 40)
    descent = GradientOptimiser(name, torch.zeros(6).double(), 0.05)
    for _ in range(steps):
        weights = descent.step(lambda w: problem.residual(w).square().mean())
    assert problem.residual(weights).square().mean() < reached


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("by_rows", [True, False])
def test_a_summed_gram_matrix_is_inverted_with_either_library(monkeypatch, threads, by_rows):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    matrix = torch.tensor(np.random.default_rng(0).normal(size=(30, 5)))
    matrix = matrix if by_rows else matrix.T.contiguous().T
    total = torch.eye(5, dtype=torch.float64)
    add_lower_gram(total, matrix)
    solution = inverse_of_lower(total)(matrix[0])
    torch.testing.assert_close(solution + matrix.T @ (matrix @ solution), matrix[0])
    assert not inverse_of_lower(-total)(matrix[0]).any()

"""The Gauss-Newton iteration that fits and identifiers share, on problems whose minima are known."""

import numpy as np
import pytest

from pdsl.numerics.gauss_newton import (
    BoundedLeastSquares,
    TrialSteps,
    gauss_newton,
    secant_update,
    solve_normal_equations,
)

NONE = np.zeros(2, bool)


class Rosenbrock:
    """A batch of the valleys 10 (y - x²) = 0, a - x = 0, whose minima are (a, a²)."""

    def __init__(self, targets, starts):
        self.targets, self.places, self.trials = targets, np.array(starts), np.array(starts)

    def residual(self, member, place):
        return np.array([10 * (place[1] - place[0] ** 2), self.targets[member] - place[0]])

    def propose(self, members, radii):
        rows = []
        for member, radius in zip(members, radii):
            place = self.places[member]
            matrix, residual = np.array([[-20 * place[0], 10], [-1, 0]]), self.residual(member, place)
            step, length = BoundedLeastSquares(matrix, residual, np.ones(2), NONE, NONE, 1e-14).step(radius)
            self.trials[member] = place + step
            rows.append((length, residual @ residual - np.square(residual + matrix @ step).sum()))
        lengths, predicted = np.transpose(rows)
        return TrialSteps(lengths, predicted, predicted > 1e-20)

    def decrease(self, members):
        costs = [[np.square(self.residual(m, at[m])).sum() for m in members] for at in (self.places, self.trials)]
        return np.subtract(*costs)

    def accept(self, members):
        self.places[members] = self.trials[members]
        return np.ones(len(members), bool)


def test_each_member_of_a_batch_finds_its_own_minimum():
    valleys = Rosenbrock([1, 2, -3], [[-1.2, 1], [2, 4], [5, -5]])
    assert not gauss_newton(valleys, np.ones(3), 100).any()
    assert valleys.places == pytest.approx(np.array([[1, 1], [2, 4], [-3, 9]]), abs=1e-8)


def test_members_that_run_out_of_steps_are_named():
    assert gauss_newton(Rosenbrock([1, 2], [[-1.2, 1], [2, 4]]), np.ones(2), 2).tolist() == [True, False]


def test_a_parameter_on_a_bound_stays_while_the_other_moves():
    matrix, residual = np.array([[1.0, 1.0], [0.0, 1.0]]), np.array([-1.0, -3.0])
    free = BoundedLeastSquares(matrix, residual, np.ones(2), NONE, NONE, 1e-14)
    held = BoundedLeastSquares(matrix, residual, np.ones(2), np.array([True, False]), NONE, 1e-14)
    assert free.step(np.inf)[0] == pytest.approx([-2, 3]) and held.step(np.inf)[0] == pytest.approx([0, 2])
    assert held.greatest_decrease == pytest.approx(4) and free.step(0.5)[1] == pytest.approx(0.5, rel=0.1)


def test_normal_equations_in_very_different_units():
    jacobians = np.random.default_rng(0).standard_normal((4, 9, 3)) * [1e-9, 1, 1e9]
    truth = np.array([[1e9], [2], [3e-9]])
    normals = jacobians.mT @ jacobians
    assert solve_normal_equations(normals, normals @ truth) == pytest.approx(np.tile(truth, (4, 1, 1)), rel=1e-9)


def test_a_secant_update_meets_the_curvature_that_it_was_shown():
    hessian = np.array([[4.0, 1], [1, 3]])
    rows = np.zeros((0, 2))
    for step in np.array([[1.0, 0], [0.3, 1]]):
        rows = secant_update(rows, step, hessian @ step)
        assert rows.T @ rows @ step == pytest.approx(hessian @ step)
    assert not len(secant_update(rows, step, -step))

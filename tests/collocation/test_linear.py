"""The direct solvers, against the matrices that they invert."""

import numpy as np
import pytest

from pdsl import Problem
from pdsl.numerics.banded import Band
from pdsl.numerics.fast_diagonalisation import AxisOperator, SeparableSolver
from pdsl.numerics.linear import factor_sparse
from pdsl.solvers.collocation.corners import singular_corners


def test_a_shuffled_ring_is_a_narrow_band():
    generator, size = np.random.default_rng(0), 120
    ring = sum(np.roll(np.eye(size), shift, 1) for shift in (-1, 0, 2)) > 0
    order, partners = generator.permutation(size), generator.permutation(size)
    columns, rows = np.nonzero(ring[np.ix_(order, order)][partners].T)
    values = (generator.standard_normal((3, len(rows))) + 1j) * 10.0 ** (rows % 5)
    matrices, right = np.zeros((3, size, size), complex), generator.standard_normal((3, size, 2)) + 0j
    matrices[:, rows, columns] = values
    band = Band(rows, columns, size, partners)
    solve = factor_sparse(rows, columns, values, size, partners, band)
    assert band.height < 30
    assert matrices @ solve(right) == pytest.approx(right, abs=1e-6)
    assert matrices.swapaxes(1, 2) @ solve(right, transposed=True) == pytest.approx(right, abs=1e-6)


def test_drift_too_strong_for_eigenvectors_is_solved_exactly():
    def second_differences(size, lopsided):
        return 2 * np.eye(size) - (1 + lopsided) * np.eye(size, k=-1) - (1 - lopsided) * np.eye(size, k=1)

    operators, offsets = [second_differences(7, 0), second_differences(60, 0.9)], np.array([0.3 + 1j, 2.0])
    axes = [AxisOperator(m, np.eye(len(m)), np.empty((0, len(m))), np.ones(len(m)), True) for m in operators]
    right = np.random.default_rng(0).standard_normal((2, 7, 60)) + 0.5j
    found = SeparableSolver(axes, offsets)(right, [np.empty((2, 0))] * 2)
    assert axes[1].coupling is not None
    assert operators[0] @ found + found @ operators[1].T + offsets[:, None, None] * found == pytest.approx(right)


def test_layers_that_meet_in_a_corner_do_not_count_as_a_lasting_singularity():
    keys = {"domain": {"x": [0, 1], "y": [0, 1], "t": [0, 0.3]}, "fields": "u", "equations": "u_t = laplace(u)"}
    cooled = Problem(**keys, conditions=["u(x, y, 0) = 1", "dn(u) = -u/2 on boundary"]).solve(tol=1e-3)
    assert not singular_corners(cooled.statement, cooled.fields, lasting=True)
    sides = ["u(0, y, t) = 1", "u(x, 0, t) = 0", "u_x(1, y, t) = 0", "u_y(x, 1, t) = 0"]
    torn = Problem(**keys, conditions=["u(x, y, 0) = 0", *sides]).solve(tol=3e-2)
    assert singular_corners(torn.statement, torn.fields, lasting=True) == {"x": {0}, "y": {0}}

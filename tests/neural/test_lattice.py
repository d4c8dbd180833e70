"""Lattices of units on a ring: their derivatives, their banded least squares, and the solves that move onto them."""

import numpy as np
import pytest
import torch

import pdsl
from pdsl.fields.lattice import GaussianLattice
from pdsl.numerics.ring_least_squares import RingLeastSquares
from pdsl.solvers import Pinn
from pdsl.solvers.base import Task
from pdsl.solvers.neural.formulation import with_penalties
from pdsl.solvers.neural.lattice import LatticeMarch, has_lattice
from pdsl.solvers.neural.window_fit import NEAR_ROUNDING, UnitBudget

ORDERS = [(0, 0), (1, 0), (0, 1), (4, 0), (1, 2)]


def drawn(*shape):
    return torch.tensor(np.random.default_rng(0).uniform(0, 1, shape))


def standing_wave():
    """t² sin(x), since a lattice multiplies a wave by its units' Fourier transform."""
    centres = 2 * np.pi * np.arange(32) / 32
    table = np.outer(np.sin(centres), [1 / 3, 1 / 2, 1 / 6])
    lattice = GaussianLattice(torch.tensor(table.ravel()), 32, (0.0, 2 * np.pi), (0.0, 1.0), 1)
    height = lattice.jet(torch.tensor([[np.pi / 2, 1.0]], dtype=torch.float64), [(0, 0)])[0]
    return lattice.with_weights(lattice.weights / height)


@pytest.mark.parametrize("changed", [lambda own: own, lambda own: own.with_units(48).over((0.0, 1.0), 5)])
def test_a_lattice_has_the_derivatives_of_the_wave_that_it_holds(changed):
    points = drawn(20, 2) * torch.tensor([7.0, 1.0])
    x, t = points.T
    expected = [t**2 * x.sin(), t**2 * x.cos(), 2 * t * x.sin(), t**2 * x.sin(), 2 * x.cos()]
    lattice = changed(standing_wave())
    torch.testing.assert_close(lattice.jet(points, ORDERS), torch.stack(expected), rtol=0, atol=1e-8)
    coefficients = drawn(len(ORDERS), 20)
    combined = lattice.jacobian(points, ORDERS, coefficients) @ lattice.weights
    torch.testing.assert_close(combined, (coefficients * torch.stack(expected)).sum(0), rtol=0, atol=1e-8)


def test_least_squares_on_a_ring_match_the_dense_solution():
    rows, target = drawn(24, 7, 5, 2) - 0.5, drawn(24, 7)
    whole = np.zeros((24, 7, 24, 2))
    for node in range(24):
        whole[node][:, (node + np.arange(-2, 3)) % 24] = rows[node]
    matrix = whole.reshape(24 * 7, -1)
    expected = np.linalg.lstsq(matrix, target.numpy().ravel())[0]
    found, norm = RingLeastSquares(rows, behind=2).solution(target)
    np.testing.assert_allclose(found.flatten(), expected, atol=1e-10)
    assert norm == pytest.approx(np.linalg.norm(matrix @ expected))


@pytest.fixture
def soon_crowded(monkeypatch):
    monkeypatch.setattr(UnitBudget, "usual", classmethod(lambda cls, dimensions, networks: cls(1800, 10)))
    monkeypatch.setattr("pdsl.solvers.neural.enrichment._DETAILED", 0)


@pytest.mark.usefixtures("soon_crowded")
def test_a_crowded_nonlinear_run_moves_onto_a_lattice_and_is_saved(tmp_path):
    problem = pdsl.Problem(
        domain={"t": [0, 0.5], "x": [0, "2*pi"]},
        periodic="x",
        fields="u",
        equations="u_t + u*u_x = 0.1*u_xx",
        conditions="u(0, x) = 0.2*sin(x)/(1.2 + cos(x))",
        exact="0.2*sin(x)/(1.2*exp(0.1*t) + cos(x))",  # by the Cole-Hopf transformation
    )
    solution = problem.solve(Pinn(reference=False), tol=1e-6)
    assert {term.network.kind for term in solution.fields["u"].terms} == {"lattice"}
    assert solution.true_error < solution.error_estimate < 1e-6
    solution.save(tmp_path / "ring.nc")
    assert pdsl.load(tmp_path / "ring.nc")["u"](x=1.0, t=0.3) == solution["u"](x=1.0, t=0.3)


@pytest.mark.slow
@pytest.mark.usefixtures("soon_crowded")
def test_two_fields_turn_into_each_other_on_a_lattice():
    problem = pdsl.Problem(
        domain={"x": [0, "2*pi"], "t": [0, 0.2]},
        periodic="x",
        fields=["u", "v"],
        equations=["u_t = -v_xx - (u^2 + v^2)*v", "v_t = u_xx + (u^2 + v^2)*u"],
        conditions=["u(x, 0) = cos(6*x)", "v(x, 0) = sin(6*x)"],
        exact={"u": "cos(6*x - 35*t)", "v": "sin(6*x - 35*t)"},
    )
    solution = problem.solve(Pinn(reference=False), tol=1e-5)
    assert solution.fields["v"].terms[0].network.kind == "lattice"
    assert solution.true_error < solution.error_estimate < 1e-5


def test_a_window_that_is_quiet_to_rounding_does_not_end_the_refinement():
    ring = {"domain": {"x": [0, 1], "t": [0, 1]}, "periodic": "x", "fields": "u"}
    problem = pdsl.Problem(**ring, equations="u_t = u_xx - u*u_x", conditions="u(x, 0) = sin(2*pi*x)")
    march = LatticeMarch(with_penalties(problem.statement), Task(1e-3))
    for target, gain in [(1e-3, 1.0), *[(1e-4, 5.0)] * 2]:
        march.refine(target, gain)
    residuals = [window.residual for window in march.fitted().windows]
    assert min(residuals) < NEAR_ROUNDING < max(residuals)
    assert march.obstacle is None


@pytest.mark.parametrize("term", ["u(0.5, t)", "integral(u, x, 0, 1)", "if(x < 0.5, 1, 2)*u_xx"])
def test_a_term_that_reads_elsewhere_or_cuts_the_ring_gets_no_lattice(term):
    def formulated(term):
        ring = {"domain": {"x": [0, 1], "t": [0, 1]}, "periodic": "x", "fields": "u"}
        problem = pdsl.Problem(**ring, equations=f"u_t = u_xx + {term}", conditions="u(x, 0) = sin(2*pi*x)")
        return with_penalties(problem.statement)

    assert has_lattice(formulated("u"))
    assert not has_lattice(formulated(term))

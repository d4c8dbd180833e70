"""Small holes, thin layers and thin parts of regions, with no classical solution as the check, against closed forms."""

import numpy as np
import pytest
import torch
from scipy.special import i0, i0e, k0

import pdsl
from pdsl import Problem
from pdsl.compiler.domain import domain_of
from pdsl.compiler.scales import field_scales
from pdsl.fields.formula import Formula
from pdsl.fields.lifted import LiftedGaussians
from pdsl.language.symbols import symbol
from pdsl.results.measure import quadrature
from pdsl.solvers import Pinn

OWN = Pinn(reference=False)


def in_a_disc(equation, conditions, radius=1.0, **regions):
    return Problem(
        domain={"x": [-radius, radius], "y": [-radius, radius]},
        region={"rim": f"x^2 + y^2 < {radius}^2", **regions},
        fields="u",
        equations=equation,
        conditions=conditions,
    )


def assert_reads(solution, right, within, **at):
    reading = solution["u"].read(**at)
    assert abs(reading.value - right) <= min(within, 3 * reading.error + within / 10)


@pytest.mark.parametrize("unit", [1e-9, 1.0, 1e6])
def test_a_narrow_well_draws_the_whole_aquifer_down(unit):
    conditions = ["u = 40 on well", "u = 50 on rim"]
    problem = in_a_disc("laplace(u) = 0", conditions, 1000 * unit, well=f"x^2 + y^2 > {0.1 * unit}^2")
    assert_reads(problem.solve(OWN), 45, 1e-3, x=10 * unit, y=0)


def test_a_pumped_well_in_a_leaky_aquifer():
    problem = in_a_disc("laplace(u) = 9*u", ["dn(u) = 1e4 on well", "u = 0 on rim"], well="x^2 + y^2 > 1e-8")
    assert_reads(problem.solve(OWN), k0(0.3) - i0(0.3) * k0(3) / i0(3), 2e-4, x=0, y=0.1)


@pytest.mark.slow
def test_a_pinhole_among_larger_holes_keeps_its_condition():
    holes = "(x - 0.5)^2 + y^2 > 0.2^2 and (x + 0.3)^2 + (y - 0.1)^2 > 1e-12"
    problem = in_a_disc("laplace(u) = 0", "u = 0 on boundary", holes=holes)
    problem = problem.manufacture(u="log((x + 0.3)^2 + (y - 0.1)^2) + x*y")
    assert_reads(problem.solve(OWN), np.log(0.1), 5e-4, x=0, y=0)


@pytest.mark.slow
def test_a_small_cavity_in_a_ball():
    problem = Problem(
        domain={name: [-1, 1] for name in "xyz"},
        region={"rim": "x^2 + y^2 + z^2 < 1", "cavity": "x^2 + y^2 + z^2 > 1e-4"},
        fields="u",
        equations="laplace(u) = 0",
        conditions=["u = 0 on rim", "u = 1 on cavity"],
    )
    assert_reads(problem.solve(OWN), 9 / 99, 1e-5, x=0.1, y=0, z=0)


@pytest.mark.long
def test_the_corners_of_a_square_hole_leave_no_jump_behind_it():
    problem = in_a_disc("laplace(u) = 0", ["u = 1 on hole", "u = 0 on rim"], hole="abs(x) > 0.001 or abs(y) > 0.001")
    capacity = 0.59017 * 0.002  # of a square: Gamma(1/4)^2 / (4 pi^1.5) times its side
    assert_reads(problem.solve(OWN, tol=1e-3), np.log(0.1) / np.log(capacity), 2e-4, x=0.06, y=0.08)


def test_a_source_in_a_thin_skin(tmp_path):
    problem = in_a_disc("-40*laplace(u) = 1e8*exp(-2*(0.05 - sqrt(x^2 + y^2))/0.0005)", "u = 20 on rim", 0.05)
    assert field_scales(problem.statement)["u"].size < 100  # the source is 1e44 in the corners of the box
    solution = problem.solve(OWN)
    assert_reads(solution, 20.155464804, 2e-5, x=0, y=0)
    solution.save(tmp_path / "skin.nc")
    assert pdsl.load(tmp_path / "skin.nc")["u_x"](x=0.0499, y=0) == solution["u_x"](x=0.0499, y=0)


@pytest.mark.slow
def test_a_source_on_a_thin_ring():
    problem = in_a_disc("-laplace(u) = 250*exp(-((sqrt(x^2 + y^2) - 0.6)/0.004)^2)", "u = 0 on rim")
    assert_reads(problem.solve(OWN, tol=1e-3), -(np.pi**0.5) * 0.6 * np.log(0.6), 3e-4, x=0, y=0)


def test_a_fast_reaction_stays_by_a_curved_wall():
    solution = in_a_disc("laplace(u) = 200^2*u", "u = 1 on rim").solve(OWN)
    assert_reads(solution, i0e(198) / i0e(200) * np.exp(-2), 1e-4, x=0.99, y=0)


def test_the_wall_of_a_thin_pipe_is_solved_and_measured_all_over():
    problem = in_a_disc("laplace(u) = 0", ["u = 20 on rim", "u = 100 on bore"], 0.01, bore="x^2 + y^2 > 0.00999^2")
    solution = problem.solve(OWN)
    assert_reads(solution, 20 + 80 * np.log(0.9995) / np.log(0.999), 5e-3, x=0, y=0.009995)
    rule = quadrature(problem.statement, [solution.fields["u"]])
    assert len(rule.weights) > 5000
    assert domain_of(problem.statement).contains(rule.places).all()


def test_units_of_a_level_have_exact_derivatives():
    statement = in_a_disc("laplace(u) = 0", "u = 0 on rim").statement
    level = Formula(statement, symbol("x") ** 2 * symbol("y") + symbol("y") ** 3, ("x", "y"))
    random = torch.Generator().manual_seed(0)
    centres, sharpness, points = (torch.rand(5, n, dtype=torch.float64, generator=random) for n in (3, 3, 2))
    units = LiftedGaussians(centres, sharpness, centres[:, 0] - 0.5, (0.0,) * 3, level=level)
    inputs = torch.cat([points.requires_grad_(), level.jet(points, [(0, 0)]).T], 1)
    values = torch.exp(-((inputs[:, None] - centres) * sharpness).square().sum(2)) @ units.weights
    for axis in (0, 0, 1):
        values = torch.autograd.grad(values.sum(), points, create_graph=True)[0][:, axis]
    points = points.detach()
    assert torch.allclose(units.jet(points, [(2, 1)])[0], values)
    assert torch.allclose(units.jacobian(points, [(2, 1)], points.new_ones(1, 5)) @ units.weights, values)

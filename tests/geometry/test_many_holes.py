"""An inequality may join hundreds of holes or inclusions."""

import math

import numpy as np
import pytest

import pdsl
from pdsl.compiler.domain import domain_of
from pdsl.language.arithmetic import size

SQUARE = {"x": [0, 1], "y": [0, 1]}


def discs(side, operator, joint):
    """The centres, the radius and the inequality of a staggered pattern."""
    centres = [((i + 0.4 + 0.2 * (j % 2)) / side, (j + 0.5) / side) for i in range(side) for j in range(side)]
    radius = 0.25 / side
    return centres, radius, joint.join(f"(x - {x})^2 + (y - {y})^2 {operator} {radius}^2" for x, y in centres)


@pytest.mark.slow
def test_a_hundred_holes_have_their_area_their_rims_and_their_normals():
    centres, radius, holes = discs(10, ">", " and ")
    statement = pdsl.Problem(
        domain=SQUARE, region={"holes": holes}, fields="T", equations="laplace(T) = 1", conditions="T = 0 on boundary"
    ).statement
    domain = domain_of(statement)
    assert size(statement.regions["holes"]) < 20 * len(centres)
    assert domain.quadrature()[1].sum() == pytest.approx(1 - 100 * math.pi * radius**2, rel=1e-6)
    assert domain.boundary("holes").quadrature(4096).weights.sum() == pytest.approx(200 * math.pi * radius, rel=1e-6)
    x, y = (np.array(centres) + radius * np.array([0.6, 0.8])).T
    assert domain.normals("holes", {"x": x, "y": y}) == pytest.approx(np.tile([-0.6, -0.8], (100, 1)))


@pytest.mark.slow
def test_eighty_inclusions_are_one_part():
    pytest.importorskip("ngsolve")
    _, radius, fibres = discs(9, "<=", " or ")
    solution = pdsl.Problem(
        domain=SQUARE,
        fields="T",
        define={"fibres": fibres, "k": "if(fibres, 2, 1)"},
        equations="div(k*grad(T)) = 0",
        conditions="T = x on box",
    ).solve(tol=1e-2, max_seconds=600)
    share = 81 * math.pi * radius**2
    assert solution["integral(1 where fibres)"].read().value == pytest.approx(share, rel=1e-4)
    assert solution["integral(k*T_x)"].read().value == pytest.approx((3 + share) / (3 - share), rel=2e-3)  # Maxwell

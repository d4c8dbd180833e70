"""The measure of regions and of their boundaries, against closed forms."""

from math import acos, pi, sqrt

import numpy as np
import pytest

from pdsl import Problem
from pdsl.compiler.domain import domain_of

SQUARE = {"x": [-1, 1], "y": [-1, 1]}
CUBE = SQUARE | {"z": [-1, 1]}
LENS = 2 * acos(0.9)  # the angle of each arc


def statement_of(domain, **region):
    tables = {"roof": {"points": [-1, 0.2, 1], "values": [0, 0.5, -0.1]}}
    return Problem(
        domain=domain,
        region=region,
        fields="u",
        tables=tables,
        equations="laplace(u) = 1",
        conditions="u = 0 on boundary",
    ).statement


def on(statement, surface):
    return next(relation for relation in statement.conditions if relation.surface == surface)


SHAPES = {
    "disc": (SQUARE, "x^2 + y^2 < 1", pi, 2 * pi),
    "thin ring": (SQUARE, "0.99^2 < x^2 + y^2 < 1", pi * (1 - 0.99**2), 2 * pi * 1.99),
    "thinner ring, by abs": (SQUARE, "abs(sqrt(x^2 + y^2) - 0.9) < 1e-4", 2 * pi * 0.9 * 2e-4, 2 * pi * 1.8),
    "ring, by a square": (SQUARE, "(sqrt(x^2 + y^2) - 0.9)^2 < 0.01^2", 2 * pi * 0.9 * 0.02, 2 * pi * 1.8),
    "pinhole": (SQUARE, "(x - 0.3)^2 + (y + 0.4)^2 > 1e-12", 4, 2e-6 * pi),
    "four holes": (SQUARE, "(abs(x) - 0.3)^2 + (abs(y) - 0.3)^2 > 0.1^2", 4 - 0.04 * pi, 0.8 * pi),
    "sieve": (SQUARE, "(mod(x, 0.2) - 0.1)^2 + (mod(y, 0.2) - 0.1)^2 > 0.01^2", 4 - 0.01 * pi, 2 * pi),
    "notch": (SQUARE, "x < 0 or y > 0", 3, 2),
    "fins": (SQUARE, "y < 0 or mod(x, 0.5) < 0.1", 2.4, 7 + 1.6),
    "diamond": (SQUARE, "abs(x) + abs(y) < 0.5", 0.5, 2 * sqrt(2)),
    "lens": (SQUARE, "(x - 0.9)^2 + y^2 < 1 and (x + 0.9)^2 + y^2 < 1", LENS - np.sin(LENS), 2 * LENS),
    "roof": (SQUARE, "y < roof(x)", 2 + 0.3 + 0.16, 1.3 + 1),
    "far away": ({"x": [1e6, 1e6 + 2], "y": [0, 2]}, "(x - 1000001)^2 + (y - 1)^2 < 0.25", pi / 4, pi),
    "nanometres": ({"x": [-1e-9, 1e-9], "y": [0, 1e-9]}, "x^2 + y^2 < 1e-18", pi / 2 * 1e-18, pi * 1e-9),
    "ball": (CUBE, "x^2 + y^2 + z^2 < 1", 4 * pi / 3, 4 * pi),
    "void": (CUBE, "(x - 0.3)^2 + y^2 + z^2 > 1e-6", 8, 4e-6 * pi),
    "bore": (CUBE, "x^2 + y^2 > 0.25", 8 - pi / 2, 2 * pi),
}


@pytest.mark.parametrize(("box", "region", "volume", "area"), SHAPES.values(), ids=SHAPES)
def test_volume_and_area(box, region, volume, area):
    statement = statement_of(box, wall=region)
    domain, random = domain_of(statement), np.random.default_rng(0)
    for relation, measure in ((None, volume), (on(statement, "wall"), area)):
        points, weights = domain.quadrature(relation)
        assert weights.sum() == pytest.approx(measure, rel=1e-5, abs=0)
        assert domain.contains(points).all()
        scattered = domain.place(relation).scatter(4000, random, graded=0.3)
        assert scattered.weights.sum() == pytest.approx(measure, rel=0.05, abs=0)
        assert domain.contains(domain.named(scattered.points)).all()


def test_a_narrow_well_has_its_points():
    box = {"x": [-1000, 1000], "y": [-1000, 1000]}
    statement = statement_of(box, rim="x^2 + y^2 < 1000^2", well="x^2 + y^2 > 0.1^2")
    points = domain_of(statement).sample(200, np.random.default_rng(0), on(statement, "well"))
    assert np.hypot(points["x"], points["y"]) == pytest.approx(np.full(200, 0.1))
    assert np.histogram(np.arctan2(points["y"], points["x"]), 4, (-pi, pi))[0] == pytest.approx([50] * 4, abs=12)


def test_a_surface_ends_where_another_region_cuts_it():
    statement = statement_of(SQUARE, rim="x^2 + y^2 < 1", flat="x + y < 1")
    lengths = [domain_of(statement).quadrature(on(statement, name))[1].sum() for name in ("rim", "flat")]
    assert lengths == pytest.approx([1.5 * pi, sqrt(2)], rel=1e-6)


def test_a_narrow_patch_of_a_face_over_time():
    statement = Problem(
        domain=SQUARE | {"t": [0, 3]},
        fields="u",
        equations="u_t = laplace(u)",
        conditions=["u(x, y, 0) = 0", "u = 1 on boundary where abs(x - 0.3) < 0.01 and y > 0", "dn(u) = 0 on boundary"],
    ).statement
    points, weights = domain_of(statement).quadrature(next(c for c in statement.conditions if c.fixed == {"y": 1}))
    assert weights @ (points["t"] * points["x"]) == pytest.approx(4.5 * 0.02 * 0.3)


def test_cells_and_their_faces_obey_the_divergence_theorem():
    statement = statement_of(SQUARE, rim="x^2 + y^2 < 1")
    inner, rim = domain_of(statement).place(), domain_of(statement).place(on(statement, "rim"))
    lower, upper = np.array([[0.0, 0.0], [0.2, -0.9]]), np.array([[1.0, 0.8], [0.7, -0.1]])

    def integral(rule, power):
        return np.bincount(rule.cell, rule.weights * rule.points[:, 0] ** power, 2)

    left, right = inner.rule(lower, np.c_[lower[:, 0], upper[:, 1]]), inner.rule(np.c_[upper[:, 0], lower[:, 1]], upper)
    outflow = integral(right, 2) - integral(left, 2) + integral(rim.rule(lower, upper), 3)  # of the field (x^2, 0)
    assert outflow == pytest.approx(2 * integral(inner.rule(lower, upper), 1), rel=1e-5)


def test_a_small_ball_in_five_coordinates():
    box = {name: [-1, 1] for name in "abcde"}
    statement = statement_of(box, wall="(a - 0.3)^2 + b^2 + c^2 + d^2 + e^2 > 0.01^2")
    assert domain_of(statement).quadrature(on(statement, "wall"))[1].sum() == pytest.approx(8 * pi**2 / 3e8, rel=0.05)

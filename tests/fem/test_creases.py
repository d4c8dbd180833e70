"""Curved facets of one smooth surface meet at a crease, which is no corner of the shape."""

import numpy as np
import pytest

from pdsl import Problem
from pdsl.compiler.on_meshes.creases import are_creases
from pdsl.compiler.on_meshes.materials import Materials
from pdsl.numerics.mesh.ridges import Fans
from pdsl.solvers import FiniteElements

pytest.importorskip("ngsolve")


def test_only_the_true_corners_of_a_shape_are_no_creases():
    statement = Problem(
        domain={"x": [-2, 2], "y": [-1, 3]},
        region={"hole": "x^2 + (y - 1.5)^2 > 1", "notch": "y > -0.1*abs(x)"},
        fields="u",
        equations="laplace(u) = 1",
        conditions="u = 0 on boundary",
    ).statement
    mesh = FiniteElements(order=3).discretise(statement, 1e-2).mesh.cells
    fans = Fans.around(mesh, mesh.boundary)
    is_wall = np.isin(fans.facets, mesh.boundary)
    places = fans.middles.positions[is_wall.nonzero()[0][::2]]
    found = are_creases(Materials(statement, mesh), fans.facets[is_wall].reshape(-1, 2), places)
    x, y = places.T
    is_on_a_region = (np.abs(x) < 2 - 1e-9) & (y < 3 - 1e-9)
    assert found.sum() > 8
    assert np.array_equal(found, is_on_a_region & (np.hypot(x, y) > 1e-9))

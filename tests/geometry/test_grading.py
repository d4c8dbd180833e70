"""A mesh with layers along walls fills its shape, and has no gap, however those walls meet."""

import itertools
import math

import meshio
import numpy as np
import pytest
from scipy.spatial import Delaunay

import pdsl

ngsolve = pytest.importorskip("ngsolve")

from pdsl.compiler.meshing import labelled_mesh  # noqa: E402
from pdsl.solvers.fem.mesh import MeshRecipe, RefinedMesh  # noqa: E402

SQUARE = {"x": [0, 1], "y": [0, 1]}
CUBE = SQUARE | {"z": [0, 1]}


def assert_is_whole(volume, walls=slice(None), **keys):
    problem = pdsl.Problem(fields="u", equations="laplace(u) = 1", conditions="u = 0 on boundary", **keys)
    labelled = labelled_mesh(problem.statement, 1.0)
    names = tuple(piece.name for piece in labelled.pieces[walls])
    mesh = RefinedMesh(labelled, MeshRecipe(3, layers=2, walls=names))
    assert np.array_equal(np.sort(mesh.facets_on([own.name for own in labelled.pieces])), np.sort(mesh.cells.boundary))
    assert ngsolve.Integrate(1, mesh.source) * labelled.scale.prod() == pytest.approx(volume, rel=1e-3)
    assert mesh.widths[:, 0].min() < RefinedMesh(labelled, MeshRecipe(2)).widths[:, 0].min() / 8


def test_walls_may_meet_in_one_triangle():
    assert_is_whole(1, domain=SQUARE)


def test_walls_of_a_solid_may_be_curved_and_meet_at_edges_and_corners():
    assert_is_whole(math.pi / 4, domain=CUBE, region={"side": "x^2 + y^2 < 1"})


@pytest.mark.slow
def test_a_plate_that_is_one_element_thick_may_have_walls_on_both_sides():
    assert_is_whole(0.1, domain=SQUARE | {"z": [0, 0.1]})


@pytest.mark.slow
def test_a_singular_edge_may_end_on_a_wall():
    assert_is_whole(0.75, slice(1, 3), domain=CUBE, region={"notch": "x < 0.5 or y < 0.5"})


@pytest.mark.slow
def test_a_files_mesh_gets_layers_along_all_its_boundary(tmp_path):
    points = np.vstack([list(itertools.product([0, 1], repeat=3)), np.random.default_rng(0).random((2, 3))])
    cells = Delaunay(points).simplices
    data = {key: [np.ones(len(cells), int)] for key in ("gmsh:physical", "gmsh:geometrical")}
    meshio.write(tmp_path / "a.msh", meshio.Mesh(points, [("tetra", cells)], cell_data=data), "gmsh22")
    assert_is_whole(1, mesh=tmp_path / "a.msh")

"""Fields on curved meshes: their copy from NGSolve, the search for points, quadrature and saving."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from pdsl.fields.axes import CellAxis
from pdsl.fields.base import restore
from pdsl.fields.mesh import MeshField
from pdsl.numerics.mesh.quadrature import Elements, cell_rule, facet_rule
from pdsl.numerics.mesh.reference import SHAPES
from pdsl.numerics.mesh.simplices import clipped, sides_of, subdivided
from tests.results.meshes import disc, meshed, ngsolve, occ, rectangle


def graded(shape):
    shape.edges.hpref = shape.vertices.hpref = 1
    return shape


@pytest.fixture(scope="module", params=["triangles and quadrilaterals", "curved tetrahedra", "prisms and pyramids"])
def shape(request):
    """A converter, and the true volume."""
    cube = occ.Box((0, 0, 0), (1, 1, 1))
    if request.param == "triangles and quadrilaterals":
        return meshed(graded(rectangle(0, 0, 2, 2) - disc(0.5, (2, 1))), 2, 0.5, 4, layers=3), 4 - np.pi / 8
    if request.param == "curved tetrahedra":
        return meshed(cube - occ.Sphere((0, 0, 0), 0.5), 3, 0.5, 4), 1 - np.pi / 48
    return meshed(graded(cube - occ.Box((0.5, 0.5, 0.5), (1, 1, 1))), 3, 1, 1, layers=1), 7 / 8


def volumes(positions, simplices):
    edges = positions[simplices[:, 1:]] - positions[simplices[:, :1]]
    return np.abs(np.linalg.det(edges)) / np.prod(range(1, edges.shape[1] + 1))


@pytest.mark.parametrize("name", SHAPES)
def test_a_basis_of_high_order_reproduces_polynomials_and_their_slopes(name):
    cell = SHAPES[name]
    order = 12 if cell.dimension < 3 else 6
    points, weights = cell.rule(3)
    values, slopes = cell.basis(order, points, [(), (0,)])
    nodal = (cell.nodes(order).sum(axis=1) / 3) ** order
    assert_allclose(values @ nodal, (points.sum(axis=1) / 3) ** order, atol=1e-13)
    assert_allclose(slopes @ nodal, order / 3 * (points.sum(axis=1) / 3) ** (order - 1), atol=1e-11)
    assert weights @ points / weights.sum() == pytest.approx(cell.centre)


def test_a_copy_has_the_values_and_gradients_of_the_original(shape):
    converter, _ = shape
    names = "xyz"[: converter.mesh.dimension]
    function = ngsolve.GridFunction(ngsolve.H1(converter.source, order=4))
    function.vec.FV().NumPy()[:] = np.random.default_rng(0).normal(size=len(function.vec))
    field = MeshField(names, converter.mesh, 4, function(converter.mapped(converter.mesh.nodes(4))))
    points = cell_rule(converter.mesh, 1).points
    assert_allclose(field.at(points.positions.T), function(converter.mapped(points))[:, 0], atol=1e-8)
    slopes = ngsolve.grad(function)(converter.mapped(points))[:, 1]
    assert_allclose(field.at(points.positions.T, ("y",)), slopes, atol=1e-8 * np.abs(slopes).max())


def test_cells_and_facets_obey_the_divergence_theorem(shape):
    mesh, volume = shape[0].mesh, shape[1]
    surface = facet_rule(mesh, 4, mesh.boundary)
    inside = cell_rule(mesh, 4).weights.sum()
    assert inside == pytest.approx(volume, rel=1e-4)
    assert surface.weights @ (surface.normals * surface.points.positions) == pytest.approx(inside, rel=1e-7)


def test_second_derivatives_allow_for_curved_cells(shape):
    mesh = shape[0].mesh
    x, y = mesh.nodes(8).positions.T[:2]
    field = MeshField("xyz"[: mesh.dimension], mesh, 8, x * y)  # of degree 8 in a cell of order 4
    points = cell_rule(mesh, 0).points
    assert_allclose(field.on(points, ("x", "y")), 1, atol=1e-5)
    assert_allclose(field.on(points, ("x", "x")), 0, atol=1e-5)


def test_subdivided_cells_fill_the_shape_and_meet(shape):
    mesh, volume = shape[0].mesh, shape[1]
    points, nodes, simplices = subdivided(Elements(mesh, np.arange(len(mesh))), 3)
    positions = np.empty((nodes.max() + 1, mesh.dimension))
    positions[nodes] = points.positions
    assert_allclose(positions[nodes], points.positions, atol=1e-8)
    assert volumes(positions, simplices).sum() == pytest.approx(volume, rel=3e-3)
    _, _, facets = subdivided(Elements(mesh, np.sort(mesh.boundary), are_facets=True), 3)
    assert not sides_of(facets)[2].any()  # the surface is closed


@pytest.mark.parametrize(("dimension", "volume"), [(2, np.pi), (3, 4 * np.pi / 3)])
def test_a_clipped_grid_ends_on_the_boundary(dimension, volume):
    positions, simplices = clipped([np.linspace(-1.1, 1.1, 25)] * dimension, lambda p: (p**2).sum(axis=1) < 1)
    sides, _, is_outer = sides_of(simplices)
    assert_allclose(np.linalg.norm(positions[sides[is_outer]], axis=2), 1, atol=1e-7)
    assert volumes(positions, simplices).sum() == pytest.approx(volume, rel=1e-2)


def test_points_on_the_true_boundary_are_found_and_those_in_a_hole_are_not():
    mesh = meshed(rectangle(-1, -1, 2, 2) - disc(0.5), 2, 0.5, 2).mesh
    field = MeshField("xy", mesh, 2, mesh.nodes(2).positions[:, 0])
    circle = 0.5 * np.exp(1j * np.linspace(0, 6, 200))
    assert_allclose(field.at([circle.real, circle.imag]), circle.real, atol=1e-12)
    assert np.isnan(field.at([0.7 * circle.real, 0.7 * circle.imag])).all()


def test_the_side_of_an_interface_can_be_chosen():
    mesh = meshed(occ.Glue([disc(1) - disc(0.5), disc(0.5)]), 2, 0.5, 3).mesh
    field = MeshField("xy", mesh, 1, mesh.subdomains[mesh.nodes(1).cells].astype(float))
    circle = 0.5 * np.exp(1j * np.linspace(0, 6, 50))
    for label in (0, 1):
        assert_allclose(field.at([circle.real, circle.imag], side=mesh.subdomains == label), label, atol=1e-12)


def test_a_field_of_time_is_saved_with_its_mesh():
    mesh = meshed(disc(1), 2, 1, 3).mesh
    axis = CellAxis(np.array([0.0, 1.0, 3.0]), (-1.0, 0.0, 1.0))
    values = np.outer(axis.points**2, mesh.nodes(3).positions[:, 0])
    record = MeshField("txy", mesh, 3, values, ("t", axis)).saved()
    field = restore(record)
    t, x, y = np.array([[0.5, 2.0], [0.1, -0.7], [0.3, 0.2]])
    assert_allclose(field.at([t, x, y], ("t", "x")), 2 * t)
    assert_allclose(field.on_grid([t, x, y[:1]])[..., 0], np.outer(t**2, x))
    assert restore(record).mesh is field.mesh


def test_slopes_are_right_at_every_node_even_a_pyramids_apex(shape):
    mesh = shape[0].mesh
    field = MeshField("xyz"[: mesh.dimension], mesh, 4, mesh.nodes(4).positions.sum(axis=1) + 1)
    assert_allclose(field.on(mesh.nodes(2), ("x",)), 1, atol=1e-6)

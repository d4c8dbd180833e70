"""Curved cells are proved valid, and those that are not are mended."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pdsl
from pdsl.compiler.audit import Answer, audit
from pdsl.fields.mesh import MeshField
from pdsl.numerics.mesh.jacobian_bounds import distorted_cells
from pdsl.numerics.mesh.mapping import CellBlock, CellPoints
from pdsl.numerics.mesh.mesh import CurvedMesh
from pdsl.numerics.mesh.reference import SHAPES


def one_cell(name, order, nodes):
    shape = SHAPES[name]
    return CurvedMesh((CellBlock(shape, order, nodes[None], np.arange(len(shape.corners))[None]),), np.zeros(1, int))


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.sampled_from(sorted(SHAPES)), st.integers(2, 3), st.floats(0.01, 0.12), st.integers(0, 999))
def test_the_bounds_agree_with_dense_samples(name, order, size, seed):
    shape = SHAPES[name]
    nodes = shape.nodes(order) + size * np.random.default_rng(seed).uniform(-1, 1, shape.nodes(order).shape)
    mesh = one_cell(name, order, nodes)
    sampled = CellPoints(mesh.blocks[0], np.arange(1), shape.nodes(10)[None]).determinants
    if sampled.min() <= 0 or sampled.min() > 0.1:
        assert len(distorted_cells(mesh)) == (sampled.min() <= 0)


@pytest.mark.parametrize(("dip", "folds"), [(1e-3, True), (-1e-3, False)])
def test_a_fold_between_the_samples_is_found(dip, folds):
    x, y = SHAPES["triangle"].nodes(3).T
    mesh = one_cell("triangle", 3, np.column_stack([(x - 0.37) ** 3 / 3 - dip * x, y]))
    assert len(distorted_cells(mesh)) == folds


@pytest.mark.parametrize(
    ("side", "region"),
    [
        (50, "x^2 + y^2 + z^2 > 1"),  # which bulges into the elements around it
        (1, "(x - 0.5)^2 + (y - 0.5)^2 + (z - 0.5)^2 < 0.04"),  # whose elements have two faces on it
    ],
)
def test_a_small_ball_gets_valid_cells_at_every_order_and_after_bisection(side, region):
    pytest.importorskip("ngsolve")
    from pdsl.compiler.meshing import labelled_mesh
    from pdsl.compiler.meshing.mending import curved_cells, poor_cells

    problem = pdsl.Problem(
        domain={name: [0, side] for name in "xyz"},
        region={"ball": region},
        fields="u",
        equations="laplace(u) = 1",
        conditions="u = 0 on boundary",
    )
    labelled = labelled_mesh(problem.statement)

    def bisect(mesh):
        mesh.SetRefinementFlags([number % 5 == 0 for number in range(mesh.ne)])
        mesh.Refine()

    for mesh in (labelled.build(1), labelled.build(1, refine=bisect)):
        assert [len(poor_cells(curved_cells(mesh, order), 0.05)) for order in (2, 3, 5)] == [0, 0, 0]


def test_the_audit_refuses_an_answer_on_a_folded_cell():
    problem = pdsl.Problem(
        domain={"x": [0, 1], "y": [0, 1]}, fields="u", equations="laplace(u) = 0", conditions="u = x on boundary"
    )
    nodes = SHAPES["quadrilateral"].nodes(2).copy()
    found = []
    for shift in (0.1, 0.45):
        nodes[4, 0] = 0.5 + shift
        mesh = one_cell("quadrilateral", 2, nodes.copy())
        fields = {"u": MeshField(("x", "y"), mesh, 2, nodes[:, 0].copy())}
        found.append(
            [defect.what for defect in audit(Answer(problem.statement, fields, fields, {"u": 1}, 1e-4)).defects]
        )
    assert found == [[], ["is solved on elements that fold over near x = 0.5, y = 0.5"]]

"""Shapes are read in their own numbers, with their names, and a bad file gets an error that says what is wrong."""

import json
import math

import meshio
import numpy as np
import pytest

import pdsl
from pdsl.compiler.domain import domain_of
from pdsl.geometry import Shape, ShapeError, elements, read_shape
from pdsl.numerics.mesh.quadrature import cell_rule, facet_rule

# Two unit squares side by side. Each triangle of the left one is listed twice, since it is in two groups.
GMSH_2 = """$MeshFormat
2.2 0 8
$EndMeshFormat
$PhysicalNames
4
1 1 "hot side"
2 2 "copper"
2 3 "steel"
2 4 "left"
$EndPhysicalNames
$Nodes
6
1 0 0 0
2 1 0 0
3 2 0 0
4 0 1 0
5 1 1 0
6 2 1 0
$EndNodes
$Elements
7
1 1 2 1 1 1 4
2 1 2 7 2 3 6
3 2 2 2 1 1 2 5
4 2 2 2 1 1 5 4
5 2 2 4 1 1 2 5
6 2 2 4 1 1 5 4
7 3 2 3 2 2 3 6 5
$EndElements
"""
GMSH_4 = """$MeshFormat
4.1 0 8
$EndMeshFormat
$PhysicalNames
2
2 1 "base"
3 2 "body"
$EndPhysicalNames
$Entities
0 0 1 1
1 0 0 0 3 2 0 1 1 0
1 0 0 0 3 2 1 1 2 1 1
$EndEntities
$Nodes
1 4 1 4
3 1 0 4
1
2
3
4
0 0 0
3 0 0
0 2 0
0 0 1
$EndNodes
$Elements
2 2 1 2
2 1 2 1
1 1 2 3
3 1 4 1
2 1 2 3 4
$EndElements
"""
# Two bricks, as Abaqus/CAE writes them, in an instance that is moved by 10 along x.
ABAQUS = """*Heading
** a comment
*Part, name=Bar
*Node
1, 0., 0., 0.
2, 1., 0., 0.
3, 1., 1., 0.
4, 0., 1., 0.
5, 0., 0., 1.
6, 1., 0., 1.
7, 1., 1., 1.
8, 0., 1., 1.
21, 0., 0., 3.
22, 1., 0., 3.
23, 1., 1., 3.
24, 0., 1., 3.
*Element, type=DC3D8
1, 1, 2, 3, 4, 5, 6, 7, 8
2, 5, 6, 7, 8,
21, 22, 23, 24
*Nset, nset=Upper
5, 6, 7, 8, 21, 22, 23, 24
*Elset, elset=Upper
2,
*End Part
*Assembly, name=Assembly
*Instance, name=Bar-1, part=Bar
10., 0., 0.
*End Instance
*Nset, nset=Foot, instance=Bar-1, generate
1, 4, 1
*Elset, elset=_Surf-1_S4, internal, instance=Bar-1, generate
1, 2, 1
*Surface, type=ELEMENT, name=Surf-1
_Surf-1_S4, S4
*End Assembly
"""
CUBE_FACES = [(0, 2, 3, 1), (4, 5, 7, 6), (0, 1, 5, 4), (2, 6, 7, 3), (0, 4, 6, 2), (1, 3, 7, 5)]
CUBE = np.array([(x, y, z) for z in (0, 0.7) for y in (0, 0.7) for x in (0, 0.7)])
CUBE_TRIANGLES = np.array([part for a, b, c, d in CUBE_FACES for part in ((a, b, c), (a, c, d))])


def volume(shape, name=None):
    return cell_rule(shape.mesh, 2, shape.volumes[name] if name else None).weights.sum()


def area(shape, name):
    return facet_rule(shape.mesh, 2, shape.facets(name)).weights.sum()


def test_gmsh_2_has_overlapping_groups_and_quadrilaterals(write):
    shape = read_shape(write("a.msh", GMSH_2))
    assert shape.extent == ((0, 2), (0, 1))
    assert list(shape.surfaces) == ["hot_side", "surface_7"]
    assert [volume(shape, name) for name in (None, "copper", "left", "steel")] == pytest.approx([2, 1, 1, 1])
    assert shape.surface_points("hot_side")[1].tolist() == [[-1, 0]]


def test_gmsh_4(write):
    shape = read_shape(write("a.msh", GMSH_4))
    assert (volume(shape, "body"), area(shape, "base")) == pytest.approx((1, 3))


def test_abaqus_has_sets_surfaces_and_a_placed_instance(write):
    shape = read_shape(write("a.inp", ABAQUS))
    assert shape.extent == ((10, 11), (0, 1), (0, 3))
    assert (list(shape.volumes), set(shape.surfaces)) == (["Upper"], {"Foot", "Surf_1"})
    assert (volume(shape, "Upper"), area(shape, "Foot"), area(shape, "Surf_1")) == pytest.approx((2, 1, 3))
    assert shape.surface_points("Surf_1")[0][:, 0] == pytest.approx(11)


def test_a_hexahedron_of_second_order_keeps_its_curved_face(write):
    corners = np.array([(0, 0, 0), (1, 0, 0), (1, 1, 0), (0, 1, 0), (0, 0, 1), (1, 0, 1), (1, 1, 1), (0, 1, 1)])
    nodes = np.vstack([corners, corners[np.array(elements.KINDS["hexahedron"].edges)].mean(axis=1)])
    nodes[[12, 14], 2] += 0.15  # the top becomes the parabola z = 1 + 0.6 x (1 - x)
    lines = [f"{number}, {x}, {y}, {z}" for number, (x, y, z) in enumerate(nodes, 1)]
    text = "\n".join(["*NODE", *lines, "*ELEMENT, TYPE=C3D20R", ", ".join(map(str, [1, *range(1, 21)]))])
    shape = read_shape(write("a.inp", text))
    assert volume(shape) == pytest.approx(1.1)
    assert shape.extent[2] == pytest.approx((0, 1.15))
    assert shape.contains(np.array([[0.5, 0.3, 1.14], [0.1, 0.3, 1.14]])).tolist() == [True, False]


def test_a_saved_shape_needs_no_file(write):
    path = write("a.inp", ABAQUS)
    saved = json.loads(json.dumps(read_shape(path).saved()))
    path.unlink()
    assert area(Shape.restored(saved), "Surf_1") == pytest.approx(3)
    with pytest.raises(ShapeError, match="damaged"):
        Shape.restored(saved | {"cells": saved["cells"][:40]})


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.msh", GMSH_2[:-60], "cut short"),
        ("a.msh", "a shopping list", "not a Gmsh mesh"),
        ("a.msh", GMSH_2.replace("5 1 1 0", "5 -1 0.5 0"), "inside out"),
        ("a.msh", GMSH_2.replace("5 1 1 0", "5 0.5 0 0"), "flat"),
        ("a.msh", GMSH_2.replace("5 1 1 0", "5 1 1 1"), "only surface elements"),
        ("a.msh", GMSH_2.replace("5 1 1 0", "5 nan 1 0"), "finite"),
        ("a.msh", GMSH_2.replace("1 1 2 1 1 1 4", "1 1 2 1 1 1 6"), "'hot_side' is not made of"),
        (
            "a.msh",
            GMSH_2.replace("6\n1 0 0 0", "8\n1 0 0 0")
            .replace("$EndNodes", "7 1 0 0\n8 1 1 0\n$EndNodes")
            .replace("2 3 6 5", "7 3 6 8"),
            "touch without sharing",
        ),
        ("a.inp", ABAQUS.replace("21, 22, 23, 24\n*Nset", "21, 22, 23\n*Nset"), "line 17"),
        ("a.inp", ABAQUS.replace("21, 22, 23, 24\n*Nset", "21, 22, 23, 99\n*Nset"), "does not have"),
        ("a.inp", ABAQUS.replace("DC3D8", "B31"), "type B31"),
        ("a.inp", ABAQUS + "*Instance, name=Bar-2, part=Bar\n", "several instances"),
        ("a.step", "ISO-10303-21;\nHEADER;", "cut short"),
        ("a.obj", "", "must end in"),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)
def test_a_bad_file_is_refused_with_its_fault(write, name, text, message):
    with pytest.raises(ShapeError, match=message):
        read_shape(write(name, text))


def test_an_oversized_mesh_is_refused(write, monkeypatch):
    monkeypatch.setattr(elements, "MOST_CELLS", 10)
    with pytest.raises(ShapeError, match="12 elements, and the limit is 10"):
        read_shape(write("a.inp", ABAQUS))


def test_an_stl_file_gives_its_polyhedron_with_any_cavity(tmp_path):
    pytest.importorskip("netgen")
    points, triangles = np.vstack([CUBE, 0.2 + CUBE / 7]), np.vstack([CUBE_TRIANGLES, 8 + CUBE_TRIANGLES[:, ::-1]])
    meshio.write_points_cells(tmp_path / "a.stl", points, [("triangle", triangles)], binary=True)
    shape = read_shape(tmp_path / "a.stl")
    assert shape.extent == ((0, 0.7),) * 3
    assert volume(shape) == pytest.approx(0.7**3 - 0.1**3)
    meshio.write_points_cells(tmp_path / "a.stl", CUBE, [("triangle", CUBE_TRIANGLES[1:])], binary=False)
    with pytest.raises(ShapeError, match="is open near"):
        read_shape(tmp_path / "a.stl")


@pytest.mark.parametrize("unit", [".MILLI.", "$"])
def test_a_step_file_is_in_its_own_numbers(tmp_path, write, unit):
    occ = pytest.importorskip("netgen.occ")
    rod = occ.Cylinder((0, 0, 0), occ.X, 2, 5)
    rod.solids.name = "rod 1"
    rod.faces.Max(occ.X).name = "tip"
    rod.WriteStep(str(tmp_path / "a.step"))
    shape = read_shape(write("b.step", (tmp_path / "a.step").read_text().replace(".MILLI.", unit)))
    assert np.ravel(shape.extent) == pytest.approx([0, 5, -2, 2, -2, 2], abs=1e-8)
    assert (volume(shape, "rod_1"), area(shape, "tip")) == pytest.approx((20 * math.pi, 4 * math.pi), rel=1e-3)


def test_the_domain_of_a_mesh_has_its_surfaces_and_interfaces(write):
    problem = pdsl.Problem(
        mesh=write("a.msh", GMSH_2),
        domain={"t": [0, 3]},
        fields="T",
        equations="T_t = div(if(copper, 390, 15)*grad(T))",
        conditions=[
            "T(x, y, 0) = 0",
            "T = 1 on hot_side",
            "dn(T) = 0 on boundary where x > 0",
            "jump(T) = dn(T) on steel",
        ],
    )
    statement, random = problem.statement, np.random.default_rng(0)
    domain = domain_of(statement)
    measures = [domain.quadrature(relation)[1].sum() for relation in statement.relations]
    assert measures == pytest.approx([6, 2, 3, 15, 3])
    points = domain.sample(400, random, statement.conditions[2])
    assert np.mean(points["x"] == 2) == pytest.approx(0.2, abs=0.02)
    assert domain.normals("steel", domain.sample(3, random, statement.conditions[3])).tolist() == [[-1, 0]] * 3
    assert domain.contains({"x": [2, 2.01], "y": 0.5}).tolist() == [True, False]

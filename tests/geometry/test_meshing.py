"""Meshes have the volume and the surfaces that their inequalities say, however those are spelled."""

import itertools
import math
import os
import time

import meshio
import numpy as np
import pytest
from scipy.spatial import Delaunay

import pdsl
from pdsl.language.symbols import If

ngsolve = pytest.importorskip("ngsolve")

from pdsl.compiler.meshing import generation, labelled_mesh  # noqa: E402
from pdsl.geometry import isolation  # noqa: E402

SQUARE = {"x": [-1, 1], "y": [-1, 1]}
CUBE = SQUARE | {"z": [-1, 1]}
PI = math.pi


def meshed(k="1", conditions="u = 0 on boundary", **keys):
    problem = pdsl.Problem(fields="u", equations=f"div(({k})*grad(u)) = 1", conditions=conditions, **keys)
    return labelled_mesh(problem.statement)


def integral(labelled, function=1, **options):
    return ngsolve.Integrate(function, labelled.build(6, **options), order=12) * labelled.scale.prod()


def measure(labelled, sides):
    mesh = labelled.build(6)
    region = mesh.Boundaries("|".join(side.piece.name for side in sides))
    return ngsolve.Integrate(1, mesh, definedon=region, order=12) * labelled.scale[0] ** (mesh.dim - 1)


@pytest.mark.parametrize(
    ("domain", "region", "volume"),
    [
        ({"x": [0, 2]}, "abs(x - 1) > 0.25", 1.5),
        (SQUARE, "x < 0 or y < 0", 3),
        (SQUARE, "exp(-x^2 - y^2) < exp(-0.25)", 4 - PI / 4),
        (SQUARE, "abs(x) + abs(y) < 1", 2),
        (SQUARE, "x^2 - y^2 < 0 or x < -0.5", 2.75),
        (SQUARE, "x^2 + y^2 < 1 and abs(atan2(y, x)) < 2", 2),
        (SQUARE, "(mod(x, 1) - 0.5)^2 + (mod(y, 1) - 0.5)^2 > 0.04", 4 - 0.16 * PI),
        (SQUARE, "y > x^2 - 0.5", 7 / 3),
        (SQUARE, "sqrt(x^2 + y^2) < 0.7 + 0.2*cos(5*atan2(y, x))", 0.51 * PI),
        ({"x": [-1, 2], "y": [-1, 1]}, "x < 0 or x > 1 or abs(y) > 0.3*(sqrt(abs(x)) - x)", 5.9),
        ({"x": [1000, 1000.001], "y": [0, 0.001]}, "(x - 1000.0005)^2 + (y - 0.0005)^2 > 1e-8", 1e-6 - PI * 1e-8),
        (CUBE, "0.1^2 < x^2 + y^2 + z^2 < 1", 0.999 * 4 * PI / 3),
        (CUBE, "z < 0 or x^2 + y^2 < 0.25", 4 + PI / 4),
        (CUBE, "sqrt(x^2 + y^2) < (1 - z)/2", 2 * PI / 3),
        (CUBE, "(sqrt(x^2 + z^2) - 0.6)^2 + y^2 < 0.09", 0.108 * PI**2),
        (CUBE, "(x/0.9)^2 + (y/0.6)^2 + (z/0.4)^2 < 1", 0.288 * PI),
        (CUBE, "z < 0.3*sin(pi*x)", 4),
        (CUBE, "z < 0.3*(x*y + x^2)", 4.4),
        pytest.param(CUBE, "(x - 0.2*z)^2 + 2*y^2 < 0.1*(2 + z)", 0.2 * 2**0.5 * PI, marks=pytest.mark.long),
        pytest.param(CUBE, "x^4 + y^4 + z^4 < 0.5", 3.8542127, marks=pytest.mark.slow),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_region_has_its_volume(domain, region, volume):
    assert integral(meshed(domain=domain, region={"wall": region})) == pytest.approx(volume, rel=1e-5)


@pytest.mark.slow
def test_a_ball_that_is_centred_on_anothers_pole_is_meshed():
    region = {"wall": "(x - 0.5)^2 + (y + 0.5)^2 + z^2 < 0.25"}
    labelled = meshed("if((x - 0.5)^2 + (y + 0.5)^2 + (z - 0.5)^2 < 0.25^2, 2, 1)", domain=CUBE, region=region)
    volumes = sorted(8 * volume for volume in ngsolve.Integrate(1, labelled.build(5), order=10, region_wise=True))
    lens = PI * 0.25**3 * (2 / 3 - 0.25 / 2)
    assert volumes == pytest.approx([lens, PI / 6 - lens], rel=1e-4)


GYROID = "sin(pi*x)*cos(pi*y) + sin(pi*y)*cos(pi*z) + sin(pi*z)*cos(pi*x)"


@pytest.mark.slow
def test_a_periodic_gyroid_has_half_the_volume_and_its_known_area():
    conditions = ["u = 0 on wall", "dn(u) = 0 on box"]
    labelled = meshed("1", conditions, domain=CUBE, region={"wall": f"{GYROID} > 0"}, periodic=["x", "y"])
    assert integral(labelled) == pytest.approx(4, rel=1e-6)
    assert measure(labelled, labelled.sides("wall", {})) == pytest.approx(4 * 3.0917, rel=1e-4)
    assert len(labelled.build(1).GetPeriodicNodePairs(ngsolve.VERTEX)) > 10
    graded = labelled.build(4, layers=3)
    faces = graded.Boundaries("|".join(side.piece.name for side in labelled.sides("box", {})))
    assert ngsolve.Integrate((ngsolve.z * (1 - ngsolve.z)) ** 2, graded, definedon=faces) < 1e-26


def test_each_material_is_one_subdomain_with_its_coefficient():
    labelled = meshed("if(abs(x) < 0.3 and abs(y) < 0.2, 5, if(y > 0.9999, 7, 1))", domain=SQUARE)
    term = labelled.statement.equations[0].residual
    sizes = ngsolve.Integrate(1, labelled.build(1), region_wise=True)
    assert sorted(size * 4 for size in sizes) == pytest.approx([2e-4, 0.24, 3.76 - 2e-4])
    forms = {labelled.settled(term, own) for own in labelled.subdomains}
    assert len(forms) == 3 and not any(form.has(If) for form in forms)


def test_conditions_hold_on_their_own_pieces_and_normals_leave_the_part():
    labelled = meshed(
        "if(core, 2, 1)",
        ["u = 0 on rim where x < 0", "dn(u) = 0 on rim where x >= 0", "jump(u) = dn(u) on core"],
        domain=SQUARE,
        region={"rim": "x^2 + y^2 < 1"},
        define={"core": "x^2 + y^2 > 0.25"},
    )
    sides = [labelled.pieces_of(relation) for relation in labelled.statement.conditions]
    assert [measure(labelled, own) for own in sides] == pytest.approx([PI, PI, PI], rel=1e-6)
    mesh = labelled.build(6)
    radial = ngsolve.specialcf.normal(2) * ngsolve.CF((ngsolve.x - 0.5, ngsolve.y - 0.5))
    flows = [
        sum(s.sign * ngsolve.Integrate(radial, mesh, definedon=mesh.Boundaries(s.piece.name)) for s in own)
        for own in sides
    ]
    assert flows == pytest.approx([PI / 4, PI / 4, -PI / 8], rel=1e-3)
    assert sorted((2 * labelled.singular_points - 1).round(9).tolist()) == [[0, -1], [0, 1]]


def test_periodic_faces_match_though_a_material_meets_them_at_different_heights():
    mesh = meshed("if(y > 0.5 + 0.1*x, 2, 1)", domain=SQUARE, periodic="x").build(1)
    pairs = np.array(
        [[mesh.vertices[end].point for end in ends] for ends, _ in mesh.GetPeriodicNodePairs(ngsolve.VERTEX)]
    )
    assert np.abs(pairs[:, 1] - pairs[:, 0]) == pytest.approx(np.tile([1, 0], (len(pairs), 1)))
    assert {0.7, 0.8} <= set(pairs[:, 0, 1].round(9))


def test_a_narrow_spot_gets_elements_of_its_size():
    spot = ngsolve.exp(-((2 * ngsolve.x - 1.3) ** 2 + (2 * ngsolve.y - 1) ** 2) / 1e-6)
    labelled = meshed("1 + exp(-((x - 0.3)^2 + y^2)/1e-6)", domain=SQUARE)
    assert integral(labelled, spot) == pytest.approx(PI * 1e-6, rel=1e-2)


def test_a_curved_mesh_from_a_file_is_cut_by_planes_and_stays_curved_when_refined(tmp_path):
    points = [(0, 0, 0), (1, 0, 0), (0, 1, 0), (0.5, 0, 0), (0.6, 0.6, 0), (0, 0.5, 0)]
    meshio.write_points_cells(tmp_path / "a.msh", points, [("triangle6", [range(6)])], file_format="gmsh22")
    conditions = ["u = 0 on boundary where y <= 0 and x < 0.3", "dn(u) = 0 on boundary where y > 0 or x >= 0.3"]
    labelled = meshed("if(x + y > 0.5, 2, 1)", conditions, mesh=tmp_path / "a.msh")
    assert integral(labelled, refine=lambda mesh: mesh.Refine()) == pytest.approx(0.5 + 2 / 15)
    assert measure(labelled, labelled.pieces_of(labelled.statement.conditions[0])) == pytest.approx(0.3)
    assert min(ngsolve.Integrate(1, labelled.build(2), region_wise=True)) == pytest.approx(0.125)


@pytest.mark.parametrize(
    ("domain", "region", "message"),
    [
        (CUBE, "(x - 0.1)^2 + 2*y^2 > 3*z^2 + x*y*z^2", "comes to a point"),
        (SQUARE, "x^2 + y^2 > 1e-14", "detail below"),
        (SQUARE, "abs(x) > 1e-7 or y > 0", "too thin"),
    ],
)
def test_a_shape_that_cannot_be_built_is_refused(domain, region, message):
    with pytest.raises(pdsl.ProblemError, match=message):
        meshed(domain=domain, region={"wall": region})


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no child process")
def test_a_mesher_that_crashes_or_hangs_ends_in_an_error(monkeypatch):
    with pytest.raises(isolation.MeshingFailure, match="crashed"):
        isolation.isolated_mesh(lambda: os._exit(1))

    def spin():
        while True:
            time.process_time()

    def past_the_deadline():
        raise TimeoutError

    with pytest.raises(TimeoutError):
        isolation.isolated_mesh(spin, past_the_deadline)
    monkeypatch.setattr(isolation, "_MOST_SECONDS", 1)
    monkeypatch.setattr(isolation, "_STALL_SECONDS", math.inf)
    with pytest.raises(isolation.MeshingFailure, match="did not finish"):
        isolation.isolated_mesh(spin)


def test_a_region_that_ends_on_the_box_is_meshed_at_the_first_attempt(monkeypatch):
    monkeypatch.setattr(generation, "_ATTEMPTS", generation._ATTEMPTS[:1])
    labelled = meshed(domain=SQUARE, region={"wall": "abs(y) < 1 and x^2 + y^2 > 0.25"})
    assert integral(labelled) == pytest.approx(4 - PI / 4, rel=1e-5)


@pytest.mark.parametrize("source", ["delta(x - 0.1)*delta(y)*delta(z)", "delta(x - 0.1)*delta(y)"])
def test_the_mesh_is_graded_toward_a_source_in_space_and_not_cut_by_its_planes(source):
    problem = pdsl.Problem(domain=CUBE, fields="u", equations=f"laplace(u) + {source} = 0", conditions="u = 0 on box")
    labelled = labelled_mesh(problem.statement, 0.6)
    assert len(labelled.subdomains) == 1
    assert np.unique((2 * labelled.singular_points[:, :2] - 1).round(9) + 0, axis=0).tolist() == [[0.1, 0]]
    assert labelled.build(1, layers=2).ne > labelled.build(1).ne


@pytest.mark.parametrize("seed", range(2))
def test_a_files_tetrahedra_are_graded_whatever_edges_are_singular(tmp_path, seed):
    random = np.random.default_rng(seed)
    points = np.vstack([list(itertools.product([0, 1], repeat=3)), random.random((4, 3))])
    cells = Delaunay(points).simplices
    tags = [1 + (random.random(len(cells)) < 0.4)]
    data = {"gmsh:physical": tags, "gmsh:geometrical": tags}
    meshio.write(tmp_path / "a.msh", meshio.Mesh(points, [("tetra", cells)], cell_data=data), "gmsh22")
    labelled = meshed("if(volume_1, 2, 1)*if(x < 0.4, 3, 1)", mesh=tmp_path / "a.msh")
    volumes = np.array(ngsolve.Integrate(1, labelled.build(1, layers=2), element_wise=True))
    assert len(volumes) > 5 * labelled.build(1).ne
    assert volumes.min() > 0 and volumes.sum() == pytest.approx(1)

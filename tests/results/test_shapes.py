"""Readings on shapes, from fields on a mesh and from fields that know of no mesh."""

import subprocess
import sys
from dataclasses import replace
from math import e, pi, sqrt

import meshio
import numpy as np
import pytest

import pdsl
from pdsl.results.measure import differences
from tests.results.conftest import interpolant
from tests.results.meshes import disc, meshed, occ, rectangle, solution_on

PLATE = {
    "domain": {"x": [-1, 1], "y": [-1, 1], "t": [0, 1]},
    "region": {"hole": "x^2 + y^2 > 0.25"},
    "define": {"left": "x < 0.7"},
}
BOWL = {"u": "(x^2 + y^2)*exp(-t)"}
AREA = 4 - pi / 4
HEAT = 8 / 3 - pi / 32


@pytest.fixture(scope="module")
def on_mesh():
    return solution_on(meshed(rectangle(-1, -1, 2, 2) - disc(0.5), 2, 0.4, 6).mesh, 6, BOWL, **PLATE)


@pytest.fixture(scope="module")
def on_grid(known):
    return known(formulas=BOWL, **PLATE)


@pytest.fixture(scope="module")
def lined():
    """A disc of another material in a disc. T jumps by 1 between them, and k*dn(T) is 2 on both sides."""
    mesh = meshed(occ.Glue([disc(1) - disc(0.5), disc(0.5)]), 2, 0.4, 3).mesh
    return solution_on(
        mesh,
        7,
        {"T": ["2*(x^2 + y^2) + 0.75", "x^2 + y^2"]},
        domain={"x": [-1, 1], "y": [-1, 1]},
        region={"rim": "x^2 + y^2 < 1"},
        define={"liner": "x^2 + y^2 < 0.25", "k": "if(liner, 2, 1)"},
        equations="k*T = 0",
    )


def check(reading, right, within):
    assert abs(reading.value - right) <= min(within, reading.error + 1e-14)
    assert reading.error <= 100 * within


@pytest.mark.parametrize("kind", ["on_mesh", "on_grid"])
@pytest.mark.parametrize(
    ("text", "right"),
    [
        ("integral(u)", HEAT),
        ("integral(1 where x > 0.1 and y > 0.6)", 0.36),
        ("integral(dn(u) on hole)", -pi),
        ("integral(dn(u) on boundary)", 4 * AREA),
        ("integral(u*normal[x] on box where x >= 1)", 8 / 3),
        ("integral(1 on boundary where x^2 + y^2 <= 0.25)", pi),
        ("integral(1 on boundary where x^2 + y^2 > 0.25)", 8),
        ("integral(1 on hole where x > 0.25)", pi / 3),
        ("integral(dn(u) on left)", 2.8),
        ("integral(u(0, y, t), y, -1, 1)", 7 / 12),
        ("integral(u(1, y, t), y, 0, 0.5)", 13 / 24),
    ],
)
def test_integrals_over_parts_and_surfaces(request, kind, text, right):
    check(request.getfixturevalue(kind)[text].read(t=0), right, 2e-6)


def test_a_spot_within_one_cell_is_found(on_mesh):
    check(on_mesh["integral(1 where (x - 0.7)^2 + (y - 0.3)^2 < 1e-4)"].read(), pi * 1e-4, 1e-8)


def test_a_level_of_the_field_bounds_an_integral(on_mesh):
    check(on_mesh["integral(if(u < 0.64, 1, 0))"].read(t=0), 0.39 * pi, 1e-6)


def test_means_leave_out_the_hole(on_mesh):
    check(on_mesh["u"].mean(t=1), HEAT / AREA / e, 1e-6)
    check(on_mesh["u"].mean(x=0, t=0), 7 / 12, 1e-6)


def test_values_on_the_boundary_and_at_fixed_places(on_mesh):
    check(on_mesh["u_x"].read(x=0.3, y=0.4, t=1), 0.6 / e, 1e-5)
    check(on_mesh["u(0.3, 0.4, t) - u(1, 1, t)"].read(t=0), -1.75, 1e-6)
    assert np.isnan(on_mesh["u"](x=0.29, y=0.4, t=0))


def test_extremes_are_found_on_a_curved_edge_and_in_time(on_mesh):
    peak = on_mesh["(3*x + 4*y)/u*t*(1 - t)*exp(-t)"].max()
    check(peak, 2.5, 1e-5)
    assert peak.at == pytest.approx({"x": 0.3, "y": 0.4, "t": 0.5}, abs=1e-3)
    check(on_mesh["u"].min(y=0.3, t=0), 0.25, 1e-6)


def test_a_crossing_is_found_beyond_a_hole(on_mesh):
    found = on_mesh["u"].crossings(0.5, y=0.1, t=0)
    assert [reading.value for reading in found] == pytest.approx([-0.7, 0.7], abs=1e-6)


def test_a_point_on_an_interface_is_read_from_one_material(lined):
    circle = np.exp(1j * np.linspace(0, 6, 60))
    for radius, temperature in ((0.5 - 1e-9, 0.25), (0.5 + 1e-9, 1.25)):
        at = {"x": radius * circle.real, "y": radius * circle.imag}
        assert lined["T"](**at) == pytest.approx(temperature)
        assert lined["k*norm(grad(T))"](**at) == pytest.approx(2)


def test_integrals_on_an_interface_look_from_inside(lined):
    check(lined["integral(k*dn(T) on liner)"].read(), 2 * pi, 1e-3)
    check(lined["integral(jump(T) on liner)"].read(), pi, 1e-3)
    check(lined["integral(k where liner)"].read(), pi / 2, 1e-3)


def test_a_peak_on_one_side_of_an_interface_is_that_sides(lined):
    check(lined["if(liner, T, 0)"].max(), 0.25, 1e-3)


def test_integrals_about_an_axis_make_the_full_turn():
    ball = solution_on(
        meshed(disc(1) * rectangle(0, -1, 1, 2), 2, 0.5, 6).mesh,
        6,
        {"u": "r^2 + z^2"},
        domain={"r": [0, 1], "z": [-1, 1]},
        coordinates="cylindrical",
        region={"skin": "r^2 + z^2 < 1"},
    )
    check(ball["integral(u)"].read(), 4 * pi / 5, 1e-5)
    check(ball["integral(dn(u) on boundary)"].read(), 8 * pi, 1e-4)
    check(ball["laplace(u)"].read(r=0, z=0.2), 6, 1e-3)


@pytest.mark.slow
def test_surfaces_and_sections_of_a_solid():
    mesh = meshed(occ.Box((0, 0, 0), (1, 1, 1)) - occ.Sphere((0.5, 0.5, 0.5), 0.3), 3, 0.4, 4).mesh
    void = "(x - 0.5)^2 + (y - 0.5)^2 + (z - 0.5)^2 > 0.09"
    cube = solution_on(mesh, 5, {"u": "x"}, domain=dict.fromkeys("xyz", (0, 1)), region={"void": void})
    check(cube["integral(1 on void)"].read(), 0.36 * pi, 1e-4)
    check(cube["integral(dn(u) on box where x <= 0)"].read(), -1, 1e-7)
    check(cube["integral(integral(u, y, 0, 1), z, 0, 1)"].read(x=0.5), 0.5 * (1 - 0.09 * pi), 1e-4)
    check(cube["integral(u, x, 0, 1)"].read(y=0.5, z=0.5), 0.2, 1e-6)


def test_the_error_measure_is_the_rms_over_the_real_shape(on_mesh, on_grid):
    other = meshed(rectangle(-1, -1, 2, 2) - disc(0.5), 2, 0.7, 4).mesh
    tilted = solution_on(other, 4, {"u": BOWL["u"] + " + 0.01*x"}, **PLATE)
    for fields in (on_mesh.fields, on_grid.fields):
        errors, scales = differences(on_mesh.statement, fields, tilted.fields)
        assert errors["u"] * scales["u"] == pytest.approx(0.01 * sqrt(HEAT / 2 / AREA), rel=0.03)


def test_a_saved_solution_reads_the_same(lined, tmp_path):
    lined.save(tmp_path / "lined.nc")
    text = "integral(jump(T) on liner)"
    assert pdsl.load(tmp_path / "lined.nc")[text].read() == lined[text].read()


def test_a_mesh_file_bounds_values_sections_and_means_and_is_saved(tmp_path):
    points = [[0, 0, 0], [2, 0, 0], [0, 2, 0]]
    meshio.write(tmp_path / "wedge.msh", meshio.Mesh(points, [("triangle", [[0, 1, 2]])]), "gmsh22", binary=False)
    keys = {"mesh": str(tmp_path / "wedge.msh")}
    statement = pdsl.Problem(fields="u", equations="u = 0", **keys).statement
    on_mesh = solution_on(statement.mesh.mesh, 3, {"u": "x + y"}, **keys)
    on_mesh.save(tmp_path / "wedge.nc")
    (tmp_path / "wedge.msh").unlink()
    on_grid = {"u": interpolant(statement, "u", "x + y", {})}
    for solution in (pdsl.load(tmp_path / "wedge.nc"), replace(on_mesh, fields=on_grid, companion=on_grid)):
        assert np.isnan(solution["u"](x=1.5, y=0.6))
        assert solution["u"].mean(x=1).value == pytest.approx(1.5)
        assert solution["integral(u)"]() == pytest.approx(8 / 3)
        assert solution["integral(dn(u) on boundary where x > 0 and y > 0)"]() == pytest.approx(4)
        assert solution["u*x*y"].max().value == pytest.approx(2, rel=1e-3)


@pytest.mark.slow
def test_a_saved_solution_opens_without_ngsolve(lined, tmp_path):
    lined.save(tmp_path / "lined.nc")
    code = "import sys, pdsl; sys.modules['ngsolve'] = None; print(pdsl.load(sys.argv[1])['T'](x=0.1, y=0.2))"
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path / "lined.nc"])
    assert float(printed) == pytest.approx(0.05)

"""Pictures of shapes, and files for ParaView as VTK itself reads them."""

from math import pi
from xml.etree import ElementTree

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

import pdsl
from tests.results.meshes import disc, meshed, occ, rectangle, solution_on

RING = {"domain": {"x": [-1, 1], "y": [-1, 1], "t": [0, 2]}, "region": {"wall": "0.25 < x^2 + y^2 < 1"}}


@pytest.fixture(scope="module")
def vortex():
    """It has the equations of a flow, which is all that pictures and files go by."""
    return solution_on(
        meshed(disc(1) - disc(0.5), 2, 0.5, 4).mesh,
        4,
        {"u": "-y*t", "v": "x*t", "p": "x"},
        equations=["u = p_x + p", "v = p_y", "u_x + v_y = 0"],
        define={"G": "grad([u, v])", "spin": "v_x - u_y", "wall_force": "p*normal", "two": "2"},
        **RING,
    )


@pytest.fixture(scope="module")
def beam():
    return solution_on(
        meshed(rectangle(0, 0, 10, 1), 2, 1, 1).mesh,
        3,
        {"u": "0", "v": "-1e-4*x^2"},
        domain={"x": [0, 10], "y": [0, 1]},
        define={"U": "[u, v]"},
        equations="div(sym(grad(U))) = 0",
        conditions="U = 0 on boundary",
    )


@pytest.fixture(scope="module")
def pipe():
    mesh = meshed(occ.Cylinder((0, 0, 0), occ.Z, 1, 3) - occ.Cylinder((0, 0, 0), occ.Z, 0.5, 3), 3, 2, 3).mesh
    domain = {"x": [-1, 1], "y": [-1, 1], "z": [0, 3]}
    return solution_on(mesh, 4, {"T": "z"}, domain=domain, region=RING["region"])


def read_vtk(path):
    """The points, the arrays, and the area or volume as VTK finds it."""
    pytest.importorskip("vtkmodules")
    from vtkmodules.util.numpy_support import vtk_to_numpy
    from vtkmodules.vtkFiltersVerdict import vtkCellSizeFilter
    from vtkmodules.vtkIOLegacy import vtkUnstructuredGridReader
    from vtkmodules.vtkIOXML import vtkXMLUnstructuredGridReader

    reader = vtkXMLUnstructuredGridReader() if path.suffix == ".vtu" else vtkUnstructuredGridReader()
    reader.SetFileName(str(path))
    sizes = vtkCellSizeFilter()
    sizes.SetInputConnection(reader.GetOutputPort())
    sizes.Update()
    grid = sizes.GetOutput()
    data = grid.GetPointData()
    arrays = {data.GetArrayName(k): vtk_to_numpy(data.GetArray(k)) for k in range(data.GetNumberOfArrays())}
    measure = sum(vtk_to_numpy(grid.GetCellData().GetArray(name)).sum() for name in ("Area", "Volume"))
    return vtk_to_numpy(grid.GetPoints().GetData()), arrays, measure


def test_a_series_holds_vectors_and_definitions_at_each_time(vortex, tmp_path):
    vortex.save(tmp_path / "flow.pvd", "if(p < 0, 1, 2)", t=[0, 0.5, 2])
    steps = ElementTree.parse(tmp_path / "flow.pvd").findall("Collection/DataSet")
    assert [float(step.get("timestep")) for step in steps] == [0, 0.5, 2]
    points, arrays, area = read_vtk(tmp_path / steps[1].get("file"))
    x, y, z = points.T
    assert set(arrays) == {"u", "v", "p", "G", "spin", "velocity", "if(p < 0, 1, 2)"}
    assert area == pytest.approx(0.75 * pi, rel=1e-3)
    assert_allclose(arrays["velocity"], 0.5 * np.column_stack([-y, x, z]), atol=1e-12)
    assert_allclose(arrays["G"], np.tile([0, -0.5, 0, 0.5, 0, 0, 0, 0, 0], (len(x), 1)), atol=1e-10)


@pytest.mark.parametrize("suffix", [".vtu", ".vtk"])
def test_a_solid_keeps_its_curved_surface(pipe, tmp_path, suffix):
    pipe.save(tmp_path / f"pipe{suffix}", "2 * T")
    points, arrays, volume = read_vtk(tmp_path / f"pipe{suffix}")
    assert volume == pytest.approx(2.25 * pi, rel=5e-3)
    assert_allclose(arrays["2 * T" if suffix == ".vtu" else "2*T"], 2 * points[:, 2], atol=1e-11)


def test_a_slice_and_a_field_without_a_mesh_follow_the_boundary_too(pipe, plate, tmp_path):
    pipe.save(tmp_path / "slice.vtu", z=1)
    plate.save(tmp_path / "plate.vtu")
    assert read_vtk(tmp_path / "slice.vtu")[2] == pytest.approx(0.75 * pi, rel=1e-3)
    assert read_vtk(tmp_path / "plate.vtu")[2] == pytest.approx(4 - pi / 4, rel=1e-4)


def test_a_polar_vector_is_written_along_the_files_axes(known, tmp_path):
    domain = {"r": [1, 2], "theta": [0, 3]}
    known(domain, {"u": "r*sin(theta)"}, coordinates="cylindrical").save(tmp_path / "fan.vtu", "grad(u)")
    slopes = read_vtk(tmp_path / "fan.vtu")[1]["grad(u)"]
    assert_allclose(slopes, np.tile([0, 1, 0], (len(slopes), 1)), atol=1e-9)


def test_a_series_is_refused_if_a_file_has_its_folders_name(vortex, tmp_path):
    (tmp_path / "flow").touch()
    with pytest.raises(pdsl.ProblemError, match="no folder"):
        vortex.save(tmp_path / "flow.pvd")


def test_a_table_leaves_out_the_holes(vortex, tmp_path):
    vortex.save(tmp_path / "line.csv", "spin", x=[0, 0.75], y=0, t=1)
    header, row = (tmp_path / "line.csv").read_text().splitlines()
    assert header == "x,y,t,u,v,p,spin"
    assert_allclose(np.array(row.split(","), float), [0.75, 0, 1, 0, 0.75, 0.75, 2], atol=1e-10)


def test_a_long_shape_keeps_its_proportions_and_is_drawn_bent(beam):
    plots = [axes for axes in beam.plot().axes if axes.get_xlabel() == "x"]
    assert [axes.get_aspect() for axes in plots] == [1, 1, 1]
    assert plots[-1].get_title() == "displacements × 80"
    assert beam["u_x"].plot_deformed(scale=300).axes[0].get_ylim()[0] == pytest.approx(-3.1)


def test_a_flow_gets_streamlines_that_circle(vortex):
    plot = vortex.plot_vector("[u, v]", t=1).axes[0]
    lines = [line for level in plot.collections[2].allsegs for line in level]
    assert len(lines) > 3 and all((line[0] == line[-1]).all() for line in lines)
    assert all(np.linalg.det([arrow.xyann, arrow.xy]) > 0 for arrow in plot.texts) and plot.texts
    assert max(np.ptp(np.hypot(*line.T)) for line in lines) < 0.03


def test_a_flow_from_a_source_has_no_stream_function_and_is_traced():
    fields = {"u": "x/(x^2 + y^2)", "v": "y/(x^2 + y^2)", "p": "x"}
    mesh = meshed(disc(1) - disc(0.5), 2, 0.5, 4).mesh
    source = solution_on(mesh, 4, fields, equations=["u = p_x + p", "v = p_y", "u_x + v_y = 0"], **RING)
    lines = source.plot_vector("[u, v]", t=1).axes[0].collections[2].get_segments()
    assert len(lines) > 3 and max(abs(np.linalg.det(line[[0, -1]])) for line in lines) < 0.01


def test_any_other_vector_gets_arrows(vortex):
    arrows = vortex.plot_vector("grad(p)", t=1).axes[0].collections[-1]
    assert arrows.U.min() > 0 and np.abs(arrows.V).max() < 1e-9


def test_the_mesh_is_drawn_with_its_curved_edges(vortex):
    radii = np.hypot(*np.concatenate(vortex.plot_mesh().axes[0].collections[-1].get_segments()).T)
    assert (radii.min(), radii.max()) == pytest.approx((0.5, 1), abs=1e-3)


def test_a_solid_is_drawn_by_its_surface(pipe):
    surface = pipe.plot().axes[0]
    assert surface.name == "3d"
    assert surface.get_box_aspect() / surface.get_box_aspect()[0] == pytest.approx([1, 1, 1.5], rel=1e-2)


def test_a_shape_is_animated(vortex, tmp_path):
    vortex["u"].animate(tmp_path / "u.gif", frames=3)
    with Image.open(tmp_path / "u.gif") as image:
        assert image.n_frames == 3


@pytest.mark.parametrize(
    ("draw", "words"),
    [
        (lambda rod: rod.plot_mesh(), "no mesh"),
        (lambda rod: rod.plot_deformed(), "no deformed shape"),
        (lambda rod: rod.plot_vector("T"), "not a vector"),
    ],
)
def test_what_cannot_be_drawn_is_explained(rod, draw, words):
    with pytest.raises(pdsl.ProblemError, match=words):
        draw(rod)

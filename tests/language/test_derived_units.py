"""The units of derived readings, and of the arrays in a VTK file."""

import meshio
import pytest

from pdsl import Problem
from pdsl.language.derived_units import unit_label

SLAB = {
    "units": {"x": "m", "y": "m", "T": "degC"},
    "domain": {"x": [0, 1], "y": [0, 1]},
    "fields": "T",
    "parameters": {"k": "3 W/(m*K)", "bare": 2},
    "define": {"q": "-k*grad(T)"},
    "equations": "div(q) = 0",
    "conditions": "T = 10*x on boundary",
}


@pytest.mark.parametrize(
    ("text", "unit"),
    [
        ("q[x]", "W/m^2"),
        ("T_xx", "K/m^2"),
        ("T(1, 0.5)", "degC"),
        ("T(1, 0.5) - T(0, 0.5)", "K"),
        ("integral(k*dn(T) on boundary)", "W/m"),
        ("integral(k*T_xx)", "W/m"),
        ("x/y", ""),
        ("1.8*T + 32", ""),
        ("bare*T_x", ""),
        ("|q|", ""),
    ],
)
def test_a_unit_follows_from_the_names(text, unit):
    assert unit_label(Problem(**SLAB).statement, text) == unit


def test_a_surface_that_turns_about_the_axis_is_an_area():
    keys = {"units": {"r": "mm", "u": "N/mm^2"}, "domain": {"r": [1, 2]}, "coordinates": "spherical", "fields": "u"}
    ball = Problem(**keys, equations="laplace(u) = 0", conditions=["u(1) = 1", "u(2) = 0"])
    assert unit_label(ball.statement, "integral(u on boundary)") == "N"


def test_readings_and_vtk_files_carry_units(tmp_path):
    solution = Problem(**SLAB).solve("fd")
    assert solution["k*T_x"].read(x=0.5, y=0.5).unit == "W/m^2" and solution["T"].crossing(5, y=0.5).unit == "m"
    solution.save(tmp_path / "slab.vtu")
    arrays = meshio.read(tmp_path / "slab.vtu").point_data
    assert arrays["T (degC)"] == pytest.approx(10 * arrays["x (m)"], abs=1e-6) and "q (W/m^2)" in arrays

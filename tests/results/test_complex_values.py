"""Readings, pictures and files of a complex field."""

import numpy as np
import pytest
from pytest import approx

from pdsl import Problem, ProblemError
from pdsl.results.plots.views import View


@pytest.fixture(scope="module")
def wave():
    """It is x*exp(4ix), whose phase goes round once, and has no meaning at x = 0."""
    equation = "h' = 4j*h + exp(4j*x)"
    return Problem(domain={"x": [0, 2]}, fields="h", equations=equation, conditions="h(0) = 0").solve(tol=1e-6)


def test_readings_are_complex(wave):
    reading = wave["h"].read(x=1)
    assert abs(complex(reading) - np.exp(4j)) <= 3 * reading.error < 1e-5
    assert repr(reading).startswith("-0.6536") and "j ± " in repr(reading)
    assert wave["h*exp(-4j*x)"].mean().value == approx(1)
    with pytest.raises(ProblemError, match=r"abs\(h\)"):
        wave["h"].max()


def test_pictures_show_the_magnitude_and_the_phase(wave):
    assert [plot.get_ylabel() for plot in wave.plot().axes] == ["abs(h)", "arg(h)"]
    phases = View(wave["arg(h)"], {}).values({"x": np.array([0, 0.5, 1])})
    assert phases == approx([np.nan, 2, 4 - 2 * np.pi], abs=1e-5, nan_ok=True)


def test_files_hold_both_parts(wave, tmp_path):
    assert wave.to_xarray(x=[1]).h.values == approx([np.exp(4j)], abs=1e-5)
    wave.save(tmp_path / "h.csv", "2*h", x=[1])
    header, row = (tmp_path / "h.csv").read_text().splitlines()
    assert header == "x,re(h),im(h),re(2*h),im(2*h)"
    assert [*map(float, row.split(","))] == approx([1, np.cos(4), np.sin(4), 2 * np.cos(4), 2 * np.sin(4)], abs=1e-5)

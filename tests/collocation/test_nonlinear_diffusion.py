"""Diffusivities that depend strongly on the solution, tested by what a given inflow must store."""

import pytest

from pdsl import Problem


@pytest.mark.parametrize(("coordinates", "dimensions"), [("cylindrical", 2), ("spherical", 3)])
def test_the_axis_is_not_taken_for_a_hidden_peak(coordinates, dimensions):
    solution = Problem(
        domain={"r": [0, 5e-6], "t": [0, 1800]},
        coordinates=coordinates,
        fields="c",
        define={"D": "1e-14*10^(-3*(c/5e4 - 0.3)^2)"},
        equations="c_t = div(D*grad(c))",
        conditions=["c(r, 0) = 1.5e4", "D*c_r(5e-6, t) = 1.6e-5"],
    ).solve("fd", max_seconds=60)
    assert solution["c"].mean(t=1800).value == pytest.approx(1.5e4 + dimensions / 5e-6 * 1.6e-5 * 1800, rel=1e-4)


@pytest.mark.slow
def test_sudden_rain_on_dry_soil():
    """Richards' equation with Gardner's conductivity, over a floor that holds all the water."""
    solution = Problem(
        domain={"z": [0, 3], "t": [0, 48]},
        fields="h",
        define={"K": "0.02*exp(4*h)"},
        equations="1.2*exp(4*h)*h_t = diff(K*(h_z - 1), z)",
        conditions=["h(z, 0) = -1.5", "K*(1 - h_z(0, t)) = 0.01", "h_z(3, t) = 1"],
    ).solve("fd")
    assert solution["integral(0.3*(exp(4*h) - exp(-6)), z, 0, 3)"](t=48) == pytest.approx(0.48, rel=1e-3)

import numpy as np
import pytest
from numpy import inf, pi, sqrt
from pytest import approx

import pdsl

SQUARE = {"x": [0, 1], "y": [0, 1]}


@pytest.fixture(scope="module")
def ramp(known):
    return known({"t": [0, 1]}, {"u": "t"}, gap="1e-12")


@pytest.fixture(scope="module")
def saddle(known):
    return known(SQUARE, {"u": "x*y"})


@pytest.mark.parametrize(
    ("text", "level", "expected"),
    [
        ("cos(1e4*u)", 0, (np.arange(3183) + 0.5) * pi / 1e4),
        ("exp(-1e12*(u - 0.3)^2)", np.exp(-1), [0.3 - 1e-6, 0.3 + 1e-6]),
        ("(u - 0.3)^2", 1e-10, [0.3 - 1e-5, 0.3 + 1e-5]),
        ("tan(10*u)", 1, (np.arange(3) + 0.25) * pi / 10),
        ("1/(u - 0.3)", 0, []),
        ("log(abs(u - 0.3))*sign(u - 0.3)", 0, []),
        ("if(u > 0.3, 1, 0)", 0.5, [0.3]),
        ("sqrt(u - 0.5)", 0.001, [0.500001]),
        ("sin(u)^2 + cos(t)^2", 1, []),
        ("integral(u, t, 0, t)", 0.125, [0.5]),
    ],
)
def test_every_crossing_is_found_and_no_pole(ramp, text, level, expected):
    assert [found.value for found in ramp[text].crossings(level)] == approx(expected, abs=1e-10)


def test_a_pole_at_the_origin_is_no_crossing(known):
    solution = known({"x": [-1, 1]}, {"u": "x"})
    assert solution["1/x"].crossings(0) == solution["1/u"].crossings(0) == []
    with pytest.raises(pdsl.ProblemError, match="diverges"):
        solution["integral(1/u, x, -1, 1)"]()


def test_a_crossing_by_a_jump_has_the_error_of_the_jumps_place(known):
    solution = known({"t": [0, 1]}, {"u": "t"})
    assert solution["if(u > 0.3, 1, 0)"].crossing(0.5).error == approx(1e-6, rel=0.15)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("u + 2*exp(-1e12*(u - 0.3)^2)", 2.3),
        ("if(abs(u - 0.3) < 1e-7, 5, u)", 5),
        ("sin(t - 0.3)/(t - 0.3)", 1),
        ("1/(t + 1e-9)", 1e9),
        ("1/(u - 0.3)", inf),
        ("tan(10*u)", inf),
        ("-log(abs(u - 0.3))", inf),
    ],
)
def test_a_spike_is_the_maximum_and_a_pole_is_infinite(ramp, text, expected):
    assert ramp[text].max().value == approx(expected, rel=1e-9)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("u + 2*exp(-1e10*((x - 0.3)^2 + (y - 0.41)^2))", 2.123), ("1/(u - 0.3)", inf), ("abs(u - x*y)", 0)],
)
def test_maxima_over_a_plane(saddle, text, expected):
    peak = saddle[text].max()
    assert peak.value == approx(expected, abs=1e-8)
    assert peak.error == approx(1e-6 if expected < inf else inf, rel=0.3)


def test_a_maximum_may_run_along_the_edge_of_a_hole(plate):
    peak = plate["u + y^2"].max()
    assert (peak.value, peak.error) == approx((1.75, 1e-6), rel=1e-3)


def test_the_axis_of_a_ball_is_no_pole(known):
    ball = known({"r": [0, 1]}, {"T": "cos(r)"}, coordinates="spherical")
    assert ball["laplace(T)"].min().value == approx(-3, abs=1e-6)


@pytest.fixture(scope="module")
def hot_lid():
    walls = ["T(x, 1) = 100", "T(x, 0) = 0", "T(0, y) = 0", "T(1, y) = 0"]
    return pdsl.Problem(domain=SQUARE, fields="T", equations="laplace(T) = 0", conditions=walls).solve()


def test_the_flux_at_a_jump_in_temperature_has_no_error_bar(hot_lid):
    flux = hot_lid["T_y"]
    readings = [flux.read(x=0, y=1), flux.max(), flux.mean(y=1), hot_lid["integral(T_y(x, 1), x, 0, 0.5)"].read()]
    assert [reading.error for reading in readings] == [inf] * 4
    base = flux.mean(y=0)
    assert abs(base.value - 100 * np.log(2) / pi) <= base.error < 1e-3


def test_a_logarithmic_singularity_has_no_error_bar():
    bar = pdsl.Problem(domain=SQUARE, fields="u", equations="laplace(u) = -1", conditions="u = 0 on boundary").solve()
    assert bar["u_xy"].read(x=0, y=0).error == inf
    assert bar["u_x"].max().error < 1e-4
    assert bar["u_xy + 10*sin(pi*x)*sin(pi*y)"].max().error == inf  # the samples are highest in the middle


def test_an_integrable_singularity_has_a_bar_that_holds():
    slab = pdsl.Problem(
        domain={"x": [0, 1], "t": [0, 1]},
        fields="T",
        equations="T_t = T_xx",
        conditions=["T(x, 0) = 0", "T(0, t) = 1", "T_x(1, t) = 0"],
    ).solve()
    heat = slab["integral(-T_x(0, t), t, 0, 0.01)"].read()
    assert abs(heat.value - 2 * sqrt(0.01 / pi)) <= heat.error < 1e-3
    assert slab["T_x"].read(x=0, t=0).error == inf


def test_a_small_numerator_is_not_taken_for_zero(known):
    solution = known({"x": [0, 1]}, {"u": "0.005 + x"}, gap="1e-12")
    assert solution["u/x"](x=0) == inf
    assert solution["u/x"].max().value == inf
    assert solution["u/x"].min().value == approx(1.005)
    assert solution["(u - 0.005)/x"](x=0) == approx(1)


def test_a_reading_that_needs_a_table_beyond_its_span_has_no_error_estimate():
    tables = {"k": {"points": [0, 1], "values": [1, 2]}}
    conditions = ["u(0) = 0", "u(1) = 5"]
    problem = pdsl.Problem(domain={"x": [0, 1]}, fields="u", tables=tables, equations="u'' = 0", conditions=conditions)
    solution = problem.solve()
    for reading in (solution["k(u)"].read(x=1), solution["k(u)"].max(), solution["integral(k(u))"].read()):
        assert reading.error == inf and "beyond its span" in reading.note
    assert solution["k(u)"].read(x=0.2).error < 1e-6
    assert solution["if(u < 1, k(u), 0)"].read(x=1).error < 1e-6

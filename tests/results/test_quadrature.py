import numpy as np
import pytest
from numpy import log, pi, sqrt
from numpy.testing import assert_allclose
from scipy.special import fresnel

from pdsl import ProblemError

T = np.linspace(0, 1, 21)
SINE, COSINE = fresnel(sqrt(2 * T / pi))


@pytest.fixture(scope="module")
def ramp(known):
    return known({"t": [0, 1]}, {"u": "t"})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("integral(cos(s)/sqrt(t - s), s, 0, t)", sqrt(2 * pi) * (np.cos(T) * COSINE + np.sin(T) * SINE)),
        ("integral((t - s)^-0.9, s, 0, t)", 10 * T**0.1),
        ("integral(log(s)/sqrt(s), s, 0, 1)", -4),
        ("integral(1/sqrt(u*(1 - t)), t, 0, 1)", pi),
        ("integral(abs(s - t)^-0.8, s, 0, 1)", 5 * T**0.2 + 5 * (1 - T) ** 0.2),
        ("integral(1/(s + 1e-30), s, 0, 1)", log(1e30)),
        ("integral(1/sqrt(1 - s + 1e-10), s, 0, 1)", 2 * sqrt(1 + 1e-10) - 2e-5),
        ("integral(integral(1/sqrt(a^2 + b^2), a, 0, 1), b, 0, 1)", 2 * np.arcsinh(1)),
        ("integral(cos(1e4*s), s, 0, 1)", np.sin(1e4) / 1e4),
    ],
)
def test_singular_and_rapid_integrands_are_integrated_to_ten_digits(ramp, text, expected):
    assert_allclose(ramp[text](t=T), np.broadcast_to(expected, T.shape), rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("integrand", ["1/s", "1/s^2", "1/(s - 0.3)", "tan(2*s)", "(1 - s)^-1.2", "1 + 1e-6/s"])
def test_a_divergent_integral_is_refused(ramp, integrand):
    with pytest.raises(ProblemError, match="integral over s diverges"):
        ramp[f"integral({integrand}, s, 0, 1)"]()


def test_an_integrand_of_mere_rounding_is_no_failure(ramp):
    assert abs(ramp["integral(sin(u)^2 + cos(t)^2 - 1, t, 0, 1)"]()) < 1e-14


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("integral(exp(-1e10*(u - 0.31)^2), t, 0, 1)", sqrt(pi) / 1e5),
        ("integral(s + 0.001*exp(-1e8*(s - 0.31)^2), s, 0, 1)", 0.5 + sqrt(pi) / 1e7),
        ("integral(exp(-1e10*(s - t)^2), s, -1, 2)", sqrt(pi) / 1e5),
        ("integral(1/cosh(1e7*(u - 0.31))^2, t, 0, 1)", 2e-7),
        ("integral(1/(1 + exp(1e7*(s - 0.2502))), s, 0, 1)", 0.2502),
        ("integral(exp(-1e6*mod(s, 0.3)), s, 0, 1)", 4e-6),
        ("integral(max(0, 1 - 1e6*abs(u - 0.31)), t, 0, 1)", 1e-6),
        ("integral(exp(-s), s, 0, 1e9)", 1),
        ("integral(if(sin(200*pi*u) > 0.9999, 1, 0), t, 0, 1)", np.arccos(0.9999) / pi),
        ("integral(floor(1000*s), s, 0, 1)", 499.5),
        ("integral(integral(exp(-1e8*((a - 0.3)^2 + (b - 0.41)^2)), a, 0, 1), b, 0, 1)", pi / 1e8),
        ("integral(integral(if((a - 0.3)^2 + (b - 0.41)^2 < 1e-8, 1, 0), a, 0, 1), b, 0, 1)", pi / 1e8),
    ],
)
def test_nothing_hides_between_the_nodes(ramp, text, expected):
    assert_allclose(ramp[text](t=T), expected, rtol=1e-7)


SQUARE = {"x": [-1, 1], "y": [-1, 1]}


def test_the_mean_square_of_a_tiny_difference(known):
    solution = known(SQUARE, {"u": "sin(2*x*y) + 1e-7"}, gap=None)
    assert solution["(u - sin(2*x*y))^2"].mean().value == pytest.approx(1e-14, rel=1e-4, abs=0)


def test_thin_rings_and_small_holes_count(known):
    ring = known(SQUARE, {"u": "x^2"}, region={"ring": "x^2 + y^2 < 1 and x^2 + y^2 > 0.9998"})
    assert ring["u"].mean().value == pytest.approx(1.9998 / 4, rel=1e-9)
    well = known(SQUARE, {"u": "1 + 0*x"}, region={"well": "(x - 0.31)^2 + (y - 0.17)^2 > 1e-6"})
    assert well["4 - integral(integral(u, x, -1, 1), y, -1, 1)"]() == pytest.approx(pi * 1e-6, rel=1e-4)


def test_a_mean_over_a_disc_and_time_is_accurate(known):
    disc = known({**SQUARE, "t": [0, 1]}, {"u": "x^2*t"}, gap=None, region={"disc": "x^2 + y^2 < 1"})
    assert disc["u"].mean().value == pytest.approx(1 / 8, rel=1e-9)

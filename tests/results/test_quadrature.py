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

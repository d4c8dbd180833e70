"""Nonlinear steady problems with an unknown constant or end, where the fields have no guess."""

from math import cosh, sin, sinh

import pytest
from scipy.optimize import brentq
from scipy.special import ellipk

from pdsl import Problem, ProblemError

CABLE = "c*u'' = 20*sqrt(1 + u'^2)"
LENGTH = "integral(sqrt(1 + u'^2), x, 0, 100) = 110"
TENSION_BY_SAG = brentq(lambda tension: tension / 20 * (cosh(1000 / tension) - 1) - 8, 500, 1e4, xtol=1e-12)
TENSION_BY_LENGTH = brentq(lambda tension: tension / 10 * sinh(1000 / tension) - 110, 500, 1e4, xtol=1e-12)
BUCKLING_LOAD = ellipk(sin(0.5) ** 2) ** 2  # of a column whose tip turns by one radian
ELASTICA = ["u(0) = 0", "u'(1) = 0", "u(1) = 1"]


@pytest.mark.parametrize(
    ("end", "equation", "conditions", "guess", "true"),
    [
        (50, CABLE, ["u(0) = 0", "u'(0) = 0", "u(50) = 8"], {"c": 1500}, TENSION_BY_SAG),
        (100, CABLE, ["u(0) = 0", "u(100) = 0", LENGTH], {"c": 3000}, TENSION_BY_LENGTH),
        (1, "u'' + c*sin(u) = 0", ELASTICA, {"c": 2}, BUCKLING_LOAD),
        (1, "u'' + c*sin(u) = 0", ELASTICA, {}, BUCKLING_LOAD),
        ("c", "2*u' = -0.3*u^2", ["u(0) = 5", "u(c) = 0.5"], {"c": 5}, 12),
        # The polytrope of index 3: G. P. Horedt, Astrophys. Space Sci. 126 (1986)
        ("c", "u'' + 2/x*u' + u^3 = 0", ["u(0) = 1", "u'(0) = 0", "u(c) = 0"], {"c": 6}, 6.89684862),
    ],
)
def test_the_constant_is_found(end, equation, conditions, guess, true):
    keys = {"domain": {"x": [0, end]}, "fields": {"u": ["x"], "c": []}}
    reading = Problem(**keys, equations=equation, conditions=conditions, guess=guess).solve()["c"].read()
    assert abs(reading.value - true) <= reading.error + 1e-8 < 1e-4 * true


def test_an_unknown_end_of_time_is_pointed_to_a_crossing():
    with pytest.raises(ProblemError, match="crossing"):
        Problem(domain={"t": [0, "T"]}, fields={"u": ["t"], "T": []}, equations="u' = -u", conditions=["u(0) = 1"])

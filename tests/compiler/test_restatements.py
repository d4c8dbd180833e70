"""A problem that is restated without being changed keeps its answer."""

from functools import cache

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from scipy.special import erf

import pdsl

TOL = 1e-4
POWERS = st.integers(-9, 9).map(lambda power: 10.0**power)
SHIFTS = st.sampled_from([0.0, -0.4, 7.0, -300.0])
# One where both a and b are positive, and otherwise zero.
INDICATORS = [
    "if(a > 0 and b > 0, 1, 0)",
    "if(a <= 0 or b <= 0, 0, 1)",
    "if(a > 0, if(b > 0, 1, 0), 0)",
    "if(a > 0, 1, 0)*if(b > 0, 1, 0)",
    "min(if(a > 0, 1, 0), if(b > 0, 1, 0))",
    "(1 + sign(a))*(1 + sign(b))/4",
    "(1 + a/abs(a))*(1 + b/abs(b))/4",
]
WINDOWS = [*INDICATORS, "if(min(a, b) > 0, 1, 0)", "if(a*b > 0, 1, 0)", "if(abs(a - b) < a + b, 1, 0)"]
BELLS = ["exp(-z^2)", "2^(-z^2/log(2))", "1/exp(z^2)", "exp(-abs(z)^2)", "exp(-z^2/2)*exp(-z*z/2)"]


def quick(examples):
    return settings(max_examples=examples, derandomize=True, deadline=None, phases=[Phase.generate])


class Axis:
    """A coordinate that runs over one `unit` from `shift` units, and the problem's own, from 0 to 1, in its terms."""

    def __init__(self, name, unit, shift, mirrored=False):
        self.unit, self.sign = unit, -1 if mirrored else 1
        self.bounds = [shift * unit, (shift + 1) * unit]
        self.start = self.bounds[mirrored]
        self.own = f"({self.sign})*({name} - ({self.start!r}))/{unit!r}"

    def at(self, own):
        return self.start + self.sign * self.unit * own


@pytest.mark.slow
@quick(25)
@given(POWERS, POWERS, POWERS, SHIFTS, st.booleans(), st.sampled_from(WINDOWS))
def test_a_wall_with_a_thin_layer(length, degree, conductivity, shift, mirrored, window):
    x = Axis("x", length, shift, mirrored)
    solution = pdsl.Problem(
        domain={"x": x.bounds},
        fields="T",
        define={"a": f"{x.own} - 0.3", "b": f"0.302 - {x.own}", "k": f"{conductivity!r}*(1 - 0.999*{window})"},
        equations="diff(k*T', x) = 0",
        conditions=[f"T({x.at(0)!r}) = {300 * degree!r}", f"T({x.at(1)!r}) = {301 * degree!r}"],
    ).solve(tol=TOL, max_seconds=20)
    places = np.array([0.2, 0.301, 0.7])
    resistances = places + 999 * np.clip(places - 0.3, 0, 0.002)
    assert solution["T"](x=x.at(places)) / degree - 300 == pytest.approx(resistances / 2.998, abs=TOL)


@quick(20)
@given(POWERS, POWERS, SHIFTS, st.sampled_from(BELLS))
@pytest.mark.slow
def test_a_brief_dose(duration, amount, shift, bell):
    t = Axis("t", duration, shift)
    solution = pdsl.Problem(
        domain={"t": t.bounds},
        fields="c",
        define={"z": f"({t.own} - 0.61)/1e-4"},
        equations=f"c' = ({amount!r}*1e4*{bell} - c)/{duration!r}",
        conditions=f"c({t.at(0)!r}) = {amount!r}",
    ).solve(tol=TOL, max_seconds=20)
    places = np.array([0.5, 0.61, 1.0])
    doses = np.pi**0.5 / 2 * (1 + erf((places - 0.61) / 1e-4 - 5e-5)) * np.exp(0.61 - places)
    assert solution["c"](t=t.at(places)) / amount == pytest.approx(np.exp(-places) + doses, abs=TOL)


def face(name, value):
    return f"({value!r}, y)" if name == "x" else f"(x, {value!r})"


@cache
def block(length=1.0, degree=1.0, shift=0.0, mirrors=(False, False), swapped=False, indicator=INDICATORS[0]):
    """Temperatures in a block with an insert, heated from one side."""
    names = ["y", "x"] if swapped else ["x", "y"]
    along, across = (Axis(name, length, shift, mirrored) for name, mirrored in zip(names, mirrors))
    solution = pdsl.Problem(
        domain={"x": along.bounds, "y": along.bounds},
        fields="T",
        define={"a": f"0.3 - {along.own}", "b": f"0.8 - {across.own}", "k": f"1 + 9*{indicator}"},
        equations="div(k*grad(T)) = 0",
        conditions=[
            f"{-along.sign * length / degree!r}*k*T_{names[0]}{face(names[0], along.at(0))} = 1",
            f"T{face(names[0], along.at(1))} = 0",
            *(f"T_{names[1]}{face(names[1], end)} = 0" for end in across.bounds),
        ],
    ).solve(tol=10 * TOL, max_seconds=20)
    return (
        solution["T"](**{names[0]: along.at(np.array([0.1, 0.6])), names[1]: across.at(np.array([0.9, 0.3]))}) / degree
    )


@quick(10)
@given(POWERS, POWERS, SHIFTS, st.tuples(st.booleans(), st.booleans()), st.booleans(), st.sampled_from(INDICATORS))
@pytest.mark.slow
def test_a_block_with_an_insert(length, degree, shift, mirrors, swapped, indicator):
    assert block(length, degree, shift, mirrors, swapped, indicator) == pytest.approx(block(), abs=10 * TOL * 0.25)

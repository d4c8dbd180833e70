"""Enclosures hold at every point, shrink at second order, and find what samples miss."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pdsl
from pdsl.compiler.enclosure.zeros import coordinate_box, crossings, sign_over
from pdsl.kernel.evaluator import Kernel
from pdsl.language.symbols import jet_variables, partial, symbol
from pdsl.numerics.bisection import Boxes, bisect

X, Y = symbol("x"), symbol("y")
FUNCTIONS = "exp sin cos tan sinh cosh tanh atan asinh erf erfc abs sign floor sech cot g"
FORMULAS = [
    *(f"{name}(x*y - x)" for name in FUNCTIONS.split()),
    *(f"{name}(sin(x)*cos(y))" for name in ("asin", "acos", "atanh")),
    *("log(x^2 + y^2)", "sqrt(abs(x - y))", "acosh(1 + x^2*y^2)", "atan2(y, x)", "atan2(1, x^4) + y"),
    *("x^3 - y^4/x^2", "1/(x - y)", "abs(x)^y", "2^(x*y)", "abs(x + y)^-1.5", "(x*y)^n", "mod(x*y, 0.7)"),
    *("min(x, y^2)", "max(x*y, 1, -y)", "if(x > y and x < 1, x*y, 2 - y)", "x^2 - 2*x*y + y^2"),
]


def parsed(formula):
    """A statement, and the formula as its compiler sees it."""
    statement = pdsl.Problem(
        domain={"x": [0.1, 1], "y": [1.1, 2]},
        fields="u",
        parameters={"n": 3},
        tables={"g": {"points": [-30, -1, 0, 0.5, 0.6, 30], "values": [0, 2, -1, 4, 3, 0]}},
        equations=f"u = {formula}",
    ).statement
    residual = statement.equations[0].residual
    return statement, -residual.xreplace({jet.symbol: 0 for jet in jet_variables(residual)})


@pytest.mark.parametrize("formula", FORMULAS)
def test_values_and_slopes_lie_within_their_enclosures(formula):
    statement, expression = parsed(formula)
    random = np.random.default_rng(0)
    lower = random.uniform(-3, 3, (400, 2))
    boxes = Boxes.of(lower, lower + 10 ** random.uniform(-4, 0.5, lower.shape))
    points = (boxes.lower + boxes.widths * random.random((50, 400, 2))).transpose(2, 0, 1)
    with np.errstate(all="ignore"):
        (bounds,) = Kernel(statement, [expression], [X, Y]).enclose(*boxes.variables())
        value, *slopes = Kernel(statement, [expression, partial(expression, X), partial(expression, Y)], [X, Y])(
            *points
        )
    slack = 1e-9 * (1 + np.abs(value))
    assert np.all((bounds.lower <= value + slack) & (value - slack <= bounds.upper))
    assert np.median(bounds.width[boxes.widths.max(axis=1) < 1e-3]) < 0.1
    for axis, slope in enumerate(slopes):
        change = slope * boxes.widths[:, axis] / 2
        slack = 1e-7 * (1 + np.abs(change))
        within = (bounds.slopes.lower[axis] <= change + slack) & (change - slack <= bounds.slopes.upper[axis])
        assert np.all(within | ~bounds.regular)


def test_cancelling_terms_are_bounded_to_second_order():
    statement, expression = parsed("sin(x)^2 + cos(x)^2 + y")
    kernel = Kernel(statement, [expression - Y], [X])
    wide, narrow = (kernel.enclose(*Boxes.of([0.5], [0.5 + h]).variables())[0].width[0] for h in (1e-2, 1e-3))
    assert wide / narrow == pytest.approx(100, rel=0.05)


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.floats(0.2, 0.9), st.floats(-11, -2))
def test_a_window_of_any_width_is_found(centre, exponent):
    statement, _ = parsed("x + y")
    width = 10**exponent
    found = crossings(statement, width**2 - (X - centre) ** 2, "x", Boxes.of([0], [1]), np.zeros(1))
    assert found == pytest.approx([centre - width, centre + width], abs=1e-15)


def test_every_zero_is_found():
    statement, expression = parsed("cos(100*x) + y")
    found = crossings(statement, expression - Y, "x", Boxes.of([0], [100]), np.zeros(1))
    assert found == pytest.approx((np.arange(3183) + 0.5) * np.pi / 100, abs=1e-12)


@pytest.mark.parametrize(
    ("formula", "sign"),
    [("x^2 - x*y + y^2/3", 1), ("x - y", -1), ("if(x > y, 1, 0)", 0), ("1 - 2*exp(-1e12*(x - 0.31)^2 + 0*y)", None)],
)
def test_signs_are_proved_or_left_open(formula, sign):
    statement, expression = parsed(formula)
    assert sign_over(statement, expression, coordinate_box(statement)) == sign


def test_what_is_not_settled_is_handed_back():
    leaves = bisect(Boxes.of([0, 0], [1, 1]), lambda boxes: boxes.lower[:, 0] < 0.3, most=100)
    assert len(leaves.abandoned) > 0
    assert sum(part.widths.prod(axis=1).sum() for part in (leaves.settled, leaves.abandoned)) == pytest.approx(1)


@pytest.mark.parametrize(
    "formula",
    ["(-1)^floor(x)*y", "y^floor(x)", "(y - 4)^if(x > 0, 3, 2)", "(-2)^floor(x)/(1 + exp(400*y))"],
)
def test_a_negative_base_with_a_whole_exponent_that_varies(formula):
    statement, expression = parsed(formula)
    random = np.random.default_rng(0)
    lower = random.uniform(-3, 3, (400, 2))
    boxes = Boxes.of(lower, lower + 10 ** random.uniform(-4, 0.5, lower.shape))
    points = (boxes.lower + boxes.widths * random.random((50, 400, 2))).transpose(2, 0, 1)
    kernel = Kernel(statement, [expression], [X, Y])
    with np.errstate(all="ignore"):
        (bounds,) = kernel.enclose(*boxes.variables())
        (value,) = kernel(*points)
    slack = 1e-9 * (1 + np.abs(value))
    assert np.all((bounds.lower <= value + slack) & (value - slack <= bounds.upper))
    assert np.median(bounds.width[boxes.widths.max(axis=1) < 1e-3]) < 0.1


def test_a_pulse_in_the_negative_half_of_a_square_wave_is_found():
    equation = "u' = max(0, -(-1)^floor(t)*exp(-((t - 1.3137)/0.0003)^2))"
    solution = pdsl.Problem(domain={"t": [0, 4.5]}, fields="u", equations=equation, conditions="u(0) = 0").solve()
    assert solution["u"](t=4) == pytest.approx(0.0003 * np.sqrt(np.pi), rel=1e-4)

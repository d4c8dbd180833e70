import numpy as np
import pytest
import sympy
from numpy.testing import assert_allclose

import pdsl
from pdsl.kernel.evaluator import Kernel
from pdsl.language.build import parse_expression
from pdsl.language.precise import precise
from pdsl.language.symbols import partial, symbol
from pdsl.numerics.bisection import Boxes

X = symbol("x")
PLACES = np.array([-1, -0.4, -0.01, -1e-4, 0.003, 0.3, 0.709, 0.9, 0.999, 1])
FORMULAS = [
    "1/(1 + exp(-m*x))",
    "exp(m*x)/(1 + exp(m*x))",
    "log(1 + exp(m*x))",
    "cosh(m*x)/cosh(m)",
    "sinh(1000*x)/sinh(1000)",
    "(exp(m) - exp(m*x))/(exp(m) - 1)",
    "cosh(711*x)/cosh(711.5)",
    "1/cosh(m*x)^2",
    "sech(m*x)",
    "1/(1 + 10^(m*x))",
    "(x + 2)^m/(2.3^m + (x + 2)^m)",
    "exp(m*x^2)*erfc(sqrt(m)*abs(x))",
    "exp(-m*(x - 2)^2)/(exp(-m*(x - 2)^2) + exp(-m*(x + 1.4)^2))",
    "if(x > 0, exp(-m*x), 1)",
]


@pytest.fixture(scope="module")
def statement():
    return pdsl.Problem(domain={"x": [-1, 1]}, fields="u", parameters={"m": 1000}, equations="u = x").statement


def with_slope(statement, text):
    """The expression and its derivative, and their true values."""
    expressions = [formula := parse_expression(statement, text), partial(formula, X)]
    return expressions, [[float(precise(e, {"x": x, "m": 1000})) for x in PLACES] for e in expressions]


@pytest.mark.parametrize("text", FORMULAS)
def test_an_overflow_inside_a_finite_expression_does_no_harm(statement, text):
    expressions, expected = with_slope(statement, text)
    with np.errstate(all="ignore"):
        assert_allclose(Kernel(statement, expressions, [X])(PLACES), expected, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("text", FORMULAS)
def test_torch_differentiates_through_an_overflow(statement, text):
    import torch

    expressions, expected = with_slope(statement, text)
    places = torch.tensor(PLACES, requires_grad=True)
    (values,) = Kernel(statement, expressions[:1], [X]).on_torch(places)
    (slopes,) = torch.autograd.grad(values.sum(), places)
    assert_allclose([values.detach().numpy(), slopes.numpy()], expected, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("text", FORMULAS)
def test_enclosures_hold_and_are_tight_despite_an_overflow(statement, text):
    expressions, (expected, _) = with_slope(statement, text)
    for reach, widest in ((1e-7, 0.01), (0.8, np.inf)):
        with np.errstate(all="ignore"):
            boxes = Boxes.of(PLACES[:, None] - reach, PLACES[:, None] + reach / 2)
            (bounds,) = Kernel(statement, expressions[:1], [X]).enclose(*boxes.variables())
        assert np.all((bounds.lower - 1e-9 <= expected) & (expected <= bounds.upper + 1e-9))
        assert np.all(bounds.width <= widest)


def test_the_precise_evaluator_has_no_limit_on_the_exponent():
    value = precise(sympy.cosh(X) / sympy.sinh(X + 1), {"x": 2000})
    assert float(value) == pytest.approx(np.exp(-1), rel=1e-15)


def test_a_number_that_stays_too_large_is_still_refused():
    with pytest.raises(pdsl.ProblemError, match="not a finite"):
        pdsl.Problem(domain={"x": [0, 1]}, fields="u", equations="u = exp(1000)*x")

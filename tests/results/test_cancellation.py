import numpy as np
import pytest
from pytest import approx

import pdsl
from pdsl.compiler.cancellation import check_cancellation


def solved(equation, condition="u(0) = 0", span=(0, 1), **parameters):
    keys = {"parameters": parameters} if parameters else {}
    return pdsl.Problem(domain={"t": span}, fields="u", equations=equation, conditions=condition, **keys).solve()


@pytest.mark.parametrize(
    ("equation", "parameters", "expected"),
    [
        ("u' = m*c^2*(1/sqrt(1 - (t/c)^2) - 1)", {"m": 1e-30, "c": 3e8}, 1e-30 / 6),
        ("u' = (1 - cos(k*t))/k^2", {"k": 1e-9}, 1 / 6),
        ("u' = exp(1e-17*t) - 1 - u", {}, 1e-17 * np.exp(-1)),
        ("u' = log(1 + 1e-18*t)", {}, 0.5e-18),
        ("u' = (a - b)*(1 + u)", {"a": "1000000000.000001", "b": 1e9}, np.expm1(1e-6)),
        ("u' = g - 1", {"g": "1/sqrt(1 - (v/c)^2)", "v": 0.3, "c": 3e8}, 0.5e-18),
        ("u' = g", {"g": "sqrt(1 + 1e-18) - 1"}, 0.5e-18),
    ],
)
def test_digits_lost_in_data_and_parameters_are_recovered(equation, parameters, expected):
    assert solved(equation, **parameters)["u"](t=1) == approx(expected, rel=1e-5, abs=0)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(1 - cos(u))/u^2", 0.5),
        ("exp(u) - 1", 1e-18),
        ("u/(exp(u) - 1)", 1),
        ("log(1 + u)", 1e-18),
        ("sqrt(1/u^2 + 1) - 1/u", 0.5e-18),
        ("(u + 273.15)^4 - T0^4", 4e-18 * 273.15**3),
        ("integral(sqrt(1 + u) - 1, t, 0, 1)", 0.25e-18),
    ],
)
def test_digits_lost_in_a_reading_are_recovered(known, text, expected):
    solution = known({"t": [0, 1]}, {"u": "1e-18*t"}, gap="1e-27", parameters={"T0": 273.15})
    reading = solution[text].read(t=1)
    assert reading.value == approx(expected, rel=1e-9, abs=0)
    assert reading.error < 1e-6 * expected


def check(known, equation, formula, scale, with_fields=True, condition="u(0) = 1e-17"):
    solution = known({"t": [0, 1]}, {"u": formula}, equations=equation, conditions=condition)
    check_cancellation(solution.statement, solution.fields if with_fields else None, {"u": scale}, 1e-4)


@pytest.mark.parametrize("equation", ["u' = 1 - exp(u)", "u' = -log(1 + u)", "u' = 300^4 - (u + 300)^4"])
def test_digits_lost_in_a_function_of_the_solution_are_refused(known, equation):
    with pytest.raises(pdsl.ProblemError, match="cancellation"):
        check(known, equation, "1e-17*(1 - t/10)", 3e-19)


@pytest.mark.parametrize(
    ("equation", "formula", "scale"),
    [
        ("u' = -5*(u - 300)", "300 + 1e-6*exp(-5*t)", 2e-7),
        ("u' = 5e-8*(300^4 - (u + 273.15)^4)", "26.85 + 1e-3*exp(-5.4*t)", 2e-4),
        ("u' = sin(t)^2 + cos(t)^2 - 1 + u", "exp(t)", 0.5),
        ("u' = exp(u) - 1", "0*t", 1.0),
    ],
)
def test_a_benign_difference_is_let_through(known, equation, formula, scale):
    assert check(known, equation, formula, scale) is None

"""What lies between nodes is found in any spelling, and nothing else is reported."""

import numpy as np
import pytest

import pdsl
from pdsl.compiler.enclosure.under_resolution import ResolutionCheck
from pdsl.language.symbols import JetVariable, symbol

NODES = np.linspace(0, 1, 9)
PEAKS = [
    "exp(-z^2)",
    "1/(1 + z^2)",
    "atan2(1, z^4)",
    "2^(-abs(z))",
    "max(0, 1 - abs(z))",
    "if(z > -1 and z < 1, 1, 0)",
    "tanh(z + 1) - tanh(z - 1)",
    "1 - tanh(z^2 - 1)",
    "min(1, 1/z^6)",
    "1 + 1e-6/cosh(z)",
    "1/(1 + exp(z - 1))/(1 + exp(-z - 1))",
]


def check_of(term, z="(u - 0.3)/w"):
    statement = pdsl.Problem(
        domain={"t": [0, 1]},
        fields=["u", "v"],
        parameters={"w": 1e-5},
        define={"z": z},
        equations=[f"u' = {term}", "v' = z"],
        conditions=["u(0) = 0.1", "v(0) = 0"],
    ).statement
    inputs = [symbol("t"), JetVariable("u").symbol, JetVariable("v").symbol, JetVariable("u", ("t",)).symbol]
    return ResolutionCheck(statement, [statement.equations[0].residual], inputs)


@pytest.mark.parametrize("term", PEAKS)
def test_a_peak_is_found_in_its_gap_alone(term):
    hidden = check_of(term).hidden([NODES, NODES, 0.0, 1.0], {0: NODES})
    assert np.flatnonzero(hidden).tolist() == [2]


@pytest.mark.parametrize(
    "term",
    ["sin(5*u)*exp(-t)", "exp(-30/(1 + u))", "sqrt(u)", "abs(z)", "if(z > 0, 2, -u)", "z*w/(exp(z*w) - 1)", "1/z"],
)
def test_what_the_nodes_show_and_poles_are_not_reported(term):
    assert not check_of(term).hidden([NODES, NODES, 0.0, 1.0], {0: NODES}).any()


def test_a_polynomial_needs_no_check():
    assert not check_of("u*v - u^3*exp(2)")


def test_a_crest_between_nodes_that_just_enters_a_peak_is_found():
    crest = 0.3001 - (NODES - 0.44) ** 2
    assert np.flatnonzero(check_of("if(z > 0, 1, 0)").hidden([NODES, crest, 0.0, 1.0], {0: NODES})).tolist() == [3]


def test_a_spot_between_lines_of_nodes_is_found_in_the_runs_that_have_it():
    check = check_of("exp(-z)", z="((u - 0.3)^2 + (v - 0.7)^2 + w)/w^2*1e-4")
    widths = np.array([1e-5, 1.0])[:, None, None]
    hidden = check.hidden([0.0, NODES[None, :, None], NODES, 1.0], {1: NODES, 2: NODES}, {"w": widths})
    assert np.argwhere(hidden).tolist() == [[0, 2, 5]]

"""Wherever a small source lies, and however it is spelled, some node of the first grid shows it."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pdsl
from pdsl.compiler.evaluation import evaluate
from pdsl.compiler.lengthscales.features import feature_edges
from pdsl.language.symbols import jet_variables
from pdsl.numerics.polynomials import composite_gauss

SPOTS = ["exp(-s)", "1/(1 + s)^2", "atan2(1, s^2)", "max(0, 1 - s)", "if(s < 1, 1, 0)", "1 - tanh(s - 1)", "2^-sqrt(s)"]


def plate(source, **keys):
    domain = {"x": [0, 1], "y": [0, 1]}
    return pdsl.Problem(domain=domain, fields="u", equations=f"u = {source}", **keys).statement


@pytest.mark.slow
@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.sampled_from(SPOTS), st.floats(0, 1), st.floats(0, 1), st.floats(-6, -2))
def test_a_spot_shows_at_the_nodes(spot, x, y, exponent):
    statement = plate(spot, define={"s": f"((x - {x!r})^2 + (y - {y!r})^2)/{100**exponent!r}"})
    residual = statement.equations[0].residual
    nodes = np.ix_(*(composite_gauss(edges, 6)[0] for edges in feature_edges(statement).values()))
    values = evaluate(
        statement, -residual.xreplace({s.symbol: 0 for s in jet_variables(residual)}), {}, dict(zip("xy", nodes))
    )
    assert values.max() > 0.01


def test_a_slanting_ridge_gets_no_more_cells_than_it_needs():
    assert len(feature_edges(plate("exp(-((x - y)/0.004)^2)"))["x"]) < 80


def test_poles_and_smooth_data_get_none():
    edges = feature_edges(plate("sin(x - 0.3)/(x - 0.3) + log(y)*exp(-x) + sqrt(x^2 + y^2)"))
    assert [len(part) for part in edges.values()] == [2, 2]

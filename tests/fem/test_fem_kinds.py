"""Finite elements recover a closed form of each kind, within the error that they report."""

from pathlib import Path

import pytest
import yaml

from pdsl import Problem
from pdsl.results.measure import true_errors
from pdsl.solvers import FiniteElements

pytest.importorskip("ngsolve")

KINDS = yaml.safe_load(Path(__file__).with_name("kinds.yaml").read_text())
SLOW = {
    "outflow_layer_in_a_plane",
    "flow_that_slips",
    "ball_in_a_cube",
    "power_law_flux",
    "heat_with_data_that_change",
    "flow_in_a_cube",
    "buoyant_flow_in_a_cube",
    "flow_that_speeds_up",
}
ROUNDING = 1e-7  # what a penalty or a thin part leaves, and two passes may share


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in KINDS if name[0] != "_"]
)
def test_the_true_error_is_within_the_estimate(name):
    keys = dict(KINDS[name])
    tol = keys.pop("tol", 1e-4)
    method = FiniteElements(size=keys.pop("size", 0.3))
    formulas = keys.pop("manufacture", None)
    problem = Problem(**keys).manufacture(**formulas) if formulas else Problem(**keys)
    solution = problem.solve(method, tol=tol)
    errors = true_errors(problem.statement, solution.fields, solution.report.scales)
    assert solution.error_estimate <= tol
    assert max(errors.values()) <= solution.error_estimate + ROUNDING

"""Deviations for each reading, priors, and unknowns for each experiment, against weighted least squares."""

import numpy as np
import pytest
import sympy

import pdsl
from pdsl import Problem, ProblemError

TIMES = np.tile([1.0, 2.0, 3.0], 2)
READINGS = np.array([3.1, 4.9, 7.2, 0.4, 0.1, -0.6])
DEVIATIONS = np.array([0.1, 0.2, 0.3, 0.1, 0.1, 0.4])
IS_FIRST = np.arange(6) < 3


def line(unknowns, data, **keys):
    return Problem(
        domain={"t": [0, 3]},
        fields="y",
        equations="y' = b",
        conditions="y(0) = a",
        unknowns=unknowns,
        data=data,
        **keys,
    )


def check_least_squares(estimates, design, readings, deviations):
    weighted = design / deviations[:, None]
    errors = np.sqrt(np.diag(np.linalg.inv(weighted.T @ weighted)))
    values = np.linalg.lstsq(weighted, readings / deviations)[0]
    assert (np.abs([estimate.value for estimate in estimates] - values) < 0.02 * errors).all()
    assert [estimate.stderr for estimate in estimates] == pytest.approx(errors, rel=0.01)


@pytest.mark.parametrize("labels", [(2, 7), ("Ann", "Bo")])
def test_a_slope_for_each_subject_and_a_deviation_for_each_reading(labels, tmp_path):
    data = {"t": TIMES, "y": READINGS, "sd": DEVIATIONS, "Subject": np.repeat(labels, 3)}
    line({"a": {"guess": 0}, "b": {"guess": 1, "each": "Subject"}}, data, noise="sd").solve().save(tmp_path / "fit.nc")
    solution = pdsl.load(tmp_path / "fit.nc")
    assert solution.plot().axes[0].get_legend_handles_labels()[1] == [f"Subject = {label}" for label in labels]
    found = solution.parameters
    design = np.column_stack([np.ones(6), TIMES * IS_FIRST, TIMES * ~IS_FIRST])
    check_least_squares(
        [found[sympy.Symbol("a")], *(found["b"][label] for label in labels)], design, READINGS, DEVIATIONS
    )


@pytest.mark.parametrize("rows", [slice(0, 3), [0, 0]], ids=["determined by the data", "only with the prior"])
def test_a_prior_counts_as_a_reading(rows):
    unknowns = {"a": {"range": [0.01, 10], "prior": {"mean": 1.3, "sd": 0.05}}, "b": {"guess": 1}}
    found = line(unknowns, {"t": TIMES[rows], "y": READINGS[rows]}, noise=0.2).solve().parameters
    design = np.vstack([np.column_stack([np.ones(6), TIMES])[rows], [1, 0]])
    deviations = np.append(np.full(6, 0.2)[rows], 0.05)
    check_least_squares([found["a"], found["b"]], design, np.append(READINGS[rows], 1.3), deviations)


def test_deviations_are_converted_with_their_readings():
    unknowns = {"a": {"guess": 0}, "b": {"guess": 1}}
    keys = {"units": {"y": "degC"}, "noise": "sd"}
    problem = line(unknowns, {"t": [1], "y (degF)": [50], "sd (degF)": [0.9]}, **keys)
    assert problem.statement.data.columns["sd"] == pytest.approx([0.5])
    with pytest.raises(ProblemError, match="give the column 'sd' its units too"):
        line(unknowns, {"t": [1], "y (degF)": [50], "sd": [0.9]}, **keys)


@pytest.mark.parametrize(
    ("slope", "noise", "words"),
    [
        ({"each": "Subjekt"}, None, "no such column. Is it 'Subject'"),
        ({"each": "Subject"}, None, "row 2 of the data: this row has a reading, but no Subject"),
        ({"each": "Subject", "of": "t"}, None, "not to a function"),
        ({"prior": {"mean": 1, "sd": 0}}, None, "must be positive"),
        ({"prior": 1}, None, "a mean and a standard deviation"),
        ({}, "sigma", "'sigma' is neither a declared name nor a column"),
        ({}, "sd", "row 1 of the data: this row has a reading, but no sd"),
    ],
)
def test_refusals(slope, noise, words):
    data = {"t": [1, 2], "y": [3, 5], "Subject": ["Ann", None], "sd": [None, 1]}
    with pytest.raises(ProblemError, match=words):
        line({"a": {"guess": 0}, "b": {"guess": 1} | slope}, data, noise=noise)

"""Noise that is not white: drifts, shared errors, outliers, and a flaw in the equation."""

import numpy as np
import pytest
from scipy import linalg, optimize

import pdsl
from benchmarks.inverse import default_coverage, noise_models
from benchmarks.inverse.noise_models import COOLING, EVEN, KINDS, RATE, cooling, solved
from pdsl.solvers.inverse import multistart
from pdsl.solvers.inverse.correlation import CommonMode, SerialCorrelation, _Series


@pytest.fixture(autouse=True)
def few_starts(monkeypatch):
    """Residuals with a pattern call for many more starts, which find nothing here."""
    monkeypatch.setattr(multistart, "_MORE_STARTS", 1)


def drawn(kind, seed=1):
    return KINDS[kind](np.random.default_rng(seed))


def least_squares(times, readings, covariance=None):
    def formula(t, k):
        return 20 + 60 * np.exp(-k * t)

    (value,), ((variance,),) = optimize.curve_fit(formula, times, readings, [RATE], covariance, covariance is not None)
    return value, variance**0.5


def test_decorrelation_inverts_the_covariance_on_uneven_and_repeated_times():
    times = np.array([0, 0.1, 0.1, 0.7, 2, 0.3, 0.4, 1.5])
    sensor = np.array([0, 0, 0, 0, 0, 1, 1, 1])
    gaps = np.where(np.diff(sensor, prepend=-1), np.inf, np.diff(times, prepend=0))
    covariance = 0.8 * np.exp(-np.abs(times[:, None] - times) / 0.6) * (sensor[:, None] == sensor) + 0.2 * np.eye(8)
    matrix, half_log_determinant = SerialCorrelation(_Series(0, "t", np.arange(8), gaps), 0.6, 0.2).decorrelated(
        np.eye(8)
    )
    assert matrix @ covariance @ matrix.T == pytest.approx(np.eye(8), abs=1e-12)
    assert 2 * half_log_determinant == pytest.approx(np.linalg.slogdet(covariance)[1])

    groups = np.array([0, 1, 0, 2, 1, 0])
    matrix = CommonMode(groups, 0.7).decorrelated(np.eye(6))
    assert matrix @ (0.7 * (groups[:, None] == groups) + 0.3 * np.eye(6)) @ matrix.T == pytest.approx(np.eye(6))


def test_white_noise_is_left_as_it_is():
    data = drawn("white")
    fit = solved(data).fit
    value, error = least_squares(data["t"], data["T"])
    assert not fit.notes and fit.parameters["k"].stderr == pytest.approx(error, rel=1e-3)
    assert fit.parameters["k"].value == pytest.approx(value, abs=0.05 * error)


@pytest.mark.parametrize("noise", [None, 0.1])
def test_a_drift_gets_generalised_least_squares(noise):
    data = drawn("correlated", 0)
    order = np.random.default_rng(0).permutation(len(EVEN))  # the rows need not be sorted
    fit = pdsl.Problem(**COOLING, data={name: part[order] for name, part in data.items()}, noise=noise).solve().fit
    value, error = least_squares(EVEN, data["T"], 0.1**2 * linalg.toeplitz(0.9 ** np.arange(len(EVEN))))
    assert fit.parameters["k"].value == pytest.approx(value, abs=0.2 * error) and "are correlated" in fit.notes[0]
    assert fit.parameters["k"].stderr == pytest.approx(error, rel=0.3)


def test_noise_that_sensors_share_counts_once():
    data = drawn("common")
    _, error = least_squares(data["t"], data["T"], np.diag(np.full(100, 0.1**2 + 0.05**2 / 4)))
    assert solved(data).parameters["k"].stderr == pytest.approx(error, rel=0.2)


def test_a_flaw_in_the_equation_widens_the_error():
    k = solved(drawn("wrong_ambient")).parameters["k"]
    assert k.interval(0.95)[0] < RATE < k.interval(0.95)[1] < 1.05 * RATE


def test_outliers_are_left_out_and_listed(tmp_path):
    data = drawn("outlying")
    data["T"][0] += 1.0  # ten deviations
    good = np.abs(data["T"] - cooling(EVEN)) < 0.6
    solution = solved(data)
    value, error = least_squares(EVEN[good], data["T"][good])
    assert solution.parameters["k"].value == pytest.approx(value, abs=0.05 * error)
    assert solution.parameters["k"].stderr == pytest.approx(error, rel=1e-3)
    assert "outliers of T, which are left out: 9 (row 1, " in repr(solution)
    solution.plot(tmp_path / "fit.png")
    solution.save(tmp_path / "fit.nc")
    assert pdsl.load(tmp_path / "fit.nc").fit.details["outliers"] == {"T": (1 + np.flatnonzero(~good)).tolist()}


def test_one_outlier_among_few_readings_with_a_stated_noise():
    times = np.linspace(0.5, 10, 12)
    readings = cooling(times) + 0.1 * np.random.default_rng(0).standard_normal(12)
    readings[9] += 8
    fit = pdsl.Problem(**COOLING, data={"t": times, "T": readings}, noise=0.1).solve().fit
    assert fit.details["outliers"] == {"T": [10]} and abs(fit.parameters["k"].value - RATE) < 1e-3


def test_a_noisier_stretch_holds_no_outliers():
    deviations = np.where(EVEN < 1, 1.0, 0.05)
    readings = cooling(EVEN) + deviations * np.random.default_rng(0).standard_normal(len(EVEN))
    assert solved({"t": EVEN, "T": readings}).fit.details["outliers"] == {}


@pytest.mark.long
@pytest.mark.parametrize("kind", ["correlated", "uneven", "common", "outlying"])
def test_intervals_cover(kind):
    covered, ratio, refused = noise_models.study(kind, 20)
    assert covered >= 0.85 and 0.6 < ratio < 1.5 and not refused


@pytest.mark.slow
def test_intervals_cover_in_a_short_record_with_noise_in_proportion():
    covered, *_, refused = default_coverage.study("proportional", 25, 12)
    assert covered.min() >= 0.84 and not refused  # the usual errors of least squares cover 0.6 to 0.7

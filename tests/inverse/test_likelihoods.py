"""Unknowns in the noise, counts, a noise of varying size, and the likelihood's value and profiles."""

import numpy as np
import pytest
from scipy import linalg, optimize, stats

import pdsl
from pdsl.results.fit import ParameterEstimate
from pdsl.solvers.inverse import multistart
from pdsl.solvers.inverse.profile_likelihood import with_observed_curvature

TIMES = np.linspace(0.05, 5, 100)
GUESSES = {"k": {"guess": 1}, "A": {"guess": 50}}


@pytest.fixture(autouse=True)
def few_starts(monkeypatch):
    """Residuals with a pattern call for many more starts, which find nothing here."""
    monkeypatch.setattr(multistart, "_MORE_STARTS", 1)


def curve(k, A, t=TIMES):
    return A * np.exp(-k * t)


def solved(readings, noise=None, t=TIMES, **unknowns):
    keys = {"domain": {"t": [0, 5]}, "fields": "c", "equations": "c' = -k*c", "conditions": "c(0) = A"}
    return pdsl.Problem(**keys, unknowns=GUESSES | unknowns, data={"t": t, "c": readings}, noise=noise).solve()


def most_likely(log_likelihood, start):
    """The best values, and the log-likelihood there."""
    options = {"xatol": 1e-7, "fatol": 1e-9, "maxfev": 5000}
    found = optimize.minimize(lambda p: -log_likelihood(*p).sum(), start, method="Nelder-Mead", options=options)
    return found.x, -found.fun


def sensitivities(k, A, t=TIMES):
    return np.column_stack([-t * curve(k, A, t), curve(k, 1, t)])


def errors_of(*weighted):
    return np.sqrt(np.diag(np.linalg.inv(sum(rows.T @ rows for rows in weighted))))


def assert_estimates(solution, values, errors):
    for estimate, value, error in zip(solution.parameters.values(), values, errors, strict=True):
        assert estimate.value == pytest.approx(value, abs=0.05 * error)
        assert estimate.stderr == pytest.approx(error, rel=0.01)


def normal(seed=0, size=100):
    return np.random.default_rng(seed).standard_normal(size)


def test_unknowns_in_the_noise_are_those_of_greatest_likelihood():
    readings = curve(0.7, 80) + np.hypot(0.3, 0.05 * curve(0.7, 80)) * normal()
    solution = solved(readings, "sqrt(a^2 + (b*c)^2)", a={"guess": 100}, b={"range": [0, 1]})

    def log_likelihood(k, A, a, b):
        return stats.norm.logpdf(readings, curve(k, A), np.hypot(a, b * curve(k, A)))

    (k, A, a, b), best = most_likely(log_likelihood, [0.7, 80, 0.3, 0.05])
    c, slopes = curve(k, A)[:, None], sensitivities(k, A)
    variances = a**2 + (b * c) ** 2
    of_means = np.hstack([slopes, 0 * slopes]) / np.sqrt(variances)
    of_sizes = 2**0.5 * np.hstack([b**2 * c * slopes, a + 0 * c, b * c**2]) / variances
    assert_estimates(solution, [k, A, a, b], errors_of(of_means, of_sizes))
    assert solution.fit.log_likelihood == pytest.approx(best, abs=0.01)
    assert solution.fit.aic == pytest.approx(8 - 2 * best, abs=0.02)


def test_an_unknown_deviation_gives_the_intervals_and_the_aic_of_one_that_is_left_out():
    t = TIMES[::8]
    readings = curve(0.7, 80, t) + 0.5 * normal(size=len(t))
    left_out, unknown = solved(readings, t=t), solved(readings, "s", t, s={"range": [1e-5, 1e5]})
    assert unknown.parameters["k"].interval() == pytest.approx(left_out.parameters["k"].interval(), rel=1e-4)
    squares = np.sum(left_out.fit.columns["c"].residuals ** 2)
    assert unknown.parameters["s"].value == pytest.approx(np.sqrt(squares / len(t)), rel=0.01)
    assert left_out.fit.log_likelihood == pytest.approx(-len(t) / 2 * (np.log(2 * np.pi * squares / len(t)) + 1))
    assert unknown.fit.aic == pytest.approx(left_out.fit.aic, abs=0.01)


def test_a_part_of_the_noise_that_is_absent_does_not_sink_the_fit():
    readings = curve(0.7, 80) * (1 + 0.05 * normal(1) * np.linspace(1, 0.6, 100))
    found = solved(readings, "sqrt(a^2 + (b*c)^2)", a={"range": [0, 1]}, b={"guess": 0.1}).parameters
    assert not found["a"].determined and found["a"].interval()[1] < 0.2
    assert found["k"].interval()[0] < 0.7 < found["k"].interval()[1] < 0.72


def test_a_fit_that_determines_only_its_noise_is_refused(decay):
    with pytest.raises(pdsl.IdentifiabilityError, match="only k/m is determined"):
        decay(equations="m*c' = -k*c", unknowns={name: {"guess": 1} for name in "mks"}, noise="s").solve()


def test_a_drift_beside_an_unknown_noise_is_allowed_for():
    covariance = 0.5**2 * linalg.toeplitz(0.8 ** np.arange(100))
    readings = curve(0.7, 80) + np.linalg.cholesky(covariance) @ normal()
    solution = solved(readings, "s", s={"guess": 1})
    error, _ = errors_of(np.linalg.solve(np.linalg.cholesky(covariance), sensitivities(0.7, 80)))
    assert solution.parameters["k"].stderr == pytest.approx(error, rel=0.4)
    assert solution.parameters["s"].interval()[0] < 0.5 < solution.parameters["s"].interval()[1] < 0.8


@pytest.mark.parametrize("start", [6, 3000])
def test_counts_get_poissons_likelihood(start, tmp_path):
    counts = np.random.default_rng(2).poisson(curve(1.1, start))
    solved(counts, "poisson").save(tmp_path / "fit.nc")
    solution = pdsl.load(tmp_path / "fit.nc")
    (k, A), best = most_likely(lambda k, A: stats.poisson.logpmf(counts, curve(k, A)), [1.1, start])
    assert_estimates(solution, [k, A], errors_of(sensitivities(k, A) / np.sqrt(curve(k, A))[:, None]))
    assert solution.fit.log_likelihood == pytest.approx(best, abs=0.01) and not solution.fit.details["outliers"]
    band = solution["c"].prediction_band(0.9, t=2)
    assert band == pytest.approx(stats.poisson.interval(0.9, curve(k, A, 2)), abs=1)


def test_counts_that_scatter_too_much_are_refused():
    with pytest.raises(pdsl.ConvergenceError, match="times the stated noise"):
        solved(10 * np.random.default_rng(2).poisson(curve(0.7, 80)), "poisson")


@pytest.mark.parametrize("deviations", [0.05 * curve(0.7, 80), 0.1 + np.exp(-((TIMES - 2.5) ** 2))])
def test_a_noise_of_varying_size_gets_errors_that_hold(deviations):
    readings = curve(0.7, 80) + deviations * normal()
    readings[90] = 0
    solution = solved(readings)
    kept = np.arange(100) != 90
    values, _ = optimize.curve_fit(lambda t, k, A: curve(k, A, t), TIMES[kept], readings[kept], [0.7, 80])
    errors = np.linalg.norm(np.linalg.pinv(sensitivities(0.7, 80)) * deviations, axis=1)
    assert [found.stderr for found in solution.parameters.values()] == pytest.approx(errors, rel=0.35)
    assert solution.parameters["k"].value == pytest.approx(values[0], abs=0.05 * errors[0])
    assert solution.fit.details["outliers"] == {"c": [91]} and "the noise of c varies" in repr(solution)


def test_bands_are_those_of_linear_regression(tmp_path):
    t = np.linspace(0.5, 3, 8)
    y = 1 + 2 * t + 0.3 * normal(size=8)
    keys = {"domain": {"t": [0, 5]}, "fields": "y", "equations": "y' = k", "conditions": "y(0) = A"}
    solution = pdsl.Problem(**keys, unknowns=GUESSES, data={"t": t, "y": y}).solve()
    line = stats.linregress(t, y)
    new = np.array([0.0, 2, 5])
    variance = np.sum((y - line.intercept - line.slope * t) ** 2) / 6
    leverage = 1 / 8 + (new - t.mean()) ** 2 / np.sum((t - t.mean()) ** 2)
    for band, share in ((solution["y"].band, leverage), (solution["y"].prediction_band, 1 + leverage)):
        expected = stats.t.interval(0.95, 6, line.intercept + line.slope * new, np.sqrt(variance * share))
        assert np.array(band(t=new)) == pytest.approx(np.array(expected), abs=1e-3)
    with pytest.raises(pdsl.ProblemError, match="only for what was measured: y"):
        solution["2*y"].prediction_band(t=1)
    assert len(solution.plot().axes[0].collections) == 2


def test_a_profile_is_the_likelihood_with_the_others_refitted(tmp_path):
    t = TIMES[::10]
    readings = curve(0.7, 80, t) + 12 * normal(size=10)
    solved(readings, 12, t).save(tmp_path / "fit.nc")
    solution = pdsl.load(tmp_path / "fit.nc")
    profile = solution.fit.profiles("k")["k"]
    shapes = curve(profile.values[:, None], 1, t)
    costs = (readings @ readings - (shapes @ readings) ** 2 / np.sum(shapes**2, axis=1)) / 2 / 12**2
    assert profile.drops == pytest.approx(costs - costs.min(), abs=0.06)
    assert min(profile.drops[[0, -1]]) > profile.critical == pytest.approx(1.92, abs=0.01)
    ends = np.interp(solution.parameters["k"].interval(), profile.values, np.sqrt(profile.drops))
    assert ends == pytest.approx(1.92**0.5, rel=0.05)
    assert solution.plot_profiles(names="A").axes[0].get_xlabel() == "A"


def test_a_pattern_in_a_short_record_widens_the_errors_and_is_reported(decay):
    solution = decay(equations="c' = -k*c^2").solve()
    t = solution.statement.data.columns["t"]
    usual = solution.fit.columns["c"].noise / np.linalg.norm(t * solution["c"](t=t) ** 2)
    assert solution.parameters["k"].stderr > 2.5 * usual and "widened" in repr(solution)


def test_a_profile_that_refutes_the_sensitivities_adds_its_information():
    root = np.linalg.cholesky(np.array([[100.0, -49.9], [-49.9, 25]]))
    estimates = {"a": ParameterEstimate(0, 10, sides=(0.1, 0.1)), "b": ParameterEstimate(0, 5, sides=(0.4, 0.5))}
    found, narrower, names = with_observed_curvature(estimates, root)
    added = np.linalg.inv(narrower @ narrower.T) - np.linalg.inv(root @ root.T)
    assert names == ["a"] and added == pytest.approx(np.diag([0.99, 0]), abs=1e-9)
    assert found["a"].stderr == pytest.approx(1) and found["b"].interval() == pytest.approx(estimates["b"].interval())

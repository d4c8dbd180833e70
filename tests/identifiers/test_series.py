"""Networks that read series: accuracy, error bars, doubts and refinement."""

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp
from scipy.optimize import least_squares

import pdsl
from pdsl.solvers.identifiers.cnn import two_way_standardised


def errors(found, data):
    return np.array([found[name].value - data[name].values for name in found])


def coverage(found, data, level=0.95):
    return np.mean([(low <= data[n]) & (data[n] <= high) for n in found for low, high in [found[n].interval(level)]])


def noisy(values, deviation):
    return values + deviation * np.random.default_rng(0).standard_normal(values.shape)


def test_unseen_runs_are_read_with_honest_bars(series_reader, series):
    records, data = series
    found = series_reader.identify(noisy(records[:, 100:140], 0.01))
    assert found.familiar.mean() > 0.97 and np.abs(errors(found, data)).mean() < 0.04  # the mean's error is 0.44
    assert coverage(found, data) > 0.88 and 0.35 < coverage(found, data, 0.5) < 0.75
    one = series_reader.identify(torch.tensor(records[3, 100:140]))
    assert one["mu"].value.shape == () and "mu = " in repr(one) and "nu" not in one


def test_refining_reaches_the_least_squares_optimum(series_reader, series):
    records, data = series
    assert np.abs(errors(series_reader.identify(records[:, 200:240], refine=True), data)).mean() < 1e-4
    windows = noisy(records[:, 200:240], 0.02)
    found, times = series_reader.identify(windows, refine=True), 0.05 * np.arange(40)
    assert 0.9 < coverage(found, data) < 0.99

    def misses(p):
        def rates(_, y):
            return y[1], p[0] * (1 - y[0] ** 2) * y[1] - p[1] ** 2 * y[0]

        return (solve_ivp(rates, (0, 2), p[2:], "DOP853", times, rtol=1e-9).y.T - windows[0]).ravel()

    best = least_squares(misses, [data.mu[0], data.w[0], *windows[0, 0]]).x
    assert abs(found["mu"].value[0] - best[0]) < 0.3 * found["mu"].stderr[0]


def test_the_direct_regression_is_exact_up_to_its_differences(series_reader, series):
    records, data = series
    assert np.abs(series_reader.regress(records[:, 50:90])["w"] - data.w).mean() < 1e-3


@pytest.mark.parametrize(
    "changed",
    [
        lambda r: r[:, :80:2],
        lambda r: r[:, :40] * 1.5,
        lambda r: r[:, 40:0:-1],
        lambda r: r[:, :40, ::-1],
        lambda r: noisy(r[:, :40], 0.5),
        lambda r: r[:, :40] * 0,
        lambda r: r[:, :40] * 1e300,
    ],
    ids=["step", "amplitude", "backward", "columns", "noise", "zero", "huge"],
)
def test_unfamiliar_windows_get_no_confidence(series_reader, series, changed):
    found = series_reader.identify(changed(series[0][:, 100:]), refine=True)
    assert not found.familiar.any() and np.isinf(found["mu"].stderr).all() and "Not to be trusted" in repr(found)


def test_tracking_follows_a_change_and_marks_the_joint(series_reader, series):
    records, data = series
    found = series_reader.track(np.vstack([records[0, :200], records[1, 200:]]), stride=20, refine=True, start=5)
    assert found.start.tolist() == list(range(5, 24)) and found.familiar.tolist() == [n != 9 for n in range(19)]
    assert found["w"].value[[0, 8, 10, 18]] == pytest.approx(data.w.values[[0, 0, 1, 1]], abs=1e-3)


@pytest.mark.slow
def test_a_hidden_field_and_a_drawn_start():
    problem = pdsl.Problem(
        domain={"t": [0, 12]},
        fields="x",
        unknowns={"c": {"range": [0.02, 0.5]}, "a": {"range": [1, 2]}},
        equations="x'' + c*x' + 9*x = sin(2*t)",
        conditions=["x(0) = a", "x'(0) = 0"],
    )
    identifier = problem.train(window=60, dt=0.05, targets="c", runs=300, steps=120, noise=0)
    data = problem.simulate(runs=30, dt=0.05, keep_settled=True)
    found = identifier.identify(data.isel(t=slice(40, 100)), refine=True)
    assert list(found) == ["c"] and found.familiar.all() and np.abs(found["c"].value / data.c - 1).max() < 1e-3
    unplaced = identifier.identify(data.x.values[:, 40:100, None], refine=True)
    assert not unplaced.familiar.any()


@pytest.mark.long
def test_sensors_in_a_pde():
    problem = pdsl.Problem(
        domain={"x": [0, 0.02], "t": [0, 60]},
        fields="T",
        unknowns={"k": {"range": [10, 40]}, "h": {"range": [300, 1500]}},
        equations="3e6*T_t = k*T_xx",
        conditions=["T(x, 0) = 600", "T_x(0, t) = 0", "-k*T_x(0.02, t) = h*(T(0.02, t) - 300)"],
        noise=0.2,
    )
    sensors = {"x": [0, 0.015]}
    identifier = problem.train(dt=2, sensors=sensors, runs=150, steps=120)
    data = problem.simulate(runs=6, dt=2, sensors=sensors, noise=True)
    rough, fine = (identifier.identify(data, refine=refine) for refine in (False, True))
    assert np.abs(rough["h"].value / data.h - 1).mean() < 0.1
    assert (np.abs(errors(fine, data)) < 4 * np.array([fine[name].stderr for name in fine])).all()
    assert (fine["k"].stderr < 0.02 * data.k).all()


@pytest.mark.long
def test_a_function_of_time_is_read_over_the_window():
    unknowns = {"q": {"of": ["t"], "range": [0, 2], "length": 1}}
    problem = pdsl.Problem(
        domain={"t": [0, 4]}, fields="u", equations="u' = q - u", conditions="u(0) = 1", unknowns=unknowns
    )
    identifier = problem.train(window=20, dt=0.1, runs=500, steps=120, noise=0)
    data = problem.simulate(runs=10, dt=0.1, keep_settled=True).isel(t=slice(10, 30))
    rough, fine = (identifier.identify(data, refine=refine)["q"].value - data.q.values for refine in (False, True))
    assert np.abs(rough).mean() < 0.1 and np.abs(fine).mean() < 2e-3


def test_two_way_standardisation():
    series = torch.randn(2, 30, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    by_time = (series - series.mean(1, keepdim=True)) / series.std(1, correction=0, keepdim=True)
    by_variable = two_way_standardised(series) - by_time
    assert by_variable.mean(2).abs().max() < 1e-5 and (by_variable.std(2, correction=0) - 1).abs().max() < 1e-3
    assert torch.allclose(two_way_standardised(7 * series + 3), two_way_standardised(series), atol=1e-3)


@pytest.mark.parametrize("method", ["cnn-paper", "mlp"])
@pytest.mark.slow
def test_the_papers_networks_learn(oscillator, method):
    history = oscillator.train(method, window=20, dt=0.1, runs=200, steps=150).report["history"]
    assert history[-1][1] < 0.7 * history[0][1]


@pytest.mark.slow
def test_refining_through_a_narrow_pulse():
    problem = pdsl.Problem(
        domain={"t": [0, 2]},
        fields=["u", "v"],
        unknowns={"a": {"range": [1, 2]}},
        equations=["u' = a", "v' = 1e3*exp(-((u - 1)/1e-3)^2)"],
        conditions=["u(0) = 0", "v(0) = 0"],
    )
    identifier = problem.train("cnn", window=16, dt=0.1, runs=100, steps=30, noise=0)
    a, t = np.array([[1.23], [1.57]]), 0.1 * np.arange(16)
    found = identifier.identify(np.stack([a * t, np.sqrt(np.pi) / a * (a * t > 1)], -1), refine=True)
    assert found.familiar.all() and found["a"].value == pytest.approx(a.ravel(), abs=1e-4)

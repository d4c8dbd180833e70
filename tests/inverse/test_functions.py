"""Unknown functions, and their bands."""

import numpy as np
import pytest
import torch

from pdsl import Problem, ProblemError
from pdsl.numerics.cosines import Expansion, Span

ROD = {"domain": {"x": [0, 1], "t": [0, 1]}, "fields": "T"}


def check(function, truth, within, **at):
    lower, upper = function.band(0.95, **at)
    assert np.linalg.norm(function(**at) - truth) < within * np.linalg.norm(truth)
    assert np.mean((lower <= truth) & (truth <= upper)) > 0.7
    assert np.linalg.norm(upper - lower) < 6 * within * np.linalg.norm(truth)


def test_a_surface_flux_from_buried_sensors():
    t = np.linspace(0, 58, 200)
    check(Problem.load("surface_flux").solve()["q"], 1e5 * np.maximum(0, 1 - abs(t - 25) / 15), 0.06, t=t)


def test_a_conductivity_that_follows_the_temperature(measured):
    keys = ROD | {"equations": "T_t = diff(k*T_x, x)", "conditions": ["T(x, 0) = 300", "T(0, t) = 300 + 500*t"]}
    keys["conditions"].append("T_x(1, t) = 0")
    places = {"x": [0.1, 0.3, 0.6, 1], "t": np.linspace(0.02, 1, 50)}
    unknowns = {"k": {"of": "T", "guess": 1, "range": [0.05, 20]}}
    solution = measured(keys, {"k": "T/500 + 0.2*sin(T/100)"}, unknowns, places, ["T"], 0.5).solve()
    heat = np.linspace(320, 750, 50)
    check(solution["k"], heat / 500 + 0.2 * np.sin(heat / 100), 0.015, T=heat)
    assert solution["k"](x=0, t=0.5) == pytest.approx(solution["k"](T=550), rel=1e-4)
    assert solution["k(550)"]() == pytest.approx(solution["k"](T=550))
    with pytest.raises(ProblemError, match="known only where"):
        solution["k"](T=2000)


@pytest.mark.slow
def test_a_coefficient_field(measured):
    keys = {"domain": {"x": [0, 1], "y": [0, 1]}, "fields": "u", "equations": "laplace(u) = r(x, y)*u"}
    x, unknowns = np.linspace(0.05, 0.95, 15), {"r": {"of": ["x", "y"], "range": [0.5, 50]}}
    keys["conditions"] = "u = 1 on boundary"
    solution = measured(keys, {"r": "6 + 4*x*y - 3*y^2"}, unknowns, {"x": x, "y": x}, ["u"], 1e-4).solve()
    check(solution["r"], 6 + 4 * x[:, None] * x - 3 * x**2, 0.02, x=x[:, None], y=x)
    assert solution.to_xarray(x=x, y=x)["r"].values == pytest.approx(solution["r"](x=x[:, None], y=x))


def test_an_initial_state_beside_a_constant(measured):
    keys = ROD | {"equations": "T_t = k*T_xx", "conditions": ["T(x, 0) = f", "T = 0 on boundary"]}
    x, unknowns = np.linspace(0.05, 0.95, 19), {"f": {"of": "x", "guess": 0}, "k": {"guess": 0.2}}
    truth = {"f": "sin(pi*x)*(1 + 3*x^2)", "k": 0.05}
    solution = measured(keys, truth, unknowns, {"x": x, "t": [0.1, 0.5, 1]}, ["T"], 0.005).solve()
    check(solution["f"], np.sin(np.pi * x) * (1 + 3 * x**2), 0.02, x=x)
    assert abs(solution.parameters["k"].value - 0.05) < 3 * solution.parameters["k"].stderr < 0.002


@pytest.mark.slow
def test_the_terms_grow_until_a_narrow_pulse_is_resolved(measured):
    keys = {"domain": {"t": [0, 1]}, "fields": "c", "equations": "c' = f", "conditions": "c(0) = 0"}
    t, unknowns = np.linspace(0, 1, 400), {"f": {"of": "t", "guess": 0}}
    solution = measured(keys, {"f": "exp(-((t - 0.4)/0.01)^2)"}, unknowns, {"t": t}, "c", 1e-5).solve()
    check(solution["f"], np.exp(-(((t - 0.4) / 0.01) ** 2)), 0.04, t=t)


def test_a_force_law_from_an_oscillation(measured):
    keys = {"domain": {"t": [0, 15]}, "fields": ["x", "v"], "equations": ["x' = v", "v' = -f - 0.2*v"]}
    keys["conditions"] = ["x(0) = 2", "v(0) = 0"]
    unknowns, x = {"f": {"of": "x", "guess": 0}}, np.linspace(-1.5, 1.9, 30)
    solution = measured(keys, {"f": "x + x^3/2"}, unknowns, {"t": np.linspace(0, 15, 200)}, "xv", 0.02).solve()
    check(solution["f"], x + x**3 / 2, 0.02, x=x)


def test_the_band_opens_where_no_reading_feels_the_function(measured):
    keys = {"domain": {"t": [0, 5]}, "fields": "u", "equations": "u' = -f*u", "conditions": "u(0) = 1"}
    t, unknowns = np.linspace(0.2, 5, 25), {"f": {"of": "t", "range": [0.01, 20]}}
    rate = measured(keys, {"f": "0.5 + 0.3*t^2"}, unknowns, {"t": t}, "u", 0.03, noise=0.03).solve()["f"]
    (early, late), (early_top, late_top) = rate.band(0.95, t=[0.6, 4.6])
    assert 0.3 < early < 0.608 < early_top < 1
    assert late < 0.1 and late_top > 14  # nothing is left of u by then, so any rate would do


def test_a_range_bounds_the_values():
    keys = Problem.load("surface_flux").statement
    bounded = Problem(**{**keys.source, "unknowns": {"q": {"of": "t", "range": [0, 3e5]}}, "data": keys.data})
    flux = bounded.solve()["q"](t=np.linspace(0, 60, 100))
    assert flux.min() >= 0 and flux.max() == pytest.approx(1e5, rel=0.1)


def test_the_series_has_its_derivatives_and_its_batches():
    spans = [Span(1, 3, 6), Span(0, 2, 5, periodic=True)]
    batch = Expansion.zero(spans).drawn(np.random.default_rng(0), [0.3, 0.3], 4)
    one, (x, y) = batch.with_coefficients(batch.coefficients[2].ravel()), np.random.default_rng(1).random((2, 9))
    assert one([0, 0], x, y) == pytest.approx(one([0, 0], x, y + 2))
    assert one([1, 1], x, y) == pytest.approx((one([0, 1], x + 1e-6, y) - one([0, 1], x - 1e-6, y)) / 2e-6, abs=1e-6)
    assert one.design([1, 0], x, y) @ one.coefficients.ravel() == pytest.approx(one([1, 0], x, y))
    assert batch([0, 0], torch.tensor(x)[None], torch.tensor(y)[None])[2].numpy() == pytest.approx(one([0, 0], x, y))


@pytest.mark.parametrize("periodic", [False, True])
def test_random_draws_have_unit_variance_and_their_length(periodic):
    drawn = Expansion.zero([Span(0, 1, 41, periodic)]).drawn(np.random.default_rng(0), [0.1], 4000)
    covariance = np.cov(drawn([0], np.array([[0.4, 0.5]])).T)
    assert covariance[0] == pytest.approx([1, np.exp(-0.5)], abs=0.07)

"""Fits in which a front passes the sensors, against the same fits by the exact solutions."""

import numpy as np
import pytest
from pytest import approx
from scipy import special
from scipy.optimize import brentq

from pdsl import Problem


def sensors(places, times):
    return [part.ravel() for part in np.meshgrid(places, times, indexing="ij")]


def noisy(values, noise):
    return values + noise * np.random.default_rng(0).normal(size=len(values))


def assert_as_least_squares(estimate, exact, truth, readings, noise):
    """The estimate and its error are those of the exact solution, whose slope at a jump is zero."""
    slopes = (exact(truth * (1 + 1e-7)) - exact(truth)) / (1e-7 * truth)
    error = noise / np.linalg.norm(slopes)
    assert estimate.value == approx(truth + slopes @ (readings - exact(truth)) / (slopes @ slopes), abs=0.6 * error)
    assert 0.8 < estimate.stderr / error < 1.4


def bore(times, readings, **unknown):
    return Problem(
        domain={"x": [0, 1], "t": [0, 1]},
        fields="u",
        equations="u_t + a*u*u_x = 0",
        conditions=["u(x, 0) = if(x < 0.2, 1, 0)", "u(0, t) = 1"],
        unknowns={"a": {"guess": 0.7, "range": [0.2, 2]} | unknown},
        data={"x": 0.5 + 0 * times, "t": times, "u": noisy(readings, 0.02)},
    )


@pytest.mark.slow
def test_a_speed_that_only_an_arrival_shows_is_uniform_between_two_readings():
    times = np.arange(1, 21) / 20
    solution = bore(times, 1.0 * (times > 0.62)).solve(tol=4e-3)
    lowest, highest = 0.6 / 0.65, 0.6 / 0.6
    estimate = solution.parameters["a"]
    assert estimate.value == approx((lowest + highest) / 2, abs=0.006)
    assert estimate.stderr == approx((highest - lowest) / 12**0.5, rel=0.2)
    front = solution["u"].crossing(0.5, t=1)
    assert 0.9 < front.error / (estimate.stderr / 2) < 1.5  # it is at 0.2 + a/2


@pytest.mark.slow
def test_a_dropout_does_not_move_the_arrival():
    times = np.arange(1, 41) / 40
    solution = bore(times, 1.0 * (times > 0.41) * (times != 0.9)).solve(tol=4e-3)
    assert solution.parameters["a"].value == approx(0.6 / 0.4125, abs=0.015)
    assert solution.fit.details["outliers"] == {"u": [36]}


@pytest.mark.slow
def test_the_depth_behind_a_dam():
    x, t = sensors([-0.3, 0.2, 0.5], np.arange(1, 31) / 60)

    def stoker(depth):
        middle = brentq(lambda h: 2 * (depth**0.5 - h**0.5) - (h - 1) * np.sqrt((h + 1) / (2 * h)), 1, depth)
        speed = 2 * (depth**0.5 - middle**0.5) * middle / (middle - 1)
        return np.where(x > speed * t, 1, np.clip((2 * depth**0.5 - x / t) ** 2 / 9, middle, depth))

    readings = noisy(stoker(3), 0.04)
    solution = Problem(
        domain={"x": [-1, 1], "t": [0, 0.5]},
        fields=["h", "q"],
        equations=["h_t + q_x = 0", "q_t + diff(q^2/h + h^2/2, x) = 0"],
        conditions=["h(x, 0) = if(x < 0, depth, 1)", "q(x, 0) = 0", "q = 0 on boundary"],
        unknowns={"depth": {"guess": 2, "range": [1.2, 6]}},
        data={"x": x, "t": t, "h": readings},
    ).solve(tol=5e-3)
    assert_as_least_squares(solution.parameters["depth"], stoker, 3, readings, 0.04)


@pytest.mark.long
def test_a_latent_heat():
    x, t = sensors([0.2, 0.5, 0.8], np.arange(1, 21) / 20)

    def stefan(latent):
        root = brentq(lambda k: k * np.exp(k**2) * special.erf(k) - 1 / np.sqrt(np.pi) / latent, 0.01, 2, xtol=1e-15)
        return np.maximum(1 - special.erf(x / (2 * np.sqrt(t))) / special.erf(root), 0)

    readings = noisy(stefan(1.5), 0.02)
    solution = Problem(
        domain={"x": [0, 2], "t": [0, 1]},
        fields="H",
        define={"T": "min(H, 0) + max(H - latent, 0)"},
        equations="H_t = T_xx",
        conditions=["H(x, 0) = 0", "T(0, t) = 1", "H_x(2, t) = 0"],
        unknowns={"latent": {"guess": 0.8, "range": [0.1, 10]}},
        data={"x": x, "t": t, "T": readings},
    ).solve("fv", tol=1e-2)
    assert_as_least_squares(solution.parameters["latent"], stefan, 1.5, readings, 0.02)


@pytest.mark.slow
def test_the_conductivity_of_a_dry_soil():
    """With a diffusivity in proportion to the moisture, a wetting front can travel unchanged."""
    x, t = sensors([0.2, 0.4, 0.6], np.arange(1, 21) / 20)
    readings = noisy(np.maximum(t - x, 0), 0.01)
    solution = Problem(
        domain={"x": [0, 2], "t": [0, 1]},
        fields="theta",
        equations="theta_t = diff(k*theta*theta_x, x)",
        conditions=["theta(x, 0) = 0", "theta(0, t) = t", "theta(2, t) = 0"],
        unknowns={"k": {"guess": 0.4, "range": [0.05, 2.5]}},
        data={"x": x, "t": t, "theta": readings},
    ).solve("fv", tol=1e-2)
    assert_as_least_squares(solution.parameters["k"], lambda k: np.maximum(t - x / k**0.5, 0), 1, readings, 0.01)

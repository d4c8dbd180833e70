"""Fits and batches in which the unknowns move a jump: a dose's time, a threshold, a restitution, a delay."""

from math import factorial

import numpy as np
import pytest
from pytest import approx

from pdsl import Problem

TIMES = np.linspace(0.05, 1.5, 30)
NOISE = 1e-3


def bouncing(restitution, floor):
    """Heights and then speeds."""
    fall = np.sqrt(2 * (1 - floor) / 9.8)
    starts = np.append(-fall, fall + 2 * fall * np.cumsum([0, *restitution ** np.arange(1, 9)]))
    number = np.searchsorted(starts, TIMES) - 1
    speeds = 9.8 * fall * restitution**number
    ages = TIMES - starts[number]
    return np.array([floor + speeds * ages - 4.9 * ages**2, speeds - 9.8 * ages])


def dosed(rate, time):
    return np.array([np.exp(-rate * TIMES) + (time <= TIMES) * np.exp(rate * (time - TIMES))])


def delayed(gain, delay):
    return sum((-gain * (TIMES[None] - (k - 1) * delay).clip(0)) ** k / factorial(k) for k in range(12))


CASES = {
    "event": (
        {
            "fields": ["y", "v"],
            "equations": ["y' = v", "v' = -9.8"],
            "conditions": ["y(0) = 1", "v(0) = 0"],
            "events": "v = -a*v when y < b",
        },
        bouncing,
        {"a": 0.8, "b": 0.1},
    ),
    "dose": (
        {"fields": "u", "equations": "u' = delta(t - b) - a*u", "conditions": "u(0) = 1"},
        dosed,
        {"a": 2, "b": 0.725},
    ),
    "delay": (
        {"fields": "u", "equations": "u' = -a*u(t - b)", "conditions": "u = 1 where t <= 0"},
        delayed,
        {"a": 2, "b": 0.5},
    ),
}


@pytest.mark.parametrize("kind", [pytest.param("event", marks=pytest.mark.slow), "dose", "delay"])
def test_a_fit_has_the_standard_errors_of_the_closed_form(kind):
    keys, formula, truth = CASES[kind]
    values = np.array([*truth.values()], float)
    readings = formula(*values)
    readings += NOISE * np.random.default_rng(0).standard_normal(readings.shape)
    unknowns = {name: {"range": [0.9 * value, 1.1 * value], "guess": 1.002 * value} for name, value in truth.items()}
    data = {"t": TIMES, **dict(zip(keys["fields"], readings))}
    estimates = Problem(domain={"t": [0, 1.5]}, unknowns=unknowns, data=data, noise=NOISE, **keys).solve().parameters
    best = np.array([float(estimates[name]) for name in truth])
    slopes = np.array([(formula(*(best + step)) - formula(*(best - step))).ravel() / 2e-7 for step in 1e-7 * np.eye(2)])
    errors = NOISE * np.sqrt(np.diag(np.linalg.inv(slopes @ slopes.T)))
    assert [estimates[name].stderr for name in truth] == approx(errors, rel=1e-3)
    assert (np.abs(best - values) < 4 * errors).all()


@pytest.mark.parametrize("kind", CASES)
def test_each_run_of_a_batch_has_its_own_jumps(kind):
    keys, formula, truth = CASES[kind]
    moved = truth["b"] * np.array([0, 0.77, 1.23]) + (kind == "delay") * 0.2
    batch = Problem(domain={"t": [0, 1.5]}, parameters=truth, **keys).solve_batch({"b": moved}, {"t": TIMES})
    expected = np.array([formula(truth["a"], value)[0] for value in moved])
    assert batch[keys["fields"][0]].numpy() == approx(expected, abs=1e-5)


@pytest.mark.slow
def test_simulated_runs():
    keys, formula, _ = CASES["event"]
    problem = Problem(domain={"t": [0, 1.5]}, parameters={"b": 0}, unknowns={"a": {"range": [0.7, 0.9]}}, **keys)
    runs = problem.simulate(runs=3, dt=0.05)
    assert runs["y"].values[:, 1:] == approx(np.array([formula(value, 0)[0] for value in runs["a"].values]), abs=1e-6)

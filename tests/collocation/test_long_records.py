"""Linear problems that are driven by hundreds of readings, whose steps are solved many at a time."""

import numpy as np
import pytest
from pytest import approx
from scipy.signal import lsim

from pdsl import Problem
from pdsl.solvers.transient.long_records import LongRecord

HOURS = np.arange(201.0)
READINGS = 290 + np.cumsum(np.random.default_rng(0).normal(size=len(HOURS)))


@pytest.fixture
def blocks(monkeypatch):
    """The blocks that have been solved."""
    found = []
    block = LongRecord.block
    monkeypatch.setattr(LongRecord, "block", lambda *arguments: found.append(block(*arguments)) or found[-1])
    return lambda: [part for part in found if part]


def driven(equations, conditions, fields="u", times=HOURS, **domain):
    tables = {"g": {"points": times, "values": READINGS}}
    span = {**domain, "t": [0, times[-1]]}
    return Problem(domain=span, fields=fields, tables=tables, equations=equations, conditions=conditions)


def wall_by_modes(x, diffusivity):
    """A wall that starts at the first reading and is insulated at x = 1, at each hour, by its sine series."""
    waves = np.pi * (np.arange(4000) + 0.5)
    rates = diffusivity * waves**2
    modes = np.zeros(len(waves))
    lags = [0.0]
    for slope in np.diff(READINGS):
        modes = modes * np.exp(-rates) + 2 * slope / waves * np.expm1(-rates) / rates
        lags.append(modes @ np.sin(waves * x))
    return READINGS + lags


@pytest.mark.parametrize("tol", [1e-4, 1e-6])
def test_a_wall_follows_its_series(blocks, tol):
    conditions = ["u(0, t) = g(t)", "u_x(1, t) = 0", f"u(x, 0) = {float(READINGS[0])!r}"]
    solution = driven("u_t = 0.05*u_xx", conditions, x=[0, 1]).solve(tol=tol)
    assert blocks()
    for x in (0.02, 0.3, 1.0):
        assert solution["u"](x=x, t=HOURS) == approx(wall_by_modes(x, 0.05), abs=tol * READINGS.std())


@pytest.mark.parametrize(
    ("matrix", "in_blocks"),
    [([[-30, 1], [0.5, -0.6]], True), ([[-0.01, 8], [-8, -0.01]], False), ([[0.05, 0], [1, -1]], False)],
    ids=["stiff", "ringing", "growing"],
)
def test_a_network_follows_its_exponentials(blocks, matrix, in_blocks):
    (a, b), (c, d) = matrix
    equations = [f"u' = {a}*u + {b}*v + g(t)", f"v' = {c}*u + {d}*v"]
    times = HOURS / 2
    solution = driven(equations, ["u(0) = 0", "v(0) = 0"], ["u", "v"], times).solve()
    truth = lsim((matrix, [[1], [0]], [[0, 1]], [[0]]), READINGS, times)[1]
    assert bool(blocks()) == in_blocks
    assert solution["v"](t=times) == approx(truth, abs=1e-4 * truth.std())


def test_a_pulse_among_the_readings_adds_its_heat(blocks):
    source = "if(abs(t - 150.3) < 1e-3, 500, 0)"
    conditions = ["-u_x(0, t) = (g(t) - 290)/100", "u_x(1, t) = 0", "u(x, 0) = 0"]
    solution = driven(f"u_t = u_xx + {source}", conditions, x=[0, 1]).solve()
    assert blocks()
    assert solution["integral(u, x, 0, 1)"](t=200) == approx(1 + np.trapezoid(READINGS - 290) / 100, rel=1e-6)


def test_a_fit_to_a_long_record_finds_the_diffusivity():
    conditions = ["u(0, t) = g(t)", "u_x(1, t) = 0", f"u(x, 0) = {float(READINGS[0])!r}"]
    noisy = wall_by_modes(0.3, 0.05) + np.random.default_rng(1).normal(0, 0.02, len(HOURS))
    problem = Problem(
        domain={"x": [0, 1], "t": [0, 200]},
        fields="u",
        tables={"g": {"points": HOURS, "values": READINGS}},
        unknowns={"a": {"range": [0.001, 1]}},
        equations="u_t = a*u_xx",
        conditions=conditions,
    )
    found = problem.with_data({"x": 0.3 + 0 * HOURS, "t": HOURS, "u": noisy}).solve().parameters["a"]
    assert found.value == approx(0.05, abs=3 * found.stderr)
    assert found.stderr < 2e-4


def test_a_field_that_starts_at_rest_is_solved_in_blocks(blocks):
    solution = driven("u' = if(t > 3, g(t), 0)", "u(0) = 0").solve()
    assert blocks() and solution.report.details["steps"] < 2 * len(HOURS)
    assert solution["u"](t=HOURS[-1]) == approx(np.trapezoid(READINGS[3:]), rel=1e-9)

"""Adams steps in C: the same runs as numpy's, under the same checks."""

import numpy as np
import pytest

import pdsl
from pdsl.numerics import native
from pdsl.numerics.compiled_adams import CompiledSteps
from pdsl.solvers.batches import ode_runs, polynomial_rates


@pytest.fixture
def compiled(monkeypatch):
    """Compiles however small the work. It gives the length of each block of steps that was taken in C."""
    if not native.compiled("int nothing;"):
        pytest.skip("no C compiler")
    lengths, original = [], CompiledSteps.__call__
    monkeypatch.setattr(ode_runs, "_WORTH_COMPILING", 0)
    monkeypatch.setattr(CompiledSteps, "__call__", lambda *given: lengths.append(len(given[3])) or original(*given))
    return lengths


def swinging(**settings):
    """The worst error in seven runs, which do not fill the vectors, of a system with a variable that is not kept."""
    data = pdsl.Problem(
        domain={"t": [0, 10]},
        fields=["x", "y"],
        unknowns={"k": {"range": [1, 4]}},
        equations=["x'' = -k*x", "y' = x^2 - 1/2"],
        conditions=["x(0) = 1", "x'(0) = 0", "y(0) = 0"],
    ).simulate(runs=7, dt=0.02, **settings)
    rate = np.sqrt(data.k)
    misses = [data.x - np.cos(rate * data.t), data.y - np.sin(2 * rate * data.t) / (4 * rate)]
    return max(float(abs(miss).max()) for miss in misses)


def test_compiled_steps_are_right_on_any_number_of_threads(compiled, monkeypatch):
    monkeypatch.setattr("pdsl.numerics.compiled_adams._STEPS_A_THREAD", 1)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert swinging() < 1e-6 and max(compiled) > 100


def test_a_loop_with_other_rates_fails_its_first_block(compiled, monkeypatch):
    original = polynomial_rates.PolynomialRates.values
    monkeypatch.setattr(polynomial_rates.PolynomialRates, "values", lambda *given: 1.1 * original(*given))
    assert swinging() < 1e-4 and max(compiled) == 20


@pytest.mark.slow
def test_runs_that_blow_up_leave_the_compiled_steps(compiled):
    keys = {"domain": {"t": [0, 2]}, "fields": "u", "equations": "u' = 1 + k*u^2", "conditions": "u(0) = 0"}
    data = pdsl.Problem(**keys, unknowns={"k": {"range": [0.1, 0.9]}}).simulate(runs=12, dt=0.005)
    assert compiled and data.attrs["diverged"] > 0 and data.k.max() < (np.pi / 4) ** 2
    assert abs(data.u * np.sqrt(data.k) / np.tan(np.sqrt(data.k) * data.t) - 1).max() < 1e-4


def unstable(end, dt):
    """Runs whose errors grow as e^t, and the size of those."""
    data = pdsl.Problem(
        domain={"t": [0, end]},
        fields=["x", "y", "u"],
        unknowns={"k": {"range": [6, 9]}},
        equations=["x' = k*y", "y' = -k*x", "u' = u - x + k*y + (x^2 + y^2 - 1)"],
        conditions=["x(0) = 0", "y(0) = 1", "u(0) = 0"],
    ).simulate(runs=6, dt=dt)
    return data, abs(data.u - np.sin(data.k * data.t))


@pytest.mark.slow
def test_errors_that_grow_are_brought_within_tol(compiled):
    data, misses = unstable(12, 0.01)
    assert compiled and (misses**2).mean("t").max() ** 0.5 < 1e-4 and "accurate_until" not in data.attrs


@pytest.mark.slow
def test_runs_whose_errors_cannot_be_cured_say_how_long_they_hold(compiled):
    data, misses = unstable(30, 0.025)
    held = data.t < data.attrs["accurate_until"]
    assert held.sum() > 40 and misses.where(held).max() < 1e-3 < misses.max()

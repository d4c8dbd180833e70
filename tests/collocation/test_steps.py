"""Steps depend on no unit and no origin, and pass over no pole and no switch."""

import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.special import erf, erfc

from pdsl import ConvergenceError, Problem
from pdsl.solvers.transient.step_size import StepSizeController


def solve(span, equations, conditions, fields="u"):
    return Problem(domain={"t": span}, fields=fields, equations=equations, conditions=conditions).solve("fd")


@pytest.mark.slow
@pytest.mark.parametrize("start", [0, 1, -1e3])
def test_a_huge_rate_at_the_start(start):
    solution = solve([start, start + 1], "u' = 1e50/u", f"u({start}) = 1e6")
    assert solution["u"](t=start + 0.5) == pytest.approx(1e25, rel=1e-4)


def test_a_transient_that_is_shorter_than_the_rounding_of_time():
    solution = solve([1e4, 1e4 + 10], "u' = -1e13*(u^3 - 1 - (t - 1e4))", "u(1e4) = 5")
    assert solution["u"](t=[1e4, 1e4 + 7]) == pytest.approx([5, 2], rel=1e-4)


@pytest.mark.parametrize("rate", ["u/(1e-6 + u)", "u/(1e-12 + u)", "1/(1 + 1e-9/u)", "u^2/(1e-16 + u^2)"])
def test_a_saturated_uptake_stops_when_nothing_is_left(rate):
    assert solve([0, 3], f"u' = -{rate}", "u(0) = 1")["u"](t=[0.5, 2, 3]) == pytest.approx([0.5, 0, 0], abs=1e-4)


def test_a_weak_pole_ends_the_solution():
    with pytest.raises(ConvergenceError, match="t = 1"):
        solve([0, 3], "u' = -1 - 1e-12/u", "u(0) = 1")


def test_a_removable_singularity_is_crossed_in_few_steps():
    solution = solve(
        [0, 2], ["u' = -1", "w' = u/(1 - exp(-u)) - u/(exp(u) - 1) + 1"], ["u(0) = 0.9", "w(0) = 0"], ["u", "w"]
    )
    assert solution["w"](t=2) == pytest.approx(1.8, rel=1e-6)
    assert solution.report.details["steps"] < 10


def test_a_quotient_inside_a_bounded_function_is_no_pole():
    solution = solve([0, 2], ["u' = -1", "w' = atan(1/u)"], ["u(0) = 1", "w(0) = 0"], ["u", "w"])
    assert solution["w"](t=[1, 2]) == pytest.approx([np.pi / 4 + np.log(2) / 2, 0], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("gap", [1e-3, 1e-5])
def test_a_brief_crossing_of_a_threshold_counts(gap):
    equations = ["u'' = -u", f"w' = if(u > 1 - {gap}, 1, 0)"]
    solution = solve([0, 10], equations, ["u(0) = 0", "u'(0) = 1", "w(0) = 0"], ["u", "w"])
    assert solution["w"](t=10) == pytest.approx(4 * np.arccos(1 - gap), rel=3e-4)


def test_a_smooth_cycle_takes_few_steps_and_keeps_its_invariant():
    solution = Problem.load("lotka_volterra").solve("fd", tol=1e-7)
    r, p = (solution[name](t=np.linspace(0, 10, 500)) for name in "rp")
    assert np.ptp(0.02 * r - 1.06 * np.log(r) + 0.04 * p - 2 * np.log(p)) < 1e-7
    assert solution.report.details["steps"] < 20


@pytest.mark.parametrize("follows_a_break", [False, True])
def test_a_step_whose_error_has_no_value_is_cut(follows_a_break):
    assert 0 < StepSizeController(8, 1.0, wary=False).after_rejection(0.1, np.nan, follows_a_break) < 0.05


@pytest.mark.slow
def test_neumanns_solidification_of_a_warm_liquid():
    def imbalance(rate):
        return np.exp(-(rate**2)) * (1 / erf(rate) - 1 / erfc(rate)) - rate * np.sqrt(np.pi)

    problem = Problem(
        domain={"x": [0, "s(t)"], "y": ["s(t)", "inf"], "t": [0, 1]},
        fields={"u": ["x", "t"], "v": ["y", "t"], "s": ["t"]},
        equations=["u_t = u_xx", "v_t = v_yy", "s' = u_x(s(t), t) - v_y(s(t), t)"],
        conditions=["u(0, t) = -1", "u(s(t), t) = 0", "v(s(t), t) = 0", "v(inf, t) = 1", "v(y, 0) = 1", "s(0) = 0"],
    )
    front = problem.solve(tol=1e-2, max_seconds=300)["s"](t=1)
    assert front == pytest.approx(2 * brentq(imbalance, 0.01, 2), rel=1e-3)


@pytest.mark.parametrize("rate", [16, 20, 26])
def test_passes_share_no_bias_that_an_unstable_solution_amplifies(rate):
    seed = np.exp(-rate)
    problem = Problem(
        domain={"t": [0, 1]}, fields="u", equations=f"u' = {rate}*(u - sin(t)) + cos(t)", conditions=f"u(0) = {seed}"
    )
    tol = 0.1 * np.finfo(float).eps / seed
    times = np.linspace(0, 1, 400)
    truth = np.sin(times) + seed * np.exp(rate * times)
    assert np.sqrt(np.mean((problem.solve("fd", tol=tol)["u"](t=times) - truth) ** 2)) < tol * truth.std()

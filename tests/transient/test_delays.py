"""Delays, against closed forms."""

from math import exp, factorial, pi, sin, sqrt

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from pdsl import ConvergenceError, Problem, ProblemError
from pdsl.compiler.audit import Answer, audit

DRAWN = settings(max_examples=6, deadline=None, derandomize=True, database=None)
ONE = "u = 1 where t <= 0"
SINE = "u = sin(t) where t <= 0"


def in_time(end, equations, conditions, fields="u", **keys):
    return Problem(domain={"t": [0, end]}, fields=fields, equations=equations, conditions=conditions, **keys)


def feedback(time, gain, delay):
    """The solution of u' = -gain*u(t - delay) with the history 1, by the method of steps."""
    return sum((-gain * (time - (k - 1) * delay)) ** k / factorial(k) for k in range(int(time / delay) + 2))


@DRAWN
@given(st.floats(-1, 2), st.floats(0.1, 3))
def test_delayed_feedback(gain, delay):
    times = np.linspace(0, 5, 11)
    expected = [feedback(time, gain, delay) for time in times]
    solution = in_time(5, f"u' = -({gain})*u(t - {delay})", ONE).solve(tol=1e-7)
    assert solution["u"](t=times) == approx(expected, abs=1e-6 * np.ptp(expected) + 1e-12)


@pytest.mark.parametrize(
    ("equation", "conditions", "end", "expected"),
    [
        ("u' = -u(t - pi/2)", SINE, 10, sin(10)),
        ("u' = cos(t) + sin(t - 0.001) - u(t - 0.001)", SINE, 10, sin(10)),
        ("u' = cos(t) - 1e4*(u - sin(t)) + 5e3*(u(t - 1) - sin(t - 1))", SINE, 5, sin(5)),
        ("u'' + u + 0.2*u'(t - 2*pi) = 0.2*cos(t)", SINE, 10, sin(10)),
        ("u' = cos(t) + u(t - 1 - u^2) - sin(t - 1 - sin(t)^2)", SINE, 3, sin(3)),
        ("u' = u + u'(t - 1)", ONE, 2, exp(2) + exp(1)),
        ("u' = u(t - 1) + u(t - 1.5)", ["u = 0 where t < 0", "u(0) = 1"], 2, 2.5),
        ("u' = u(t/2)*exp(t/2)", "u(0) = 1", 2, exp(2)),
        ("u' = -u(floor(t))/2", "u(0) = 1", 4, 1 / 16),
        ("u' = u(t - 2 + u)", ["u = 0 where t < 0", "u(0) = 1"], 1.5, 1 + 0.5),
        ("u' = u(t - 17)", "u = 1e3*exp(-((t + 3)/1e-3)^2) where t <= 0", 16, sqrt(pi)),
    ],
)
def test_each_kind_of_delay(equation, conditions, end, expected):
    solution = in_time(end, equation, conditions).solve()
    assert solution["u"](t=end) == approx(expected, abs=1e-5)
    assert list(solution.fields) == ["u"]


def test_steps_end_at_the_breaks_that_delays_pass_on():
    edges = in_time(3, "u' = -u(t - 1) - u(t - 0.7)", ONE).solve().fields["u"].breaks("t")
    assert all(np.isclose(edges, time, rtol=0, atol=1e-12).any() for time in (0.7, 1, 1.4, 1.7, 2, 2.1, 2.4))


def test_a_long_step_does_not_stride_over_a_pulse_in_the_past():
    equations = ["a' = 2e4*(3 - t)*exp(-((t - 3)/0.01)^2)", "b' = a(t - 17.3)"]
    solution = in_time(30, equations, ["a = 0 where t <= 0", "b(0) = 0"], ["a", "b"]).solve()
    assert solution["b"](t=30) == approx(0.01 * sqrt(pi))


def test_the_jumps_of_events_and_impulses_are_passed_on():
    conditions = ["a = 0 where t <= 0", "b(0) = 0"]
    equations = ["a' = delta(t - 0.3)", "b' = a(t - 1)"]
    solution = in_time(3, equations, conditions, ["a", "b"], events="a = 0 when b > 0.2").solve(tol=1e-9)
    assert solution["b"](t=3) == approx(1.2, abs=1e-9)


@pytest.mark.parametrize("method", ["fd", pytest.param("fem", marks=pytest.mark.slow)])
@pytest.mark.parametrize("term", ["-u(x, t - 1)", "u_xx(x, t - 1)/pi^2", "-sin(pi*x)*u(0.5, t - 1)"])
def test_a_delay_in_a_pde(method, term):
    solution = Problem(
        domain={"x": [0, 1], "t": [0, 2]},
        fields="u",
        equations=f"u_t = u_xx/pi^2 + {term}",
        conditions=["u = 0 on boundary", "u = sin(pi*x) where t <= 0"],
    ).solve(method)
    assert solution["u"](x=0.5, t=2) == approx(1 + 2 * exp(-2) - 4 * exp(-1), abs=1e-5)


@pytest.mark.parametrize("method", ["fd", pytest.param("fem", marks=pytest.mark.slow)])
def test_a_delay_in_a_condition(method):
    solution = Problem(
        domain={"x": [0, 1], "t": [0, 1]},
        fields="u",
        equations="u_t = u_xx",
        conditions=["u_x(0, t) = 0", "u_x(1, t) = -tan(1)*exp(-0.3)*u(1, t - 0.3)", "u = exp(-t)*cos(x) where t <= 0"],
    ).solve(method)
    assert solution["u"](x=0, t=1) == approx(exp(-1), abs=1e-5)


def test_a_delay_that_turns_negative_is_an_error():
    with pytest.raises(ConvergenceError, match="would read the future"):
        in_time(5, "u' = u(t - u)/100 - 1", ONE).solve()


def test_a_history_must_not_leave_its_table():
    tables = {"g": {"points": [-0.5, 0], "values": [0, 1]}}
    with pytest.raises(ProblemError, match=r"spans -0\.5 to 0"):
        in_time(2, "u' = -u(t - 1)", "u = g(t) where t <= 0", tables=tables).solve()


@pytest.mark.parametrize(
    ("equation", "history"), [("u' = -u(t - 1.02)", ONE), ("u' = -u(t - 1)", "u = 1 + t/50 where t <= 0")]
)
def test_the_audit_catches_a_wrong_delay_or_history(equation, history):
    solution = in_time(4, equation, history).solve()
    stated = in_time(4, "u' = -u(t - 1)", ONE).statement
    assert audit(Answer(stated, solution.fields, solution.companion, solution.report.scales, 1e-4)).defects

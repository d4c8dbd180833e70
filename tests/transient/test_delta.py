"""Impulses written with `delta`, against closed forms."""

from math import cosh, exp, pi, sin, sinh, tanh

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from pdsl import ConvergenceError, Problem, ProblemError

DRAWN = settings(max_examples=6, deadline=None, derandomize=True, database=None)
HELD = ["u(0, t) = 0", "u(1, t) = 0"]
COLD = "u(x, 0) = 0"
MODES = pi * np.arange(1, 50)


def in_time(end, equations, conditions, fields="u"):
    return Problem(domain={"t": [0, end]}, fields=fields, equations=equations, conditions=conditions)


def on_a_line(equation, conditions=(), **keys):
    return Problem(domain={"x": [0, 1]}, fields="u", equations=equation, conditions=list(conditions), **keys)


def slab(equation, conditions):
    return Problem(domain={"x": [0, 1], "t": [0, 0.3]}, fields="u", equations=equation, conditions=conditions)


@DRAWN
@given(st.floats(0.1, 2), st.integers(1, 30), st.sampled_from([0, 0.25, 0.5]))
def test_repeated_doses_add_up_and_are_read_from_after_each(rate, tenths, phase):
    period = tenths / 10
    doses = np.round(period * (np.arange(6) + phase), 6)
    solution = in_time(doses[-1] + 0.05, f"u' = delta(mod(t, {period}) - {doses[0]}) - {rate}*u", "u(0) = 0").solve()
    assert solution["u"](t=doses) == approx(np.cumsum(np.exp(-rate * period * np.arange(6))), abs=1e-4)


@DRAWN
@given(st.floats(0.05, 0.95), st.floats(0.5, 5))
def test_a_greens_function(place, k):
    solution = on_a_line(f"{k}^2*u - u'' = delta(x - {place})", ["u(0) = 0", "u'(1) = 0"]).solve()
    assert solution["u"](x=place) == approx(sinh(k * place) * cosh(k * (1 - place)) / (k * cosh(k)), rel=1e-5)


@pytest.mark.parametrize("impulse", ["delta(t)", "delta(-t)", "2*delta(2*t)", "diff(if(t > 0, 1, 0), t)"])
def test_initial_conditions_hold_just_before_an_impulse_at_the_start(impulse):
    solution = in_time(2, f"2*u'' + 2*u = {impulse}", ["u(0) = 0", "u'(0) = 1"]).solve()
    assert solution["u"](t=2) == approx(1.5 * sin(2), abs=1e-6)
    assert "just before the impulse" in solution.report.notes[0]


def test_an_impulse_at_the_start_is_shared_as_the_masses_say():
    solution = in_time(1, ["2*a' + b' = 3*delta(t)", "a' + 2*b' = 0"], ["a(0) = 0", "b(0) = 0"], ["a", "b"]).solve()
    assert (solution["a"](t=1), solution["b"](t=1)) == approx((2, -1))


def test_a_kicked_rotor_follows_the_standard_map():
    angle, speed = 0.5, 0.3
    for _ in range(6):
        speed += 0.8 * sin(angle)
        angle += speed
    solution = in_time(6, "u'' = 0.8*sin(u)*delta(mod(t, 1))", ["u(0) = 0.5", "u'(0) = 0.3"]).solve()
    assert solution["u"](t=6) == approx(angle, abs=1e-5)


def test_a_spring_at_a_point_needs_no_refinement():
    solution = on_a_line("5*u*delta(x - 0.5) - u'' = 1", ["u(0) = 0", "u(1) = 0"]).solve()
    assert solution["u"](x=0.5) == approx(1 / 18)
    assert len(solution.report.history) == 2


def test_an_impulse_on_a_ring_is_the_only_one():
    assert on_a_line("u - u'' = delta(x - 0.3)", periodic="x").solve()["u"](x=0.3) == approx(0.5 / tanh(0.5))


@pytest.mark.parametrize("method", ["fd", pytest.param("fem", marks=pytest.mark.slow)])
def test_doses_that_are_spread_in_space(method):
    solution = slab("u_t = u_xx + sin(pi*x)*delta(mod(t, 0.2))", [*HELD, COLD]).solve(method)
    assert solution["u"](x=0.5, t=0.3) == approx(exp(-0.3 * pi**2) + exp(-0.1 * pi**2), abs=1e-5)


@pytest.mark.parametrize(
    ("equation", "start", "time", "tol"),
    [
        ("u_t = u_xx", "u(x, 0) = delta(x - 0.3)", 0.1, 1e-4),
        pytest.param("u_t = u_xx + delta(x - 0.3)*delta(t - 0.1)", COLD, 0.2, 1e-6, marks=pytest.mark.slow),
    ],
)
def test_the_heat_kernel(equation, start, time, tol):
    solution = slab(equation, [*HELD, start]).solve(tol=tol)
    expected = np.sum(2 * np.sin(0.3 * MODES) * np.sin(0.5 * MODES) * np.exp(-0.1 * MODES**2))
    assert solution["u"](x=0.5, t=time) == approx(expected, abs=1e-5)
    assert "is spread over 3e-10" in solution.report.notes[0]


@pytest.mark.slow
def test_a_flash_on_one_face():
    solution = slab("u_t = u_xx", ["-u_x(0, t) = delta(t)", "u_x(1, t) = 0", COLD]).solve()
    assert solution["u"](x=1, t=0.1) == approx(1 + 2 * np.sum(np.cos(MODES) * np.exp(-0.1 * MODES**2)), abs=1e-5)


def test_an_impulse_at_an_end_is_refused_unless_a_support_takes_it():
    with pytest.raises(ProblemError, match="right at the end x = 1"):
        on_a_line("-u'' = delta(x - 1)", ["u(0) = 0", "u'(1) = 0"])
    with pytest.raises(ProblemError, match="Shift the interval"):
        on_a_line("u - u'' = delta(x)", periodic="x")
    assert on_a_line("-u'' = delta(mod(x, 0.5))", ["u(0) = 0", "u(1) = 0"]).solve()["u"](x=0.5) == approx(0.25)


@pytest.mark.parametrize("time", [0, 1])
def test_a_coefficient_that_jumps_with_its_impulse_is_refused(time):
    with pytest.raises(ProblemError, match=r"is an event|Put that effect into the initial"):
        in_time(2, f"u' = -0.5*u*delta(t - {time})", "u(0) = 1").solve()


def test_a_blow_whose_waves_cannot_be_followed_is_refused_at_once():
    conditions = [*HELD, COLD, "u_xx(0, t) = 0", "u_xx(1, t) = 0", "u_t(x, 0) = delta(x - 0.5)"]
    with pytest.raises(ConvergenceError, match="Allow a tol of 1e-2"):
        slab("u_tt + u_xxxx = 0", conditions).solve()
    with pytest.raises(ProblemError, match="no finite mean square"):
        Problem(
            domain={"x": [-1, 1], "y": [-1, 1], "t": [0, 1]},
            fields="u",
            equations="u_t = laplace(u)",
            conditions=["u = 0 on boundary", "u(x, y, 0) = delta(x)*delta(y)"],
        )

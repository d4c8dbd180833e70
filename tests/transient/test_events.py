"""Events, against closed forms."""

from dataclasses import replace
from math import cos, exp, log, pi, sqrt

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

import pdsl
from pdsl import ConvergenceError, Problem, ProblemError
from pdsl.compiler.audit import Answer, audit
from pdsl.solvers import FiniteDifferences

DRAWN = settings(max_examples=6, deadline=None, derandomize=True, database=None)
FALL = sqrt(2 / 9.8)  # from a height of one


def in_time(end, fields, equations, conditions, events, **keys):
    return Problem(
        domain={"t": [0, end]}, fields=fields, equations=equations, conditions=conditions, events=events, **keys
    )


def ball(end, events="v = -0.8*v when y < 0", height=1, **keys):
    return in_time(end, ["y", "v"], ["y' = v", "v' = -9.8"], [f"y(0) = {height}", "v(0) = 0"], events, **keys)


def counting(rate, start, inequality):
    conditions = [f"y(0) = {start}", "n(0) = 0"]
    return in_time(10, ["y", "n"], [f"y' = {rate}", "n' = 0"], conditions, f"n = n + 1 when {inequality}")


def times_of(solution):
    return next(iter(solution.report.details["events"].values()))


@DRAWN
@given(st.floats(0.3, 1), st.floats(-50, 50), st.integers(1, 6))
def test_a_ball_bounces_at_the_right_times(restitution, floor, count):
    flights = 2 * FALL * restitution ** np.arange(1, count + 1)
    bounces = FALL + np.cumsum([0, *flights])
    event = f"v = -{restitution}*v when y < {floor}"
    solution = ball(bounces[-1] - flights[-1] / 2, event, height=floor + 1).solve()
    assert times_of(solution) == approx(bounces[:-1], abs=1e-9)
    assert solution["y"](t=bounces[1:] - flights / 2) - floor == approx((flights / 2 / FALL) ** 2, abs=1e-9)


@DRAWN
@given(st.floats(1.05, 4), st.floats(-1, 0.8))
def test_a_neuron_fires_with_its_period(current, reset):
    period = log((current - reset) / (current - 1))
    problem = in_time(4.5 * period, "V", f"V' = {current} - V", f"V(0) = {reset}", f"V = {reset} when V >= 1")
    assert times_of(problem.solve()) == approx(period * np.arange(1, 5), rel=1e-7)


def test_a_thermostat_is_solved_to_a_tol_whose_square_rounding_would_hide():
    equations = ["T' = 10*heat - 0.5*(T - 10)", "heat' = 0"]
    events = ["heat = 0 when T > 21", "heat = 1 when T < 19"]
    solution = in_time(3, ["T", "heat"], equations, ["T(0) = 15", "heat(0) = 1"], events).solve(tol=1e-10)
    assert times_of(solution) == approx(2 * log(15 / 9) + 4 * log(11 / 9) * np.arange(3), abs=1e-10)
    assert not solution.report.notes


@pytest.mark.parametrize(
    ("rate", "start", "inequality", "count"),
    [
        ("0.01", 0.5, "sin(3*t) > y", 5),
        ("1", 0, "exp(-1e10*(y - 3.3)^2) > 0.5", 1),
        ("cos(t)", 0, "y > 0.999999", 2),
        ("0.5", 0.6, "mod(y, 1) < 0.5", 5),
        ("cos(t)", 0, "y > 0.5 or y < -0.5", 4),
    ],
)
def test_no_crossing_is_missed_or_counted_twice(rate, start, inequality, count):
    assert counting(rate, start, inequality).solve()["n"](t=10) == approx(count)


def test_an_inequality_that_holds_from_the_start_waits_and_says_so():
    solution = counting("cos(t)", 0, "y < 0.5").solve()
    assert times_of(solution) == approx([5 * pi / 6, 17 * pi / 6])
    assert "holds from the start" in solution.report.notes[0]


def test_an_event_at_the_very_start():
    solution = in_time(1, "y", "y'' = -1", ["y(0) = 0", "y'(0) = -1"], "y' = -y' when y < 0").solve()
    assert solution["y"](t=1) == approx(0.5)


def test_events_at_given_times_are_read_from_after_them():
    solution = in_time(0.65, "C", "C' = 0", "C(0) = 0", "C = C + 1 when mod(t, 0.1) < 0.05").solve()
    assert solution["C"](t=np.arange(7) / 10) == approx(np.arange(7))


def test_events_at_one_instant_all_read_the_state_before_it():
    events = ["a = b when t > 1", "b = a when 2*t > 2"]
    solution = in_time(2, ["a", "b"], ["a' = 0", "b' = 0"], ["a(0) = 1", "b(0) = 2"], events).solve()
    assert (solution["a"](t=2), solution["b"](t=2)) == approx((2, 1))


def test_what_an_event_or_an_impulse_makes_true_happens_at_once():
    events = ["a = 0, b = b + 2 when a > 1", "b = b - 5 when b > 1"]
    solution = in_time(2, ["a", "b"], ["a' = 3*delta(t - 1)", "b' = 0"], ["a(0) = 0", "b(0) = 0"], events).solve()
    assert (solution["a"](t=1), solution["b"](t=1)) == approx((0, -3), abs=1e-9)


@pytest.mark.parametrize(
    ("events", "height", "time"),
    [
        ("v = -0.3*v when y < 0", 1, FALL * 1.3 / 0.7),
        ("v = -0.3*v when y < 0 and v < 0", 1, FALL * 1.3 / 0.7),
        ("v = 0 when y < 0", 1, FALL),
        ("v = -0.3*v when y < 0", 0, 0),
    ],
)
def test_endless_bouncing_ends_in_an_error_with_its_time(events, height, time):
    with pytest.raises(ConvergenceError, match=f"without end .* t = {time:.6g}\\."):
        ball(5, events, height).solve()


def test_events_that_undo_each_other_end_in_an_error():
    events = ["s = -1 when y > 1", "s = 1 when y < 1"]
    with pytest.raises(ConvergenceError, match="At t = 1 the events set each other off"):
        in_time(2, ["y", "s"], ["y' = s", "s' = 0"], ["y(0) = 0", "s(0) = 1"], events).solve()


@pytest.mark.parametrize("method", ["fd", pytest.param("fem", marks=pytest.mark.slow)])
def test_a_field_is_harvested_when_its_integral_gets_large(method):
    solution = Problem(
        domain={"x": [0, 1], "t": [0, 2]},
        fields="u",
        equations="u_t = u_xx/pi^2 + 2*u",
        conditions=["u = 0 on boundary", "u(x, 0) = sin(pi*x)"],
        events="u = u/2 when integral(u, x, 0, 1) > 4/pi",
    ).solve(method)
    assert times_of(solution) == approx([log(2), log(4)], abs=1e-6)
    assert solution["u"](x=0.5, t=2) == approx(exp(2) / 4, abs=1e-5)
    assert list(solution.fields) == ["u"]


def test_a_new_value_with_a_finer_shape_than_the_mesh_has():
    solution = Problem(
        domain={"x": [0, 1], "t": [0, 1.01]},
        fields="u",
        equations="u_t = u_xx/100",
        conditions=["dn(u) = 0 on boundary", "u(x, 0) = cos(pi*x)"],
        events="u = u + exp(-(x - 0.3)^2/1e-4) when t > 1",
    ).solve()
    assert solution["u"](x=0.3, t=1.01) == approx(sqrt(1 / 5) + cos(0.3 * pi) * exp(-0.0101 * pi**2), abs=1e-5)


def test_readings_and_files_hold_both_sides_of_a_jump(tmp_path):
    ball(1).solve().save(tmp_path / "ball.nc")
    solution = pdsl.load(tmp_path / "ball.nc")
    speed = 9.8 * FALL
    assert (solution["v"].min().value, solution["v"].max().value) == approx((-speed, 0.8 * speed))
    assert solution["v"](t=[FALL - 1e-9, times_of(solution)[0]]) == approx([-speed, 0.8 * speed])


@pytest.mark.parametrize(
    ("solved", "fault"),
    [
        ("v = -0.7*v when y < 0", "does not"),
        ("v = -0.8*v when y < 0.1", "does not explain a jump"),
        ("v = -0.8*v when y < -100", "does not happen"),
    ],
)
def test_the_audit_catches_a_wrong_event(solved, fault):
    solution = ball(1.5, solved).solve()
    answer = Answer(solution.statement, solution.fields, solution.companion, solution.report.scales, 1e-4)
    (defect,) = audit(replace(answer, statement=ball(1.5).statement)).defects
    assert fault in defect.what and "when y < 0" in defect.relation.origin.text


@pytest.mark.parametrize("method", ["pinn", FiniteDifferences(stepper="rk4")])
def test_other_methods_refuse_and_name_one_that_can(method):
    with pytest.raises(ProblemError, match=r"events.*Use method 'fd'"):
        ball(1).solve(method)


def test_an_interrupted_solve_resumes(tmp_path):
    steps = iter(range(100))

    def interrupt(progress):
        if next(steps) == 9:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ball(3).solve(progress=interrupt, checkpoint=tmp_path / "work.nc")
    assert times_of(ball(3).solve(resume=tmp_path / "work.nc")) == approx(times_of(ball(3).solve()))


def test_an_event_must_stay_within_its_table_when_it_happens():
    def bouncing(slowest):
        tables = {"e": {"points": [-5, slowest], "values": [0.8, 0.8]}}
        return ball(1.5, "v = -e(v)*v when y < 0", tables=tables).solve()

    assert len(times_of(bouncing(-3))) == 2
    with pytest.raises(ProblemError, match=r"needs it at -3\.54"):
        bouncing(-4)


def test_a_level_that_a_valve_has_stopped_may_creep_on():
    equations = ["h' = valve + max(t - 1.5, 0)", "valve' = 0"]
    problem = in_time(2.5, ["h", "valve"], equations, ["h(0) = 0", "valve(0) = 1"], "valve = 0 when h > 1")
    assert problem.solve()["h"](t=2.5) == approx(1.5)


def test_a_counter_tells_when_its_event_came():
    keys = {"domain": {"t": [0, 5]}, "fields": ["v", "n"], "equations": "v' = 1.01 - v"}
    solution = Problem(**keys, conditions=["v(0) = 0", "n(0) = 0"], events="v = 0, n = n + 1 when v > 0.5").solve()
    first = solution["n"].crossing(0.5)
    assert abs(first.value - np.log(1.01 / 0.51)) <= first.error < 0.05

"""Bounds that move or are infinite, against closed forms."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy.special import erfc, exp1

import pdsl
from pdsl import ConvergenceError, Problem, ProblemError
from pdsl.solvers.base import OutOfTime, Task
from pdsl.solvers.open_ends import truncation

HALF_LINE = {"x": [0, "inf"]}
few = settings(max_examples=4, deadline=None, derandomize=True, database=None)


def problem(equations, conditions, domain=HALF_LINE, fields="u", **keys):
    return Problem(domain=domain, fields=fields, equations=equations, conditions=conditions, **keys)


def assert_reads(reading, right, most=1e-3):
    """The reading is within its own error, and that is small."""
    assert abs(reading.value - right) <= 3 * reading.error + 1e-12 * abs(right)
    assert reading.error <= most * (abs(right) or 1)


@few
@given(st.floats(-9, 9))
def test_exponential_decay_on_any_scale(exponent):
    length = 10**exponent
    solution = problem("L^2*u'' = u", ["u(0) = 1", "u(inf) = 0"], parameters={"L": length}).solve(tol=1e-6)
    assert_reads(solution["u"].read(x=length), np.exp(-1), 1e-5)
    assert_reads(solution["integral(u, x, 0, inf)"].read(), length, 1e-4)
    assert solution["u"](x=1e6 * length) == approx(0, abs=1e-9)
    assert solution.report.open_ends["measured"]["x"][1] == approx(4.6 * length, rel=0.2)


@pytest.mark.slow
@few
@given(st.floats(0.5, 3))
def test_decay_as_any_power(power):
    decaying = problem("(1 + x)^2*u'' = p*(p + 1)*u", ["u(0) = 1", "u(inf) = 0"], parameters={"p": power})
    solution = decaying.solve()
    assert_reads(solution["u"].read(x=3), 4**-power, 1e-2)
    assert_reads(solution["u'"].read(x=0), -power)


def test_the_integral_of_a_slow_tail_is_not_hidden_by_the_cut():
    solution = problem("u'' + 2/(1 + x)*u' = 0", ["u(0) = 1", "u(inf) = 0"]).solve()
    assert solution["integral(u, x, 0, inf)"].read().error == np.inf
    for power, most in ((1.2, 1), (2, 1e-3)):
        reading = solution[f"integral(abs(u)^{power}, x, 0, inf)"].read()
        assert abs(reading.value - 1 / (power - 1)) <= reading.error < most


def test_a_field_that_grows_has_a_far_field_but_no_limit(tmp_path):
    problem("u''' + u'' = 0", ["u(0) = 0", "u'(0) = 0", "u'(inf) = 1"]).solve().save(tmp_path / "u.nc")
    solution = pdsl.load(tmp_path / "u.nc")
    assert_reads(solution["u"].read(x=1000), 999)
    assert_reads(solution["x - u"].read(x=np.inf), 1, 1e-2)
    assert_reads(solution["u'(inf)"].read(), 1)
    assert solution["u(inf)"]() == np.inf
    assert "x in [0, inf]" in repr(solution) and "measured    over x in [0, 4." in repr(solution)
    with pytest.raises(ProblemError, match="no mean over an infinite interval"):
        solution["u"].mean()


def test_a_pulse_far_from_the_origin_is_not_cut_off():
    domain = {"x": ["-inf", "inf"], "t": [0, 2]}
    solution = problem("u_t = u_xx", ["u = 0 on boundary", "u(x, 0) = exp(-(x - 300)^2)"], domain).solve()
    assert_reads(solution["u"].read(x=300, t=2), 1 / 3)
    assert_reads(solution["integral(u)"].read(t=2), np.sqrt(np.pi), 1e-2)


def test_heat_in_a_half_space():
    conditions = ["u(0, t) = 100", "u(inf, t) = 20", "u(x, 0) = 20"]
    solution = problem("u_t = 1e-5*u_xx", conditions, HALF_LINE | {"t": [0, 3600]}).solve()
    assert_reads(solution["u"].read(x=0.1, t=1800), 20 + 80 * erfc(0.05 / np.sqrt(0.018)))


def test_a_source_is_found_that_lies_far_out_over_only_a_part_of_the_width():
    equation = "u_xx + u_yy - u = -exp(-(x - if(y < 0.5, 60, 1))^2)"
    conditions = ["u(0, y) = 1", "u(inf, y) = 0", "u_y(x, 0) = 0", "u_y(x, 1) = 0"]
    solution = problem(equation, conditions, HALF_LINE | {"y": [0, 1]}).solve(tol=1e-2)
    # The mean across the strip is half of the source's convolution with exp(-|x|)/2.
    assert solution["integral(u, y, 0, 1)"](x=60) == approx(np.sqrt(np.pi) / 4 * np.exp(0.25) * erfc(0.5), abs=5e-3)


def test_running_out_of_time_is_not_blamed_on_the_tail(monkeypatch):
    """The time ends once the first cut has proved too near."""

    def too_late(task):
        raise OutOfTime

    def lengthen(cut, *arguments):
        cut.blind_steps += 1
        monkeypatch.setattr(Task, "check_deadline", too_late)

    monkeypatch.setattr(truncation._Cut, "lengthen", lengthen)
    with pytest.raises(ConvergenceError, match="larger max_seconds"):
        problem("u'' + u = 0", ["u(0) = 1", "u(inf) = 0"]).solve()


@pytest.mark.parametrize("equation", ["u'' + u = 0", "u'' + u'/(1 + x) = 0"])
def test_a_condition_that_no_solution_meets_is_refused(equation):
    with pytest.raises(ConvergenceError, match="does not settle toward x = inf"):
        problem(equation, ["u(0) = 1", "u(inf) = 0"]).solve(tol=1e-3)


@few
@given(st.floats(0.2, 3), st.sampled_from([0, 1]))
def test_a_bound_that_is_given(speed, length):
    conditions = ["u(0, t) = exp(t)", "u(a + c*t, t) = exp(t - x)", "u(x, 0) = exp(-x)"]
    domain = {"x": [0, "a + c*t"], "t": [0, 1]}
    moving = problem("u_t = u_xx", conditions, domain, parameters={"a": length, "c": speed}, exact={"u": "exp(t - x)"})
    solution = moving.solve()
    end = length + speed / 2
    assert solution.true_error <= 1e-4
    assert_reads(solution["u_t"].read(x=end / 2, t=0.5), np.exp(0.5 - end / 2), 1e-2)
    assert_reads(solution["integral(u)"].read(t=0.5), np.exp(0.5) * (1 - np.exp(-end)))
    assert np.isnan(solution["u"](x=[1.01 * end, 100], t=0.5)).all()


@pytest.mark.slow
def test_a_front_that_is_found_conserves_heat(tmp_path):
    equations = ["u_t = u_xx", "s' = -u_x(s(t), t)"]
    domain = {"x": [0, "s(t)"], "t": [0, 2]}
    melting = problem(
        equations, ["-u_x(0, t) = 1", "u(s(t), t) = 0", "s(0) = 0"], domain, {"u": ["x", "t"], "s": ["t"]}
    )
    melting.solve(tol=1e-3).save(tmp_path / "melt.nc")
    solution = pdsl.load(tmp_path / "melt.nc")
    assert_reads(solution["integral(u) + s"].read(t=1.5), 1.5)
    assert solution["integral(u, x, 0, 5)"](t=1) == approx(solution["integral(u)"](t=1))
    assert solution["u"].min(x=1).at["t"] == approx(solution["s"].crossing(1).value, rel=1e-3)
    table = solution.to_xarray()
    assert (np.isnan(table.u) == (table.x > table.s + 1e-6)).mean() > 0.999


def test_a_bound_that_runs_toward_an_infinite_end():
    conditions = ["u(100 + 5*t, t) = 1", "u(inf, t) = 0", "u(x, 0) = exp(5*(100 - x))"]
    solution = problem("u_t = u_xx", conditions, {"x": ["100 + 5*t", "inf"], "t": [0, 4]}).solve()
    assert_reads(solution["u"].read(x=120.2, t=4), np.exp(-1))
    assert solution.to_xarray().x.max() > 120.2


def test_a_steady_free_boundary():
    conditions = ["u(0) = 2", "u(L) = 0", "u'(L) = 0"]
    solution = problem("u'' = 1", conditions, {"x": [0, "L"]}, {"u": ["x"], "L": []}, guess={"L": 1}).solve()
    assert_reads(solution["L"].read(), 2)
    assert_reads(solution["u"].read(x=1), 0.5)


def test_bounds_that_meet_are_refused():
    with pytest.raises(ProblemError, match="meet, or have no value near t = 1"):
        problem("u_t = u_xx", ["u = 0 on boundary", "u(x, 0) = x"], {"x": [0, "1 - t"], "t": [0, 2]}).solve()


@pytest.mark.slow
def test_a_network_gains_them_too():
    solution = problem("u'' = u", ["u(0) = 1", "u(inf) = 0"]).solve("pinn", tol=1e-3)
    assert_reads(solution["u"].read(x=1), np.exp(-1), 1e-2)


@pytest.mark.slow
def test_a_fit_and_a_batch_reach_far_out():
    conditions = ["u(0) = 1", "u(inf) = 0"]
    x = np.array([0.5, 1, 2, 4, 30])
    data = {"x": x, "u": np.exp(-x / 2) + 1e-4 * np.sin(7 * x)}
    fitted = problem("u'' = k*u", conditions, unknowns={"k": {"guess": 1}}, data=data, noise=1e-4).solve()
    assert fitted.parameters["k"].value == approx(0.25, abs=3e-4)
    assert fitted["u"].read(x=1000).error < 1e-3
    batch = problem("u'' = k*u", conditions, parameters={"k": 1}).solve_batch({"k": [0.01, 100]}, {"x": [0.1, 50]})
    assert batch["u"].numpy() == approx(np.exp(-np.outer([0.1, 10], [0.1, 50])), abs=1e-4)


def test_a_constant_that_an_integral_fixes_sets_the_length_and_is_no_eigenvalue():
    equations = ["G*n' + n/1800 = 0", "1050*integral(n*L^3, L, 0, inf) = 150"]
    guess = {"G": 5e-8, "n": "5e12*exp(-L/1e-4)"}
    keys = {"domain": {"L": [0, "inf"]}, "fields": {"n": ["L"], "G": []}, "guess": guess}
    solution = Problem(**keys, equations=equations, conditions="n(0) = 1e20*G").solve()
    assert solution["G"]() * 1e7 == pytest.approx((150 / 6300e20 / 1800**4) ** 0.2 * 1e7, rel=1e-4)


@pytest.mark.slow
def test_a_pumping_test_is_fitted_on_the_whole_aquifer():
    times = np.geomspace(2, 1000, 18) / 1440
    theis = 800 / (4 * np.pi * 460) * exp1(30**2 * 1.8e-4 / (4 * 460 * times))
    solution = Problem(
        domain={"r": [0.15, "inf"], "t": [0, 0.7]},
        coordinates="cylindrical",
        fields="s",
        unknowns={"T": {"guess": 200, "range": [10, 5000]}, "S": {"guess": 1e-3, "range": [1e-6, 0.1]}},
        data={"r": 30 + 0 * times, "t": times, "s": theis + 0.005 * np.random.default_rng(3).standard_normal(18)},
        equations="S*s_t = T*laplace(s)",
        conditions=["s(r, 0) = 0", "-2*pi*0.15*T*s_r(0.15, t) = 800", "s(inf, t) = 0"],
    ).solve()
    assert solution.fit.parameters["T"].value == approx(460, rel=0.03)

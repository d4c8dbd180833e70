"""The derivative of a field that jumps holds an impulse, in equations and in readings alike."""

from math import exp, pi

import pytest

from pdsl import Problem, ProblemError

RELAXATION = "s = integral(exp(-(t - q))*e'(q), q, 0, t)"  # a Maxwell solid, whose compliance is 1 + t
CREEP = "e = integral((1 + t - q)*s'(q), q, 0, t)"


def problem(equations, conditions=(), fields=("e", "s"), **keys):
    return Problem(domain={"t": [0, 3]}, fields=list(fields), equations=equations, conditions=list(conditions), **keys)


def assert_reads(reading, true):
    assert abs(reading.value - true) <= reading.error + 1e-12 < 1e-4


@pytest.mark.parametrize(
    ("equations", "conditions", "field", "true"),
    [
        (["e = if(t > 1, 1, 0)", RELAXATION], [], "s", exp(-1)),
        (["e' = delta(t - 1)", RELAXATION], ["e(0) = 0"], "s", exp(-1)),
        (["e' = delta(t)", RELAXATION], ["e(0) = 0"], "s", exp(-2)),
        (["s = if(t > 1, 1, 0)", RELAXATION], ["e(0) = 0"], "e", 2),
        (["s = if(t > 1, 1, 0)", CREEP], [], "e", 2),
    ],
)
def test_a_hereditary_integral_remembers_a_step(equations, conditions, field, true):
    assert_reads(problem(equations, conditions).solve()[field].read(t=2), true)


@pytest.mark.parametrize(
    ("equations", "true"),
    [
        (["e = if(t > 1, 1, 0)", "s' + s = e'"], exp(-1)),
        (["e = if(t > 0, 1, 0)", "s' + s = e'"], exp(-2)),
        (["2*e = if(t > 1, 2, 0)", "diff(s - e, t) + s = 0"], exp(-1)),
        (["e = min(t, 1)", "s' + s = e'"], exp(-1) - exp(-2)),
    ],
)
def test_a_high_pass_filter_passes_the_step_of_a_prescribed_field(equations, true):
    assert_reads(problem(equations, ["s(0) = 0"]).solve()["s"].read(t=2), true)


def test_a_derivative_under_two_integrals_is_kept():
    twice = "s = integral(integral(p*e'(q), p, 0, 1), q, 0, 0.5)"
    assert_reads(problem(["e = t + if(t > 1, 1, 0)", twice]).solve()["s"].read(t=2), 0.25)


def test_a_step_right_at_the_lower_limit_is_ambiguous():
    with pytest.raises(ProblemError, match="whether the step counts"):
        problem(["e = if(t > 0, 1, 0)", RELAXATION]).solve()


@pytest.mark.slow
def test_a_fractional_equation_follows_a_later_step():
    solution = problem("integral(e'(q)/sqrt(t - q), q, 0, t) = if(t > 1, 1, 0)", ["e(0) = 0"], "e").solve()
    assert_reads(solution["e"].read(t=2), 2 / pi)


def test_the_integral_of_a_rate_is_the_whole_change():
    solution = problem("v' = 3*delta(t - 1) - v", ["v(0) = 1"], "v").solve()
    last = exp(-3) + 3 * exp(-2)
    assert_reads(solution["integral(v', t, 0, 3)"].read(), last - 1)
    assert_reads(solution["integral(v', t, 3, 2)"].read(), exp(-2) + 3 * exp(-1) - last)
    assert_reads(solution["integral(v*v', t, 0, 3)"].read(), (last**2 - 1) / 2)


def test_a_bounce_counts_in_the_integral_of_the_acceleration():
    solution = problem("y'' = -2", ["y(0) = 4", "y'(0) = 0"], "y", events="y' = -0.5*y' when y < 0").solve()
    assert_reads(solution["integral(y'', t, 0, 2.5)"].read(), 1)


def test_a_continuous_flux_has_no_impulse_where_its_factors_jump():
    keys = {"domain": {"x": [0, 1]}, "fields": "T", "define": {"k": "if(x < 0.5, 1, 4)"}}
    solution = Problem(**keys, equations="diff(k*T_x, x) = 0", conditions=["T(0) = 0", "T(1) = 1"]).solve()
    assert_reads(solution["integral(diff(k*T_x, x), x, 0, 1)"].read(), 0)
    assert_reads(solution["integral(T_xx, x, 0, 1)"].read(), 0.4 - 1.6)

"""Readings across events and impulses have error bars that are both true and of use."""

from math import exp, log, pi

import pytest

from pdsl import Problem


def assert_reads(reading, true, within):
    assert abs(reading.value - true) <= reading.error + 1e-13 < within


def test_a_switched_field_has_sharp_integrals_and_extremes():
    solution = Problem(
        domain={"t": [0, 24]},
        fields=["level", "pump"],
        equations="level' = 1 - pump*(2 + level)",  # it fills for 1.4, and empties for log(2)
        conditions=["level(0) = 0.4", "pump(0) = 0"],
        events=["pump = 1 when level >= 1.8", "pump = 0 when level <= 0.4"],
    ).solve()
    assert_reads(solution["integral(pump, t, 0, 24)"].read(), 11 * log(2), 1e-4)
    assert_reads(solution["level'"].min(), -2.8, 1e-3)
    assert_reads(solution["level'"].max(), 1, 1e-3)


@pytest.mark.parametrize(
    "keys",
    [{"equations": "V' = -1 + 0.5*delta(t - 1)"}, {"equations": "V' = -1", "events": "V = V + 0.5 when V < -0.5"}],
)
def test_a_shallow_dip_that_ends_at_a_jump_is_crossed(keys):
    solution = Problem(domain={"t": [0, 1.4]}, fields="V", conditions="V(0) = 0.5", **keys).solve()
    assert [root.value for root in solution["V"].crossings(-0.499)] == pytest.approx([0.999, 1])


def test_the_error_includes_the_lag_of_a_spread_impulse():
    conditions = ["u(x, 0) = 0", "-u_x(0, t) = delta(t)", "u_x(1, t) = 0"]
    problem = Problem(domain={"x": [0, 1], "t": [0, 1.25]}, fields="u", equations="u_t = u_xx", conditions=conditions)
    true = 1 + 2 * sum(exp(-((n * pi) ** 2) / 64) for n in range(1, 40))
    assert_reads(problem.solve()["u"].read(x=0, t=1 / 64), true, 1e-4)

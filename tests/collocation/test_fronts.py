"""Marches that their own errors, a 0/0 or a loose enclosure could bring to a false end."""

import numpy as np
import pytest
from scipy.integrate import quad
from scipy.special import jn_zeros

from pdsl import ConvergenceError, Problem
from pdsl.solvers.transient.clock import in_pairs


def invasion(equation, start):
    conditions = [f"n(x, 0) = {start}", "dn(n) = 0 on boundary"]
    return Problem(domain={"x": [0, 400e3], "t": [0, 60]}, fields="n", equations=equation, conditions=conditions)


def test_a_front_invades_an_unstable_state():
    solution = invasion("n_t = 2e6*n_xx + 0.7*n*(1 - n/50)", "if(x < 5e3, 50, 0)").solve("fd")
    # By second-order differences on three grids, extrapolated.
    assert solution["n"].crossing(25, t=60).value == pytest.approx(133758.54, rel=1e-5)


@pytest.mark.slow
def test_amplified_rounding_is_not_called_a_blow_up():
    with pytest.raises(ConvergenceError) as refusal:
        invasion("n_t = 2e6*n_xx - 2*n*(1 - n/50)", "if(x < 5e3, 0, 50)").solve("fd", max_seconds=5)
    assert "blows up" not in str(refusal.value)


def test_a_blow_up_after_long_growth_is_still_told():
    conditions = ["u(x, 0) = 1e-8", "dn(u) = 0 on boundary"]
    problem = Problem(
        domain={"x": [0, 1], "t": [0, 30]}, fields="u", equations="u_t = u_xx + u + u^2", conditions=conditions
    )
    with pytest.raises(ConvergenceError, match=r"blows up at t = 18\.4"):  # at log(1 + 1e8)
        problem.solve("fd")


@pytest.mark.slow
def test_a_sudden_wall_value_under_a_steep_diffusivity():
    solution = Problem(
        domain={"x": [0, 0.1], "t": [0, 7200]},
        fields="w",
        equations="w_t = diff(2e-9*exp(6*w)*w_x, x)",
        conditions=["w(x, 0) = 0.05", "w(0, t) = 1", "w_x(0.1, t) = 0"],
    ).solve("fd", tol=3e-3)
    uptake = solution["integral(w - 0.05, x, 0, 0.1)"](t=7200)
    assert uptake == pytest.approx(0.0408288, rel=1e-3)  # by shooting on the similarity solution


@pytest.mark.parametrize(("origin", "unit"), [(-55, 10), (0, 1)])
def test_a_start_on_a_removable_zero_over_zero(origin, unit):
    rate = f"(u - ({origin}))/(1 - exp(-(u - ({origin}))/{unit}))"
    end = quad(lambda x: -np.expm1(-x) / x, 0, 1)[0]
    problem = Problem(domain={"t": [0, end]}, fields="u", equations=f"u' = {rate}", conditions=f"u(0) = {origin}")
    assert problem.solve("fd")["u"](t=end) == pytest.approx(origin + unit, abs=1e-4 * unit)


@pytest.mark.parametrize("rate", ["1/u", "u/sqrt(u^2 + u^4)"])
def test_a_start_on_a_pole_or_a_jump_gets_no_limit(rate):
    with pytest.raises(ConvergenceError, match="cannot be continued"):
        Problem(domain={"t": [0, 1]}, fields="u", equations=f"u' = {rate}", conditions="u(0) = 0").solve("fd")


@pytest.mark.parametrize("switch", ["exp({a})/(1 + exp({a}))", "(1 + (exp({a}) - 1)/(exp({a}) + 1))/2"])
def test_a_steep_switch_that_is_a_quotient_of_exponentials(switch):
    equation = "u' = 1 - 0.5*" + switch.format(a="3000*(u - 0.2)")
    solution = Problem(domain={"t": [0, 1]}, fields="u", equations=equation, conditions="u(0) = 0").solve("fd")
    assert solution["u"](t=1) == pytest.approx(0.6 + np.log(2) / 6000, abs=1e-5)
    assert solution.report.details["steps"] < 60


def test_a_duct_is_stepped_downstream():
    solution = Problem(
        domain={"r": [0, 1], "z": [0, 0.5]},
        coordinates="cylindrical",
        fields="T",
        equations="T_z = T_rr + T_r/r",
        conditions=["T(r, 0) = 1", "T(1, z) = 0"],
    ).solve("fd")
    flux = -2 * np.exp(-0.2 * jn_zeros(0, 9) ** 2).sum()
    assert solution["T_r"](r=1, z=0.2) == pytest.approx(flux, rel=1e-4)
    assert "steps" in solution.report.details


def test_only_intervals_of_one_length_are_joined():
    assert in_pairs(np.array([0, 8, 9, 10, 11, 12, 13, 15.0])).tolist() == [0, 8, 10, 12, 13, 15]


def test_a_jump_inside_a_dead_zone_costs_no_steps():
    def solve(spring):
        conditions = ["q(0) = 0", "q'(0) = 1"]
        return Problem(domain={"t": [0, 4 + 2 * np.pi]}, fields="q", equations=spring, conditions=conditions).solve()

    signed, plain = solve("q'' = -if(abs(q) > 1, q - sign(q), 0)"), solve("q'' = -max(q - 1, 0) - min(q + 1, 0)")
    assert signed["q"](t=[1 + np.pi / 2, 4 + 2 * np.pi]) == pytest.approx([2, 0], abs=1e-4)
    assert signed.report.details["steps"] < 1.3 * plain.report.details["steps"]


@pytest.mark.slow
def test_a_rattle_that_amplifies_the_errors_at_its_kinks():
    solution = Problem(
        domain={"t": [0, 0.6]},
        fields="q",
        equations="q'' + 2*q' + 8e4*(max(q - 0.002, 0) + min(q + 0.002, 0)) = 60*sin(25*t)",
        conditions=["q(0) = 0", "q'(0) = 0"],
    ).solve("fd")
    # By scipy's DOP853 at a relative tolerance of 1e-13.
    assert solution["q"](t=[0.2, 0.4, 0.6]) == pytest.approx([-0.00372449, -0.00139538, 0.00079213], abs=2e-7)

"""Conditions on the sides that tie several variables together must act on the waves that enter."""

import numpy as np
import pytest
from pytest import approx

from pdsl import ConvergenceError, Problem

BUMP = "if(abs(x - 0.4) < 0.2, cos(2.5*pi*(x - 0.4))^2, 0)"  # it has come back to x = 0.6 by t = 1
COUNTERFLOW = ["u_t + u_x = 0", "v_t - v_x = 0"]
TURNING = [f"u(x, 0) = {BUMP}", "v(x, 0) = 0", "u(0, t) = 0", "v(1, t) = -u(1, t)/2"]
SOUND = ["p_t + u_x = 0", "u_t + p_x = 0"]
PULSE = [f"p(x, 0) = {BUMP}", f"u(x, 0) = {BUMP}", "u(0, t) = 0"]


def solved(fields, equations, conditions, tol=3e-2):
    domain = {"x": [0, 1], "t": [0, 1]}
    return Problem(domain=domain, fields=list(fields), equations=equations, conditions=conditions).solve("fv", tol=tol)


def test_an_outflow_feeds_the_flow_that_returns():
    assert solved("uv", COUNTERFLOW, TURNING)["v"](x=0.6, t=1) == approx(-0.5, abs=0.02)


@pytest.mark.slow
def test_it_does_so_beside_diffusion():
    conditions = ["u(x, 0) = x^2", "v(x, 0) = 0", "u(0, t) = 0", "v(1, t) = 1 - u(1, t)", "w(x, 0) = 0"]
    solution = solved("uvw", [*COUNTERFLOW, "w_t = w_xx + u"], [*conditions, "w = 0 on boundary"], tol=0.1)
    assert solution["v"](x=0.5, t=1) == approx(0.75, abs=0.03)


@pytest.mark.parametrize("impedance", [5, pytest.param(0.2, marks=pytest.mark.slow)])
def test_an_impedance_reflects_its_share(impedance):
    solution = solved("pu", SOUND, [*PULSE, f"p(1, t) = {impedance}*u(1, t)"])
    assert solution["p"](x=0.6, t=1) == approx((impedance - 1) / (impedance + 1), abs=0.02)


def test_a_string_on_a_spring_keeps_its_mode():
    k = 0.8603336  # k tan(k) = 1
    conditions = [f"u(x, 0) = cos({k}*x)", "u_t(x, 0) = 0", "u_x(0, t) = 0", "u_x(1, t) + u(1, t) = 0"]
    assert solved("u", "u_tt = u_xx", conditions)["u"](x=1, t=1) == approx(np.cos(k) ** 2, abs=0.01)


@pytest.mark.slow
def test_conditions_on_the_waves_that_leave_are_refused():
    with pytest.raises(ConvergenceError, match=r"fails its audit.*u\(1, t\)"):
        solved("uv", COUNTERFLOW, [*TURNING[:2], "v(0, t) = 0", "u(1, t) = 0"])


@pytest.mark.slow
def test_an_open_end_is_noted():
    solution = solved("pu", SOUND, [*PULSE, "p_x(1, t) = 0"])
    assert solution["p"](x=0.6, t=1) == approx(0, abs=0.02)
    assert "x = 1 is taken for an open end" in solution.report.notes[0]


@pytest.mark.slow
def test_a_spherical_wave_may_start_with_a_jump():
    conditions = ["u(r, 0) = if(r < 1, 1, 0)", "u_t(r, 0) = 0", "u_r(0.2, t) = 0", "u(2, t) = 0"]
    keys = {"domain": {"r": [0.2, 2], "t": [0, 0.4]}, "fields": "u", "equations": "u_tt = diff(r^2*u_r, r)/r^2"}
    solution = Problem(**keys, conditions=conditions).solve("fv", tol=3e-2)
    assert solution["u"](r=1.2, t=0.4) == approx((1.2 - 0.4) / (2 * 1.2), abs=0.01)

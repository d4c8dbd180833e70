"""Every reading lies within its own error of the truth, also where the two passes are about equally good."""

import numpy as np
import pytest
from scipy.integrate import solve_ivp

from pdsl import Problem

BUBBLE = "(-1.5*v**2 + 1.14*y**(-4.2) - 0.14/y - 0.04*v/y - 1 + 0.777*sin(0.315*t))/y"
TIGHT = {"rtol": 1e-13, "atol": 1e-14}


def drive(t):
    return 0.777 * np.sin(0.315 * t)


@pytest.mark.parametrize(
    ("force", "acceleration", "start", "span"),
    [
        ("0.262/y^3 - 1/y^2", lambda t, y, v: 0.262 / y**3 - 1 / y**2, 1, 20),
        ("-1 + exp(-18.6*y) - 0.05*v", lambda t, y, v: -1 + np.exp(-18.6 * y) - 0.05 * v, 1, 20),
        ("1.29*(1 - y^2)*v - y", lambda t, y, v: 1.29 * (1 - y**2) * v - y, 2, 30),
        (BUBBLE, lambda t, y, v: (-1.5 * v**2 + 1.14 * y**-4.2 - (0.14 + 0.04 * v) / y - 1 + drive(t)) / y, 1, 60),
    ],
)
def test_oscillators_with_sharp_turns(force, acceleration, start, span):
    keys = {"domain": {"t": [0, span]}, "fields": "y", "define": {"v": "y'"}}
    found = Problem(**keys, equations=f"y'' = {force}", conditions=[f"y(0) = {start}", "y'(0) = 0"]).solve()["y"]
    t = np.linspace(0, span, 400)
    true = solve_ivp(lambda t, y: [y[1], acceleration(t, *y)], (0, span), [start, 0], "LSODA", t, **TIGHT).y[0]
    assert (np.abs(found(t=t) - true) <= found.error(t=t) + 1e-9).all()


def test_a_mask_leaves_out_a_singular_start():
    keys = {"domain": {"x": [0, 10], "t": [0, 1]}, "fields": "u", "equations": "u_t = u_xx"}
    solution = Problem(**keys, conditions=["u(x, 0) = 0", "u(0, t) = 1", "u(10, t) = 0"]).solve()
    peak = solution["if(t > 0.25, -u_x, 0)"].max(x=0)
    assert abs(peak.value - 2 / np.sqrt(np.pi)) <= peak.error < 1e-2
    assert solution["sqrt(t)*u_x"].error(x=0, t=0) == np.inf

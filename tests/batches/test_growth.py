"""A faint ripple that grows in a few of the runs, and is far below the tolerance in those that shape mesh and steps."""

import numpy as np
import pytest
from scipy.linalg import expm

from pdsl import Problem

K = np.array([0.02, 0.1, 0.25, 0.5, 0.98])  # only the third is unstable, and it is neither extreme nor central
X, T = np.linspace(0, 1, 41), np.linspace(0, 1, 3)
RING = {"domain": {"x": [0, 1], "t": [0, 1]}, "periodic": "x"}
PATTERN = {  # Swift and Hohenberg's, about a smooth state
    **RING,
    "fields": "u",
    "define": {"q": "48*pi", "w": "u - cos(2*pi*x)"},
    "equations": "u_t = 18*(1 - 50*(k - 0.25)^2)*w - 400*(w + 2*diff(w, x, 2)/q^2 + diff(w, x, 4)/q^4)",
    "conditions": "u(x, 0) = cos(2*pi*x) + 1e-8*cos(q*x)",
}


def pattern(k, x, t):
    return np.cos(2 * np.pi * x) + 1e-8 * np.exp(18 * (1 - 50 * (k - 0.25) ** 2) * t) * np.cos(48 * np.pi * x)


def test_a_pattern_too_fine_for_the_pilots_mesh():
    batch = Problem(**PATTERN, parameters={"k": 0}).solve_batch({"k": K}, {"x": X, "t": T})
    assert batch["u"].numpy() == pytest.approx(pattern(*np.ix_(K, X, T)), abs=1e-4)
    data = Problem(**PATTERN, unknowns={"k": {"range": [0, 1]}}).simulate(16, 0.25, grid=41, keep_settled=True)
    assert data.sizes["run"] == 16 and abs(data.u - np.cos(2 * np.pi * data.x)).max() > 0.1
    assert abs(data.u - pattern(data.k, data.x, data.t)).max() < 1e-4


def test_a_turing_instability():
    keys = {
        **RING,
        "fields": ["u", "v"],
        "define": {"a": "100*(1 - 5*(k - 0.25)^2)", "q": "40*pi", "s": "cos(2*pi*x)"},
        "equations": [
            "u_t = 30*diff(u - s, x, 2)/q^2 + a*(u - s) - 200*(v - s)",
            "v_t = 1000*diff(v - s, x, 2)/q^2 + 380*(u - s) - 450*(v - s)",
        ],
        "conditions": ["u(x, 0) = s + 1e-8*cos(q*x)", "v(x, 0) = s"],
    }
    x = np.linspace(0, 1, 11)
    found = Problem(**keys, parameters={"k": 0}).solve_batch({"k": K}, {"x": x, "t": T})["u"][:, 0, -1].numpy()
    gains = np.array([expm([[70 - 500 * (k - 0.25) ** 2, -200], [380, -1450]])[0, 0] for k in K])
    assert gains.max() > 1e7 and found == pytest.approx(1 + 1e-8 * gains, abs=1e-4)


@pytest.mark.slow
def test_a_wave_that_turns_too_quickly_for_the_pilots_steps(solved_alone):
    def rate(field):
        return f"18*(1 - 50*(k - 0.25)^2)*{field} - 100*({field} + 2*diff({field}, x, 2)/q^2 + diff({field}, x, 4)/q^4)"

    keys = {
        "domain": RING["domain"],
        "fields": ["u", "v"],
        "define": {"q": "pi", "a": "u - t", "b": "v - t"},
        "equations": [f"u_t = 1 - 600*b + {rate('a')}", f"v_t = 1 + 600*a + {rate('b')}"],
        "conditions": ["u(x, 0) = 1e-8*cos(q*x)", "v(x, 0) = 0"],
    }
    keys["conditions"] += [f"{f}_{order}({end}, t) = 0" for f in "uv" for order in ("x", "xxx") for end in (0, 1)]
    found = Problem(**keys, parameters={"k": 0}).solve_batch({"k": K}, {"x": [0, 0.5], "t": T})["u"][:, 0, -1]
    assert found.numpy() == pytest.approx(1 + 1e-8 * np.exp(18 * (1 - 50 * (K - 0.25) ** 2)) * np.cos(600), abs=1e-4)
    assert solved_alone == [2]


def test_growth_that_the_walls_prevent_holds_no_run_up(solved_alone):
    keys = {"domain": {"x": [0, 1], "t": [0, 50]}, "fields": "u", "equations": "u_t = u_xx + k*(u - t*x) + x"}
    problem = Problem(**keys, parameters={"k": 1}, conditions=["u(x, 0) = 0", "u = t*x on boundary"])
    found = problem.solve_batch({"k": [3, 5, 7]}, {"x": [0.5, 1], "t": [20, 50]})["u"].numpy()
    assert not solved_alone and found == pytest.approx(np.tile([[10, 25], [20, 50]], (3, 1, 1)), rel=1e-5)


def test_a_kink_just_after_the_start_of_a_step():
    """A step starts at t = 0.5, and in the third run u passes zero before its first stage in every pass.

    The algebraic field makes the steps implicit.
    """
    equations = ["u' = 1", "v' = max(-u, 0) + if(t > 0.5, 1, 0) + 1e-3*sin(3*k*t)", "w = t"]
    conditions = ["u(0) = -0.5008 + 100*(k - 0.25)^2", "v(0) = 0"]
    problem = Problem(
        domain={"t": [0, 1]}, fields=["u", "v", "w"], parameters={"k": 0}, equations=equations, conditions=conditions
    )
    found = problem.solve_batch({"k": K}, {"t": [0.25, 1]}, tol=1e-7)["v"][:, -1].numpy()
    assert found == pytest.approx(0.5008**2 / 2 * (K == 0.25) + 0.5 + (1 - np.cos(3 * K)) / (3e3 * K), abs=1e-7)

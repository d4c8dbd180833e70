"""A discretisation that the package has never seen gets steady solves, marching and refinement from the seam."""

import numpy as np
import pytest

import pdsl
from tests.discretisation.linear_element import LinearElements

X = np.linspace(0, 1, 41)


def test_a_linear_steady_problem_meets_its_tol():
    problem = pdsl.Problem(
        domain={"x": [0, 1]},
        fields="u",
        equations="diff((1 + x)*u_x, x) = 0",
        conditions=["u(0) = 0", "u(1) = 1"],
    )
    solution = problem.solve(LinearElements(), tol=1e-5)
    assert solution.report.method == "p1"
    assert solution["u"](x=X) == pytest.approx(np.log2(1 + X), abs=1e-5)


def test_a_nonlinear_one_gets_its_stable_state():
    problem = pdsl.Problem(
        domain={"x": [0, 1]},
        fields="u",
        equations="u_xx + 2*exp(u) = 0",
        conditions=["u(0) = 0", "u(1) = 0"],
    )
    assert problem.solve(LinearElements())["u"](x=0.5) == pytest.approx(0.328952421, abs=3e-5)  # Bratu's lower branch


def test_a_march_adapts_to_a_sudden_wall_value():
    problem = pdsl.Problem(
        domain={"x": [0, 1], "t": [0, 0.1]},
        fields="u",
        equations="u_t = u_xx",
        conditions=["u(x, 0) = 0", "u(0, t) = 1", "u(1, t) = 0"],
    )
    modes = np.pi * np.arange(1, 40)[:, None]
    exact = 1 - X - np.sum(2 / modes * np.sin(modes * X) * np.exp(-0.1 * modes**2), axis=0)
    assert problem.solve(LinearElements(), tol=1e-2)["u"](x=X, t=0.1) == pytest.approx(exact, abs=3e-3)


def test_a_nonlinear_march_follows_a_travelling_front():
    front = "1/(1 + exp(x/sqrt(6) - 5*t/6))^2"  # of Fisher's equation, by Ablowitz and Zeppetella
    problem = pdsl.Problem(
        domain={"x": [-10, 10], "t": [0, 3]},
        fields="u",
        define={"w": front},
        equations="u_t = u_xx + u*(1 - u)",
        conditions=["u(x, 0) = w", "u = w on boundary"],
    )
    x = np.linspace(-10, 10, 21)
    exact = (1 + np.exp(x / 6**0.5 - 2.5)) ** -2
    assert problem.solve(LinearElements(), tol=1e-3)["u"](x=x, t=3) == pytest.approx(exact, abs=1e-3)

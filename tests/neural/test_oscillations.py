"""Data that oscillate too quickly for growth to notice."""

import numpy as np
import pytest

import pdsl


def test_a_fast_wave_in_the_initial_state_becomes_a_factor():
    problem = pdsl.Problem(
        domain={"x": [0, 1], "t": [0, 1]},
        fields="u",
        equations="u_t = u_xx/(60*pi)^2",
        conditions=["u(x, 0) = sin(60*pi*x)", "u = 0 on boundary"],
    )
    solution = problem.solve(pdsl.solvers.Pinn(reference=False), tol=1e-3)
    assert solution.report.details["units"] < 400
    assert solution["u"](x=0.41, t=0.7) == pytest.approx(np.sin(24.6 * np.pi) * np.exp(-0.7), abs=1e-3)

"""A discretisation that the package has never seen gets fits, with their sensitivities, from the seam."""

import numpy as np
import pytest
from scipy import optimize

import pdsl
from pdsl.language.experiments import experiments
from pdsl.solvers.base import Task
from pdsl.solvers.inverse.discrete_model import DiscreteModel
from pdsl.solvers.inverse.parameter_space import ParameterSpace, expansion_for
from tests.discretisation.linear_element import LinearElements


def assert_same_fit(solution, formula, places, readings):
    """Against least squares on the closed form, whose parameters are in the order of the unknowns."""
    estimates = solution.parameters.values()
    values, covariance = optimize.curve_fit(formula, places, readings, [estimate.value for estimate in estimates])
    errors = np.sqrt(np.diag(covariance))
    assert solution.report.method == "p1" and solution.checked
    assert [estimate.stderr for estimate in estimates] == pytest.approx(errors, rel=0.02)
    assert np.abs(([estimate.value for estimate in estimates] - values) / errors).max() < 0.15


def test_a_steady_fit_with_an_unknown_in_a_condition():
    def fin(x, m, base):
        return base * np.sinh(m * (1 - x)) / np.sinh(m)

    x = np.linspace(0.05, 0.95, 19)
    readings = fin(x, 3, 2) + 0.01 * np.random.default_rng(0).standard_normal(len(x))
    problem = pdsl.Problem(
        domain={"x": [0, 1]},
        fields="u",
        unknowns={"m": {"range": [0.5, 10]}, "base": {"guess": 1}},
        equations="u_xx = m^2*u",
        conditions=["u(0) = base", "u(1) = 0"],
        data={"x": x, "u": readings},
    )
    assert_same_fit(problem.solve(LinearElements(), tol=1e-3), fin, x, readings)


def test_a_fit_in_time_with_an_unknown_in_the_initial_state():
    def decaying(places, k, a):
        return a * np.sin(np.pi * places[0]) * np.exp(-k * np.pi**2 * places[1])

    x, t = (part.ravel() for part in np.meshgrid([0.3, 0.5], np.linspace(0.05, 1, 10)))
    readings = decaying((x, t), 0.2, 1.5) + 0.03 * np.random.default_rng(0).standard_normal(len(x))
    problem = pdsl.Problem(
        domain={"x": [0, 1], "t": [0, 1]},
        fields="u",
        unknowns={"k": {"guess": 0.1}, "a": {"guess": 1}},
        equations="u_t = diff(k*u_x, x)",
        conditions=["u(x, 0) = a*sin(pi*x)", "u(0, t) = 0", "u(1, t) = 0"],
        data={"x": x, "t": t, "u": readings},
    )
    assert_same_fit(problem.solve(LinearElements(), tol=3e-3), decaying, (x, t), readings)


def test_adjoints_give_the_green_s_function():
    x = np.array([0.25, 0.5])
    problem = pdsl.Problem(
        domain={"x": [0, 1]},
        fields="u",
        unknowns={"f": {"of": "x", "guess": 1}},
        equations="-u_xx = f",
        conditions=["u(0) = 0", "u(1) = 0"],
        data={"x": x, "u": 0 * x},
    )
    statement = problem.statement
    space = ParameterSpace(statement, {"f": expansion_for(statement, "f", {})})
    prediction = DiscreteModel(experiments(statement)[0], LinearElements(), Task(1e-3)).predict(
        space.values(space.guess)
    )
    assert prediction.state.frozen.prefers_adjoints(space.size)
    s = (np.arange(2000) + 0.5) / 2000
    green = np.minimum(x[:, None], s) * (1 - np.maximum(x[:, None], s))
    assert prediction.jacobian == pytest.approx(green @ space.expansions["f"].design([0], s) / len(s), abs=1e-5)

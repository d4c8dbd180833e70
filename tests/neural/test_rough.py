"""Data that jump or kink, and nonlinear terms that lead bold steps astray. No grid solution helps with the check."""

from pathlib import Path

import pytest

from pdsl import Problem
from pdsl.compiler.scales import field_scales
from pdsl.solvers import Lagaris, Pinn

CORNERS = Path(__file__).parents[2] / "benchmarks" / "untuned" / "corners"
both = pytest.mark.parametrize("method", [Pinn(reference=False), Lagaris(reference=False)], ids=["pinn", "lagaris"])


@both
def test_a_source_that_jumps_along_a_circle(method, true_error):
    problem = Problem(
        domain={"x": [-1, 1], "y": [-1, 1]},
        fields="u",
        define={"d": "(x^2 + y^2)/0.49"},
        equations="laplace(u) = if(d < 1, 4/0.49, 0)",
        conditions="u = 1 + log(d) on boundary",
        exact={"u": "if(d < 1, d, 1 + log(d))"},
    )
    assert true_error(problem, problem.solve(method, tol=3e-3)) < 3e-3


@both
def test_a_flux_that_kinks_with_the_solution(method, true_error):
    problem = Problem(
        domain={"x": [0, 1]},
        fields="u",
        equations="diff(max(u, 0.2)*u_x, x) = 0",
        conditions=["u(0) = 0", "u(1) = 1"],
        exact={"u": "if(x < 1/13, 2.6*x, sqrt(abs(1.04*x - 0.04)))"},
    )
    solution = problem.solve(method)
    assert list(solution.fields) == ["u"]
    assert true_error(problem, solution) < 1e-4


@pytest.mark.parametrize(
    ("name", "method"), [("dead_core", Pinn), ("draining_tank", Pinn), ("power_law_flow", Lagaris)]
)
def test_a_slope_that_vanishes_or_is_infinite_at_a_kink(name, method, true_error):
    problem = Problem.load(CORNERS / f"{name}.yaml")
    assert true_error(problem, problem.solve(method(reference=False))) < 1e-4


@pytest.mark.parametrize("side", [1, -1])
def test_a_trial_function_takes_a_sudden_exchange_of_heat(side, true_error):
    problem = Problem(
        domain={"x": sorted([0, 4 * side]), "t": [0, 0.1]},
        fields="u",
        define={"s": f"{side}*x/sqrt(4*t)"},
        equations="u_t = u_xx",
        conditions=["u(x, 0) = 0", f"{side}*u_x(0, t) = 5*(u(0, t) - 1)", f"u({4 * side}, t) = 0"],
        exact={"u": f"erfc(s) - exp({5 * side}*x + 25*t)*erfc(s + 5*sqrt(t))"},
    )
    solution = problem.solve(Lagaris(reference=False), tol=1e-3)
    assert true_error(problem, solution) < 1e-3
    assert solution.report.details["windows"] == 1


def test_units_drift_with_a_travelling_front(true_error):
    front = Problem(
        domain={"x": [0, 1], "t": [0, 1]},
        fields="u",
        define={"U": "tanh((x - 0.2 - 0.6*t)/0.05)"},
        equations="u_t + 0.6*u_x = 0",
        conditions=["u(x, 0) = U", "u(0, t) = U"],
        exact={"u": "U"},
    )
    solution = front.solve(Pinn(reference=False), tol=1e-3)
    assert true_error(front, solution) < 1e-3
    units = solution.fields["u"].terms[0].network
    assert float(units.drifts[units.sharpness[:, 0] > 10, 0].median()) == pytest.approx(0.6, abs=0.05)


@both
def test_continuation_finds_the_blasius_layer(method):
    conditions = ["f(0) = 0", "f'(0) = 0", "f'(12) = 1"]
    problem = Problem(domain={"x": [0, 12]}, fields="f", equations="2*f''' + f*f'' = 0", conditions=conditions)
    assert problem.solve(method)["f''"](x=0) == pytest.approx(0.3320573, rel=2e-3)


def test_an_exponential_that_is_huge_at_typical_states_keeps_its_weight(true_error):
    problem = Problem(
        domain={"t": [0, 1]},
        fields=["q", "i"],
        define={"drive": "40*t + exp(-3) + log(40*t + exp(-3)) + 3"},
        equations=["q' = i", "i = exp(drive - i - 3)"],
        conditions="q(0) = 0",
        exact={"q": "20*t^2 + exp(-3)*t", "i": "40*t + exp(-3)"},
    )
    assert true_error(problem, problem.solve(Pinn(reference=False))) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(("sign", "start", "age"), [("", 0, "t"), ("-", 0.1, "(0.1 - t)")], ids=["onward", "backward"])
def test_a_trial_function_takes_a_step_in_the_state_at_either_end_of_time(sign, start, age, true_error):
    problem = Problem(
        domain={"x": [-4, 4], "t": [0, 0.1]},
        fields="u",
        equations=f"u_t = {sign}u_xx",
        conditions=[f"u(x, {start}) = if(x > 0, 1, -1)", "u(-4, t) = -1", "u(4, t) = 1"],
        exact={"u": f"erf(x/sqrt(4*{age}))"},
    )
    assert true_error(problem, problem.solve(Lagaris(reference=False))) < 1e-4


def test_a_small_source_is_not_overlooked(true_error):
    problem = Problem.load(CORNERS / "small_source.yaml")
    assert true_error(problem, problem.solve(Pinn(), tol=1e-2)) < 1e-2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["outflow_layer", "split_electrode", "late_quench"])
def test_a_trial_function_takes_layers_and_jumps_on_walls(name):
    assert Problem.load(CORNERS / f"{name}.yaml").solve(Lagaris(reference=False)).true_error < 1e-4


def test_a_stiff_intermediate_is_scaled_by_the_term_that_limits_it():
    assert 1e-5 < field_scales(Problem.load("robertson").statement)["B"].size < 1e-3  # it peaks at 3.6e-5


@pytest.mark.slow
def test_errors_that_an_unstable_state_feeds_are_not_taken_for_a_blow_up():
    assert Problem.load(CORNERS.parent / "invading_species.yaml").solve("pinn").true_error < 1e-4

"""Drawn operators, conditions and solutions: both methods recover the solution, and trial functions are exact."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import pdsl
from pdsl.compiler.evaluation import evaluate
from pdsl.solvers import Lagaris, Pinn

QUICK = settings(max_examples=5, deadline=None, derandomize=True, database=None, suppress_health_check=[*HealthCheck])
SIGNS = {0: "-", 1: "+"}


def number(lower, upper):
    return st.floats(lower, upper).map(lambda value: round(value, 2))


@st.composite
def problems(draw):
    """A diffusion problem in any units, with the left sides of its conditions and their places."""
    other = draw(st.sampled_from(["", "y", "t"]))
    length, size = 10.0 ** draw(st.integers(-3, 2)), 10.0 ** draw(st.integers(-4, 5))
    domain = {name: [0, length * draw(number(0.5, 2))] for name in "x" + other}
    diffusion = f"diff((1 + {draw(number(0, 0.8))}*x/L)*u_x, x)*L^2"
    reaction = f"{draw(number(0.5, 3))}*u + {draw(st.sampled_from([0, 0.3]))}*u^3/S^2"
    rest = {"": "0", "y": "-u_yy*L^2", "t": "u_t*L"}[other]
    sides = [("u", "t", 0.0)] if other == "t" else []
    for name in ("x" + other).removesuffix("t"):
        for end, place in enumerate(domain[name]):
            kinds = ["u", f"u_{name}", f"u {SIGNS[end]} {draw(number(0.2, 2))}*L*u_{name}"]
            sides.append((draw(st.sampled_from(kinds)), name, place))

    def condition(left, name, place):
        arguments = "(" + ", ".join(repr(place) if each == name else each for each in domain) + ")"
        return " ".join(word + arguments if "u" in word else word for word in left.split()) + " = 0"

    phase = " + ".join(f"{draw(number(0.5, 3))}*{name}/L" for name in domain)
    problem = pdsl.Problem(
        domain=domain,
        fields="u",
        parameters={"L": length, "S": size},
        equations=f"{rest} = {diffusion} + {draw(number(-1, 1))}*L*u_x - ({reaction})",
        conditions=[condition(*side) for side in sides],
    )
    return problem.manufacture(u=f"S*(sin({phase}) + {draw(number(-1, 1))}*exp(-x/L))"), sides


@pytest.mark.slow
@pytest.mark.parametrize("method", [Pinn, Lagaris])
@QUICK
@given(drawn=problems())
def test_the_manufactured_solution_is_recovered(method, drawn, true_error):
    problem, _ = drawn
    assert true_error(problem, problem.solve(method=method(reference=False), tol=1e-5)) <= 1e-5


@QUICK
@given(drawn=problems())
def test_trial_functions_meet_their_conditions_before_any_training(drawn):
    problem, sides = drawn
    with pytest.raises(pdsl.ConvergenceError) as caught:
        problem.solve(method=Lagaris(layers=(3,), optimiser="gd", rate=1e-12, steps=1), tol=1e-3)
    untrained, statement = caught.value.solution, problem.statement
    for (left, name, place), relation in zip(sides, statement.conditions, strict=True):
        at = {each: np.linspace(*ends, 7) for each, ends in statement.domain.items()} | {name: place}
        values = untrained[left](**at)
        gaps = evaluate(statement, relation.residual, untrained.fields, at)
        usual = statement.parameters["S"] / (statement.parameters["L"] if left.startswith("u_") else 1)
        assert np.abs(gaps).max() <= 1e-12 * max(usual, np.abs(values).max())

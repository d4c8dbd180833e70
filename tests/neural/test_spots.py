"""On a disc, with no classical check, a term of the solution feeds a source of unit size through a tiny spot."""

import numpy as np
import pytest

from pdsl import ConvergenceError, Problem
from pdsl.compiler.evaluation import evaluate
from pdsl.language.symbols import JetVariable, jet_variables, symbol
from pdsl.solvers import Pinn

OWN = Pinn(reference=False)

SPOTS = {
    "gaussian": "exp(-((a - 0.43)^2 + (b - 0.21)^2)/w^2)/(pi*w^2)",
    "product": "exp(-((a - 0.43)/w)^2)*exp(-((b - 0.21)/w)^2)/(pi*w^2)",
    "round": "if((a - 0.43)^2 + (b - 0.21)^2 < w^2, 1/(pi*w^2), 0)",
    "square": "if(abs(a - 0.43) < w and abs(b - 0.21) < w, 1/(4*w^2), 0)",
    "sides": "if(0.43 < a < 0.43 + 2*w and 0.21 < b < 0.21 + 2*w, 1/(4*w^2), 0)",
    "smoothed": "(1 - tanh(((a - 0.43)^2 + (b - 0.21)^2)/w^2 - 1))/w^2",
    "lorentzians": "w^10/(w^2 + (a - 0.43)^2)^3/(w^2 + (b - 0.21)^2)^3",
    "tables": "spike(a)*spike(b + 0.2)",
}
ON_THE_RIM = {
    "gaussian": "exp(-((a - 0.43)/w)^2)/w",
    "lorentzian": "w^5/(w^2 + (a - 0.43)^2)^3",
    "window": "if(0.43 < a < 0.43 + w, 1/w, 0)",
    "steps": "(tanh((a - 0.43)/w) - tanh((a - 0.43)/w - 3))/w",
    "table": "spike(a)",
}


def disc(source, flux, width):
    return Problem(
        domain={"x": [-1, 1], "y": [-1, 1]},
        region={"rim": "x^2 + y^2 < 1"},
        fields=["a", "b", "u"],
        parameters={"w": width},
        tables={"spike": {"points": [-2, 0.43, 0.43 + width, 0.43 + 2 * width, 2], "values": [0, 0, 1 / width, 0, 0]}},
        equations=["laplace(a) = 0", "laplace(b) = 0", f"-laplace(u) = 4 + {source}"],
        conditions=["a = x on rim", "b = y on rim", f"dn(u) + u = {flux} on rim"],
    )


def added_at_the_centre(source, flux, width):
    """By Green's function, which is (1 - log r)/(2 pi) there, with a = x and b = y."""
    statement = disc(source, flux, width).statement
    relation, steps = statement.conditions[-1] if flux else statement.equations[-1], width * np.linspace(-30, 30, 1201)
    a, b = 0.43 + steps[:, None], 0.9 if flux else 0.21 + steps
    given = {JetVariable("a").symbol: symbol("x"), JetVariable("b").symbol: symbol("y")}
    term = relation.residual.xreplace({jet.symbol: 0 for jet in jet_variables(relation.residual)} | given)
    values = -evaluate(statement, term, {}, {"x": a, "y": b})
    if flux:
        return 2 * values.sum() * (steps[1] - steps[0]) / np.sqrt(1 - 0.43**2) / (2 * np.pi)
    return ((values - 4) * (1 - np.log(np.hypot(a, b)))).sum() * (steps[1] - steps[0]) ** 2 / (2 * np.pi)


@pytest.mark.parametrize(
    ("source", "flux", "width"),
    [*((spot, 0, 3e-3) for spot in SPOTS.values()), *((0, peak, 1e-5) for peak in ON_THE_RIM.values())],
    ids=[*SPOTS, *(f"{name} on the rim" for name in ON_THE_RIM)],
)
def test_the_answer_is_right_or_the_line_is_named(source, flux, width):
    try:
        solution = disc(source, flux, width).solve(OWN, tol=1e-2)
    except ConvergenceError as refusal:
        assert ("dn(u) + u =" if flux else "-laplace(u) =") in str(refusal)
        assert not (refusal.solution and refusal.solution.checked)
    else:
        assert solution["u"](x=0, y=0) == pytest.approx(3 + added_at_the_centre(source, flux, width), abs=1e-2)


def test_a_spot_at_a_round_place_is_not_passed_by():
    with pytest.raises(ConvergenceError, match="too narrow"):
        disc("exp(-((a - 0.5)^2 + b^2)/w^2)/(pi*w^2)", 0, 1e-3).solve(OWN, tol=1e-2)


def test_a_spot_that_the_solution_never_reaches_is_no_obstacle():
    solution = disc(SPOTS["gaussian"].replace("0.43", "1.43"), 0, 3e-3).solve(OWN, tol=1e-3)
    assert solution["u"](x=0, y=0) == pytest.approx(3, abs=2e-3)


def test_a_spot_that_the_network_has_resolved_is_no_obstacle(true_error):
    problem = Problem(domain={"x": [0, 1]}, fields="u", equations="u_xx = 1e3*exp(8*u)", conditions="u = 0 on boundary")
    problem = problem.manufacture(u="exp(-((x - 0.613)/0.01)^2)")
    assert true_error(problem, problem.solve(OWN, tol=1e-3)) <= 1e-3


def test_what_only_the_audit_has_seen_gets_points_and_units(monkeypatch):
    monkeypatch.setattr("pdsl.solvers.neural.formulation.boxed_features", lambda statement: np.empty((0, 1, 2)))
    source = "exp(-((x - 0.37)/1e-6)^2)/(1e-6*sqrt(pi))"
    problem = Problem(
        domain={"x": [0, 1]}, fields="u", equations=f"-u_xx = 8 + {source}", conditions="u = 0 on boundary"
    )
    solution = problem.solve(OWN, tol=1e-3)
    assert solution["u"](x=0.5) == pytest.approx(1 + 0.37 / 2, abs=1e-3)

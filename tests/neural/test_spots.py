"""On a disc, where fd is no check, a term of the solution feeds a source of unit size through a tiny spot."""

import pytest

from pdsl import ConvergenceError, Problem
from pdsl.solvers import Pinn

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


@pytest.mark.parametrize(
    ("source", "flux", "width"),
    [*((spot, 0, 3e-3) for spot in SPOTS.values()), *((0, peak, 1e-5) for peak in ON_THE_RIM.values())],
    ids=[*SPOTS, *(f"{name} on the rim" for name in ON_THE_RIM)],
)
def test_an_answer_that_ignores_the_spot_is_not_returned(source, flux, width):
    with pytest.raises(ConvergenceError, match="too narrow") as caught:
        disc(source, flux, width).solve(tol=1e-2)
    assert not caught.value.solution.checked


def test_a_spot_that_the_solution_never_reaches_is_no_obstacle():
    solution = disc(SPOTS["gaussian"].replace("0.43", "1.43"), 0, 3e-3).solve(tol=1e-3)
    assert solution["u"](x=0, y=0) == pytest.approx(3, abs=2e-3)


def test_a_spot_that_the_network_has_resolved_is_no_obstacle(true_error):
    problem = Problem(domain={"x": [0, 1]}, fields="u", equations="u_xx = 1e3*exp(8*u)", conditions="u = 0 on boundary")
    problem = problem.manufacture(u="exp(-((x - 0.613)/0.01)^2)")
    assert true_error(problem, problem.solve(Pinn(reference=False), tol=1e-3)) <= 1e-3

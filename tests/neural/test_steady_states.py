"""Which steady state a network returns with no classical solution as the check."""

import numpy as np
import pytest
from scipy.integrate import solve_bvp

from pdsl import ConvergenceError, Problem
from pdsl.solvers import Lagaris, Pinn

OWN = Pinn(reference=False)


def in_a_disc(reaction, **keys):
    return Problem(
        domain={"x": [-1, 1], "y": [-1, 1]},
        region={"rim": "x^2 + y^2 < 1"},
        fields="u",
        equations=f"laplace(u) + {reaction} = 0",
        conditions="u = 0 on rim",
        **keys,
    )


def at_the_centre(reaction):
    radii = np.linspace(0, 1, 50)
    found = solve_bvp(
        lambda r, y: [y[1], -reaction(y[0])],
        lambda first, last: [first[1], last[0]],
        radii,
        [1 - radii**2, -2 * radii],
        S=np.diag([0.0, -1.0]),
        tol=1e-7,
    )
    return found.y[0, 0]


@pytest.mark.parametrize("method", [OWN, Lagaris(reference=False)], ids=["pinn", "lagaris"])
def test_a_population_that_can_grow_is_not_left_extinct(method):
    solution = in_a_disc("20*u*(1 - u)").solve(method, tol=1e-3)
    assert solution["u"](x=0, y=0) == pytest.approx(at_the_centre(lambda u: 20 * u * (1 - u)), abs=1e-3)
    assert "another steady state" in solution.report.notes[0]


def test_one_that_cannot_grow_is():
    assert in_a_disc("5*u*(1 - u)").solve(OWN, tol=1e-3)["u"](x=0, y=0) == pytest.approx(0, abs=1e-6)


def test_mirror_images_are_left_to_a_guess():
    with pytest.raises(ConvergenceError, match=r"several steady states.*'guess'"):
        in_a_disc("10*(u - u^3)").solve(OWN, tol=1e-3)


@pytest.mark.parametrize("side", [1, -1])
def test_an_imperfection_decides_between_them(side):
    solution = in_a_disc(f"10*(u - u^3) + {0.01 * side}").solve(OWN, tol=1e-3)
    right = side * at_the_centre(lambda u: 10 * (u - u**3) + 0.01)
    assert solution["u"](x=0, y=0) == pytest.approx(right, abs=1e-3)


def test_a_guess_may_choose_an_unstable_state_which_is_marked():
    solution = in_a_disc("exp(u)", guess={"u": "3.5*(1 - x^2 - y^2)^2"}).solve(OWN, tol=1e-3)
    assert solution["u"](x=0, y=0) == pytest.approx(np.log(8 * (3 + 8**0.5)), abs=5e-3)
    assert "unstable" in solution.report.notes[0]


@pytest.mark.parametrize("seed", range(3))
def test_no_step_crosses_the_pole_of_a_saturating_uptake(seed):
    problem = Problem(
        domain={"r": [0, 3e-4]},
        coordinates="spherical",
        fields="c",
        equations="2e-9*laplace(c) = 0.05*c/(0.005 + c)",
        conditions="c(3e-4) = 0.2",
    )
    solution = problem.solve(OWN, seed=seed)
    assert solution["c"](r=0) == pytest.approx(8.77e-6, abs=5e-5)

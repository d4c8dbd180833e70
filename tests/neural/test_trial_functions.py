"""What `lagaris` builds in, how it prints it, and what it declines."""

import numpy as np
import pytest

import pdsl
from pdsl.solvers import Lagaris

SLAB = {"x": [0, 1], "t": [0, 1]}
ALONG = np.linspace(0, 1, 9)


def test_the_trial_function_is_printed():
    problem = pdsl.Problem(domain={"x": [0, 2]}, fields="u", equations="u_xx = u", conditions=["u(0) = 0", "u(2) = 6"])
    (text,) = Lagaris().trial_functions(problem).values()
    assert sorted(text.split(" + ")) == ["3*x", "N*x*(x - 2)"]


def test_conditions_that_disagree_in_a_corner_both_hold():
    conditions = ["T(x, 0) = 0", "-T_x(0, t) = 1", "T_x(1, t) = -2*T(1, t)"]
    solution = pdsl.Problem(domain=SLAB, fields="T", equations="T_t = T_xx", conditions=conditions).solve("lagaris")
    assert solution["T"](x=ALONG, t=0) == pytest.approx(0, abs=1e-13)
    assert solution["T_x"](x=0, t=ALONG[1:]) == pytest.approx(-1, abs=1e-11)
    assert solution["T_x + 2*T"](x=1, t=ALONG[1:]) == pytest.approx(0, abs=1e-11)


def test_initial_value_and_velocity_hold():
    conditions = ["u(x, 0) = sin(pi*x)", "u_t(x, 0) = sin(2*pi*x)", "u = 0 on boundary"]
    solution = pdsl.Problem(domain=SLAB, fields="u", equations="u_tt = u_xx", conditions=conditions).solve("lagaris")
    assert solution["u - sin(pi*x)"](x=ALONG, t=0) == pytest.approx(0, abs=1e-14)
    assert solution["u_t - sin(2*pi*x)"](x=ALONG, t=0) == pytest.approx(0, abs=1e-14)
    assert solution["u"](x=1, t=ALONG) == pytest.approx(0, abs=1e-14)


def test_values_hold_on_a_box_and_its_hole():
    solution = pdsl.Problem(
        domain={"x": [0, 1], "y": [0, 1]},
        region={"hole": "(x - 0.5)^2 + (y - 0.5)^2 > 0.3^2"},
        fields="u",
        equations="laplace(u) = 0",
        conditions=["u = x*y on box", "u = x*y on hole"],
    ).solve("lagaris", tol=1e-2)
    rim = {"x": 0.5 + 0.3 * np.cos(6 * ALONG), "y": 0.5 + 0.3 * np.sin(6 * ALONG)}
    assert solution["u - x*y"](**rim) == pytest.approx(0, abs=1e-13)
    assert solution["u - x*y"](x=1, y=ALONG) == pytest.approx(0, abs=1e-13)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"conditions": ["u(x, 0) = 1", "u(0, t) = 1", "u_x(1, t) = 1 - u(1, t)^4"]}, "not linear"),
        ({"conditions": ["u(x, 0) = 1", "u(0, t) = u(1, t)", "u_x(0, t) = 0"]}, "ties different"),
        (
            {"conditions": ["u(x, 0) = 1", "u(0, t) = 1", "u(1, t) = 1 where t < 0.5", "u_x(1, t) = 0 where t > 0.5"]},
            "only a part",
        ),
        ({"conditions": ["u(x, 0) = 0", "u(0, t) = 0", "max(t - 0.9, 0)*u_x(1, t) + u(1, t) = t"]}, "may vanish"),
        ({"periodic": "x", "conditions": "u(x, 0) = x*(1 - x)"}, "not smooth across the ends of x"),
    ],
)
def test_what_cannot_be_built_in_is_sent_to_pinn(keys, words):
    with pytest.raises(pdsl.ProblemError, match=rf"lagaris cannot.*{words}.*'pinn'"):
        pdsl.Problem(domain=SLAB, fields="u", equations="u_t = u_xx", **keys).solve("lagaris")


@pytest.mark.parametrize("wall", ["u(0, t) = if(t > 0, 1, 0)", "u_x(0, t) = sign(t)"])
def test_data_that_switch_at_the_very_start_never_give_a_wrong_answer(wall):
    conditions = ["u(x, 0) = 0", wall, "u(1, t) = 0"]
    problem = pdsl.Problem(domain={"x": [0, 1], "t": [0, 1]}, fields="u", equations="u_t = u_xx", conditions=conditions)
    with pytest.raises(pdsl.ProblemError, match="switch right at t = 0"):
        problem.solve(Lagaris(reference=False))


@pytest.mark.parametrize("spot", ["exp(-((x - 0.3)^2 + (y - 0.4)^2)/1e-6)", "if(abs(x - 0.3) < 1e-3, 1, 0)"])
def test_a_start_that_disagrees_with_a_rim_in_one_small_spot_is_declined(spot):
    problem = pdsl.Problem(
        domain={"x": [-0.5, 0.5], "y": [-0.5, 0.5], "t": [0, 1]},
        region={"rim": "x^2 + y^2 < 0.25"},
        fields="u",
        equations="u_t = laplace(u)",
        conditions=[f"u(x, y, 0) = {spot}", "u = 0 on rim"],
    )
    assert "cannot be built in together" in Lagaris().objection(problem.statement)


def test_data_on_the_faces_of_many_dimensions_are_declined():
    with pytest.raises(pdsl.ProblemError, match="along 5 coordinates"):
        pdsl.Problem.load("poisson_5d").solve("lagaris")

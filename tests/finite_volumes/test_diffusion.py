"""Degenerate diffusion against similarity solutions and balances."""

import numpy as np
import pytest
from pytest import approx
from scipy import special
from scipy.optimize import brentq

from pdsl import Problem, ProblemError
from pdsl.solvers import FiniteVolumes
from pdsl.solvers.base import Task

SOIL = {
    "Se": "if(h < 0, (1 + (a*h)^2)^-0.5, 1)",
    "theta": "0.08 + 0.35*Se",
    "K": "if(z > 0.7, 0.25, 1)*sqrt(Se)*(1 - sqrt(1 - Se^2))^2",
    "a": "if(z > 0.7, 3.6, 7)",
}


def assert_right(solution):
    assert solution.true_error < solution.error_estimate
    assert solution.report.details["imbalance"] < 1e-12
    assert solution.fields["u"].values.min() > -1e-8


def test_barenblatts_solution_in_a_sphere():
    problem = Problem(
        domain={"r": [0, 4], "t": [0, 3]},
        coordinates="spherical",
        fields="u",
        equations="u_t = div(2*u*grad(u))",
        conditions=["u(r, 0) = max(0.2 - r^2/20, 0)", "u(4, t) = 0"],
        exact={"u": "(1 + t)^-0.6*max(0.2 - r^2/20*(1 + t)^-0.4, 0)"},
    )
    assert_right(problem.solve("fv"))


@pytest.mark.slow
def test_barenblatts_solution_in_a_plane():
    problem = Problem(
        domain={"x": [-3, 3], "y": [-3, 3], "t": [0, 3]},
        periodic="y",
        fields="u",
        equations="u_t = laplace(u^2)",
        conditions=["u(x, y, 0) = max(0.2 - (x^2 + y^2)/16, 0)", "u = 0 on boundary"],
        exact={"u": "(1 + t)^-0.5*max(0.2 - (x^2 + y^2)/16*(1 + t)^-0.5, 0)"},
    )
    assert_right(problem.solve("fv"))


def test_an_enthalpy_puts_the_front_where_stefan_does():
    speed = brentq(lambda k: k * np.exp(k**2) * special.erf(k) - 1 / np.sqrt(np.pi), 0.1, 1)
    solution = Problem(
        domain={"x": [0, 2], "t": [0, 1]},
        fields="H",
        define={"T": "min(H, 0) + max(H - 1, 0)"},
        equations="H_t = T_xx",
        conditions=["H(x, 0) = 0", "T(0, t) = 1", "H_x(2, t) = 0"],
    ).solve(tol=1e-2)
    front = solution["H"].crossing(0.5, t=1)
    assert abs(front.value - 2 * speed) < front.error < 0.1


@pytest.mark.parametrize("peak", ["if(abs(T - 5) < 0.01, 500, 0)", "10*exp(-((T - 5)/0.01)^2)/(0.01*sqrt(pi))"])
def test_no_step_passes_over_a_narrow_latent_heat(peak):
    """In the end all has melted, so the mean temperature is the heat put in less the latent heat."""
    solution = Problem(
        domain={"x": [0, 1], "t": [0, 20]},
        fields="T",
        equations=f"(1 + {peak})*T_t = T_xx",
        conditions=["T(x, 0) = 1", "T_x(0, t) = -1", "T_x(1, t) = 0"],
    ).solve("fv", tol=2e-2)
    assert solution["integral(T)"](t=20) == approx(1 + 20 - 10, rel=1e-4)


@pytest.mark.slow
def test_rain_on_layered_soil_is_all_stored():
    solution = Problem(
        domain={"z": [0, 1], "t": [0, 1]},
        fields="h",
        define=SOIL,
        equations="theta_t = diff(K*(h_z + 1), z)",
        conditions=["h(z, 0) = -5", "K*(h_z(0, t) + 1) = 0", "K*(h_z(1, t) + 1) = 0.1"],
    ).solve("fv", tol=3e-2)
    assert np.diff(solution["integral(theta)"](t=[0, 1])) == approx(0.1, rel=5e-3)


def test_diffusion_that_runs_backwards_between_two_states_is_refused():
    problem = Problem(
        domain={"x": [-1, 1], "t": [0, 0.1]},
        fields="u",
        equations="u_t = diff(u^3 - u, x, 2)",
        conditions=["u(x, 0) = 1.5*sign(x)", "u_x = 0 on boundary"],
    )
    with pytest.raises(ProblemError, match="backwards"):
        problem.solve("fv", tol=0.2)


def tilted(equation, condition="u = 0 on boundary", **keys):
    """Barenblatt's solution, stretched by the tensor [[1, 0.8], [0.8, 1]]."""
    return Problem(
        domain={"x": [-3, 3], "y": [-3, 3], "t": [0, 3]},
        fields="u",
        define={"s": "(x^2 - 1.6*x*y + y^2)/0.36", "K": "[[1, 0.8], [0.8, 1]]"},
        equations=equation,
        conditions=["u(x, y, 0) = max(0.2 - s/16, 0)", condition],
        **keys,
    )


@pytest.mark.slow
def test_an_anisotropic_front_does_not_undershoot():
    exact = {"u": "(1 + t)^-0.5*max(0.2 - s/16*(1 + t)^-0.5, 0)"}
    assert_right(tilted("u_t = div(2*u*dot(K, grad(u)))", exact=exact).solve("fv", tol=3e-2))


def test_nothing_passes_an_insulated_side_of_an_anisotropic_medium():
    statement = tilted("u_t = div(dot(K, grad(u)))", "dot(dot(K, grad(u)), normal) = 0 on boundary").statement
    scheme = FiniteVolumes(cells=12).discretise(statement, 0.1)
    cells = scheme.grid.nodes(0)[1:-1]
    values = scheme.march(Task(0.1)).fields["u"].on_grid([cells, cells, np.array([0.0, 3.0])])
    assert values[..., 1].sum() == approx(values[..., 0].sum(), rel=1e-6)
    assert values[-1, -1, 1] > 5 * values[-1, 0, 1] >= 0


@pytest.mark.slow
def test_a_tensor_that_is_not_positive_is_refused():
    with pytest.raises(ProblemError, match="backwards"):
        tilted("u_t = 0.01*(u_xx + 2.5*u_xy + u_yy)").solve("fv", tol=0.2)


def test_integrals_of_the_flux_after_a_sudden_start_diverge_or_cover_the_truth():
    keys = {"domain": {"x": [0, 1], "t": [0, 0.01]}, "fields": "u", "equations": "u_t = u_xx"}
    solution = Problem(**keys, conditions=["u(x, 0) = 0", "u(0, t) = 1", "u(1, t) = 0"]).solve("fv")
    assert solution["integral(u_x(0, t)^2, t, 0, 0.01)"].read().error == np.inf  # the flux is 1/sqrt(pi*t)
    reading = solution["integral(abs(u_x(0, t))^1.5, t, 0, 0.01)"].read()
    assert abs(reading.value - 4 * 0.01**0.25 / np.pi**0.75) < reading.error < 0.2


@pytest.mark.slow
@pytest.mark.parametrize("depth", ["h", "abs(h)"])
def test_auto_finds_the_kink_of_a_strongly_curved_mound(depth):
    conditions = ["h(x, 0) = max(2*(1 - (x/20)^2), 0)", "h_x = 0 on boundary"]
    keys = {"domain": {"x": [0, 80], "t": [0, 30]}, "fields": "h", "equations": f"h_t = diff(25*{depth}*h_x, x)"}
    solution = Problem(**keys, conditions=conditions).solve()
    assert solution.report.method == "fv"
    assert solution["h"](x=0, t=30) == approx(2 / 23.5 ** (1 / 3), abs=1e-3)

"""The schemes with equal steps, and the energy of a gradient flow."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pdsl import Problem, ProblemError
from pdsl.compiler.gradient_flow import gradient_flow
from pdsl.compiler.grid.plan import make_plan
from pdsl.language.build import parse_expression
from pdsl.solvers import FiniteDifferences
from pdsl.solvers.base import Task
from pdsl.solvers.collocation.discretisation import SplineCollocation
from pdsl.solvers.collocation.meshing import first_mesh
from pdsl.solvers.collocation.sesav import Sesav
from pdsl.solvers.discretisation.level import Level

SLAB = {"x": [0, 1], "t": [0, 1]}
WAVY = "u(x, 0) = 0.7*cos(2*pi*x) + 0.2*sin(4*pi*x)"


def flow(equation="u_t = 0.01*u_xx + u - u^3", conditions=(WAVY,), periodic="x"):
    return Problem(domain=SLAB, fields="u", equations=equation, conditions=list(conditions), periodic=periodic)


def scheme(problem, order, central=None):
    plan = make_plan(problem.statement)
    system = SplineCollocation(plan, first_mesh(plan, 6, 1e-6, 48, central))
    return Sesav(Level(plan, Task(1e-6), 1e-6, 6, False, 1.0), system, system.initial(np.zeros(1)), order)


FLOWS = {
    "local": flow(),
    "nonlocal": flow("u_t = convolve(9*exp(-x^2/0.01), u) - convolve(9*exp(-x^2/0.01), 1)*u + sin(3*u)"),
    "walls": flow(
        "2*u_t = diff(0.02*(1 + x)*u_x, x) + u - u^3", [WAVY, "u(0, t) = 0.7", "u_x(1, t) = 3 - 0.7*u(1, t)"], []
    ),
}


@pytest.mark.parametrize("name", ["local", "nonlocal"])
@pytest.mark.parametrize("order", [1, 2])
def test_sesav_has_its_order(name, order):
    ends = []
    for steps in (64, 128, 256):
        stepper = scheme(FLOWS[name], order)
        ends.append([stepper.advance(0, 0.5 / steps) for _ in range(steps)][-1])
    changes = np.abs(np.diff(ends, axis=0)).max(axis=(1, 2))
    assert np.log2(changes[0] / changes[1]) == pytest.approx(order, abs=0.1)


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(name=st.sampled_from(list(FLOWS)), order=st.sampled_from([1, 2]), decades=st.floats(-3, 2))
def test_no_step_raises_the_modified_energy(name, order, decades):
    stepper = scheme(FLOWS[name], order)
    energies = [stepper.record()["modified_energy"]]
    for _ in range(12):
        stepper.advance(0, 10**decades)
        energies.append(stepper.record()["modified_energy"])
    assert np.diff(energies).max() <= 1e-12
    assert energies[-1] < energies[0]


@pytest.mark.parametrize("step", [0.01, 1, 1000])
def test_the_first_order_scheme_keeps_the_bound_at_any_step(step):
    stepper = scheme(flow(), 1, central=2)
    assert stepper.kappa == pytest.approx(2, rel=0.02)
    assert max(np.abs(stepper.advance(0, step)).max() for _ in range(30)) <= 1 + 1e-12


@pytest.mark.parametrize("step", [None, 0.06, 50])
@pytest.mark.parametrize(("stepper", "tol"), [("sesav1", 1e-2), ("sesav2", 1e-4), ("rk4", 1e-6)])
def test_a_chosen_stepper_is_checked_like_any_other(stepper, tol, step):
    at = {"x": np.linspace(0, 1, 41)[:, None], "t": np.linspace(0, 1, 21)}
    solution, truth = (
        flow().solve(FiniteDifferences(stepper=stepper, step=step), tol=tol),
        flow().solve(tol=1e-9)["u"](**at),
    )
    assert np.sqrt(np.mean((solution["u"](**at) - truth) ** 2)) / truth.std() < 2 * tol


def test_the_recorded_energy_is_the_integral_of_its_density():
    solution = flow().solve(FiniteDifferences(stepper="sesav2"), tol=1e-4)
    details = solution.report.details
    integral = solution["integral(0.005*u_x^2 - u^2/2 + u^4/4, x, 0, 1)"](t=details["times"])
    assert details["energy"] == pytest.approx(integral, abs=1e-6)


def test_the_energy_is_derived_from_the_equation():
    statement = flow("3*u_t = 6*u_xx + 3*u - 3*u^3").statement
    found = gradient_flow(statement)
    assert (found.quadratic + found.potential - parse_expression(statement, "u_x^2 - u^2/2 + u^4/4")).expand() == 0


@pytest.mark.parametrize(
    ("equation", "reason"),
    [
        ("u_t = u_xx + u_x", "transports"),
        ("u_t = (2 + sin(2*pi*x))*u_xx", "transports"),
        ("u_t = u_xx - u*u_x", "not linear"),
        ("u_t = u_xx + t*u", "driven in time"),
        ("u_t = u_xxx", "order 3"),
        ("u_t = convolve(exp(-(x - 0.1)^2), u)", "not symmetric"),
    ],
)
def test_what_is_no_gradient_flow_is_refused(equation, reason):
    with pytest.raises(ProblemError, match=reason):
        flow(equation).solve(FiniteDifferences(stepper="sesav1"))


def test_a_fixed_order_is_checked_by_halving():
    solution = Problem.load("poisson").solve(FiniteDifferences(order=2), tol=1e-3)
    assert solution.report.details["degree"] == 1
    assert solution.error_estimate / 20 < solution.true_error < solution.error_estimate

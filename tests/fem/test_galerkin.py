"""The discrete equations: their derivatives, their order of convergence, and the solvers of their linear systems."""

from dataclasses import replace

import numpy as np
import pytest

from pdsl import Problem
from pdsl.compiler.point import Point
from pdsl.language.symbols import JetVariable
from pdsl.numerics.radau import radau
from pdsl.results.measure import true_errors
from pdsl.solvers import FiniteElements
from pdsl.solvers.base import Task

pytest.importorskip("ngsolve")

from pdsl.solvers.fem import indicators, linear_solver, unassembled
from pdsl.solvers.fem.mesh import MeshRecipe

SQUARE = {"x": [0, 1], "y": [0, 1]}
CUBE = {**SQUARE, "z": [0, 1]}


def discretised(problem, recipe, size=0.3):
    first = FiniteElements(size=size).discretise(problem.statement, 1e-3)
    return first.on(first.form, recipe)


def inverse(system, point, shift=0.0, target=1e-8):
    solver = system.linear_solver(FiniteElements().level(system, Task(target), target))
    solver.hold(system.linearise(point))
    return solver, solver.factor(np.array([shift]), np.ones(len(system.columns)))


def solved(system):
    zero = Point([np.zeros((1, system.size))])
    return -inverse(system, zero)[1](system.residual(zero))


def error_of(system):
    return max(true_errors(system.plan.statement, system.fields(solved(system)), {}).values())


def halved(system):
    cuts = (*system.mesh.recipe.bisections, np.arange(system.mesh.parent_count))
    return system.on(system.form, replace(system.mesh.recipe, bisections=cuts))


@pytest.mark.parametrize("order", [2, 3, 4])
def test_the_error_falls_at_one_order_above_the_degree_on_a_curved_domain(order):
    problem = Problem(
        domain=SQUARE,
        region={"hole": "x^2 + y^2 > 0.25"},
        fields="u",
        equations="div((1 + x)*grad(u)) = 0",
        conditions=["dn(u) = -u on hole", "u = 0 on box"],
    ).manufacture(u="sin(3*x)*exp(y)")
    coarse = halved(discretised(problem, MeshRecipe(order)))
    assert np.log2(error_of(coarse) / error_of(halved(coarse))) == pytest.approx(order + 1, abs=0.35)


def test_layers_make_the_error_at_a_crack_fall_exponentially():
    problem = Problem(
        domain={"x": [-1, 1], "y": [0, 1]},
        fields="u",
        define={"root": "sqrt((sqrt(x^2 + y^2) + x)/2)"},
        equations="laplace(u) = 0",
        conditions=["u = root on box where y > 0", "u(x, 0) = 0 where x < 0", "u_y(x, 0) = 0 where x >= 0"],
        exact={"u": "root"},
    )
    errors = [error_of(discretised(problem, MeshRecipe(order, 2 * order - 2))) for order in (3, 4, 5)]
    assert errors[1] < errors[0] / 4 and errors[2] < errors[1] / 4
    assert error_of(discretised(problem, MeshRecipe(5))) > 100 * errors[2]


COUPLED = Problem(
    domain={**SQUARE, "t": [0, 1]},
    region={"wall": "x^2 + y^2 > 0.2"},
    fields={"u": ["x", "y", "t"], "v": ["x", "y", "t"], "p": ["x", "y", "t"], "b": ["t"]},
    define={"U": ["u", "v"], "S": "0.002*(1 + u^2)*sym(grad(U)) - p*identity"},
    equations=[
        "U_t + dot(grad(U), U) = div(S) + [b*integral(u^2), 0]",
        "div(U) = 0",
        "b_t = integral(u*b on wall) - v(0.5, 0.6, t)",
    ],
    conditions=[
        "U(x, y, 0) = 0",
        "b(0) = 1",
        "dot(U, normal) = 0 on wall",
        "cross(normal, dot(S, normal)) = 0 on wall",
        "U = [b, t] on box where x < 1",
        "dot(S, normal) = -U*u^2 on box where x >= 1",
    ],
)


@pytest.fixture(scope="module")
def coupled():
    """With stabilisation at work, a sliding wall, integrals, a value at a point and a field of time alone."""
    system = discretised(COUPLED, MeshRecipe(3))
    random = np.random.default_rng(0)
    states = [system.uniform({"u": 1.0, "b": 2.0})[None] + 0.05 * random.standard_normal((1, system.size))] * 2
    return system, Point(states, np.array([0.3])), random


def test_the_linearisation_is_the_derivative_of_the_residual(coupled):
    system, point, random = coupled
    changes = list(random.standard_normal((2, 1, system.size)))
    step = 1e-7

    def residual(distance):
        return system.residual(point._replace(states=[y + distance * dy for y, dy in zip(point.states, changes)]))

    difference = (residual(step) - residual(-step)) / (2 * step)
    assert system.linearise(point).product(changes) == pytest.approx(difference, rel=1e-4, abs=1e-7)


@pytest.mark.parametrize("shift", [3.0, 2 + 5j])
def test_the_solver_inverts_the_linearisation_with_its_integrals(coupled, shift):
    system, point, random = coupled
    wanted = random.standard_normal((1, system.size)) + 0 * shift
    solver, solve = inverse(system, point, shift)
    assert solve(solver.jacobian.apply(wanted, np.array([shift]))) == pytest.approx(wanted, abs=1e-6)


@pytest.mark.parametrize("drift", [0, 5])
def test_the_iteration_in_three_dimensions_agrees_with_a_factorisation(monkeypatch, drift):
    problem = Problem(
        domain=CUBE, fields="u", equations=f"{drift}*u_x - laplace(u) = exp(y)", conditions="u = x*z on boundary"
    )
    system = discretised(problem, MeshRecipe(4), size=0.5)
    zero = Point([np.zeros((1, system.size))])
    direct = solved(system)
    monkeypatch.setattr(linear_solver, "_MOST_FILL", 0)
    monkeypatch.setattr(unassembled, "_MOST_WORK", 0)
    solver, solve = inverse(system, zero)
    assert not solver.is_exact
    assert system.norms(solve(system.residual(zero)) + direct) < (1e-2 if drift else 1e-8) * system.norms(direct)


def test_stabilisation_keeps_an_unresolved_layer_from_ringing_upstream():
    problem = Problem(
        domain=SQUARE,
        fields="u",
        equations="u_x = 1e-7*laplace(u)",
        conditions=["u(0, y) = 0", "u(1, y) = 1", "dn(u) = 0 on box where 0 < x < 1"],
    )
    system = discretised(problem, MeshRecipe(3), size=0.1)
    field = system.fields(solved(system))["u"]
    assert np.abs(field.on_grid([np.linspace(0, 0.6, 20), np.linspace(0, 1, 20)])).max() < 1e-3


def test_states_keep_their_values_on_a_finer_mesh(coupled):
    system, point, random = coupled
    finer = halved(system.finer())
    points = dict(zip("xy", random.uniform(0.5, 1, (2, 50))))
    moved = finer.transfer(point.states[0], system)
    for jet in map(JetVariable, "uvpb"):
        expected = system.observe(jet, points) @ point.states[0][0]
        assert finer.observe(jet, points) @ moved[0] == pytest.approx(expected, abs=2e-3)


@pytest.mark.slow
def test_the_iteration_for_a_closed_flow_inverts_its_linearisation(monkeypatch):
    problem = Problem(
        domain=CUBE,
        fields=["u", "v", "w", "p"],
        define={"U": "[u, v, w]"},
        equations=["5*diff(U, x) + grad(p) = laplace(U) + [y, 0, 0]", "div(U) = 0"],
        conditions=["U = 0 on boundary", "integral(p) = 0"],
    )
    system = FiniteElements().discretise(problem.statement, 1e-4)  # whose coarse mesh has a cell in a corner
    wanted = system.state_of({"p": lambda at: np.sin(5 * at["x"]), "w": lambda at: at["x"] * at["y"] ** 2})
    for most_fill in (np.inf, 0):
        monkeypatch.setattr(linear_solver, "_MOST_FILL_OF_A_FLOW", most_fill)
        solver, solve = inverse(system, Point([wanted]))
        assert solver.is_exact == bool(most_fill)
        assert system.norms(solve(solver.jacobian.product([wanted])) - wanted).max() < 1e-3


def test_one_real_factorisation_serves_the_shifts_of_a_step(monkeypatch):
    problem = Problem(
        domain={**SQUARE, "t": [0, 1]},
        fields="u",
        equations="u_t + u_x = laplace(u) - integral(u)",
        conditions=["u(x, y, 0) = 0", "u = t on boundary"],
    )
    monkeypatch.setattr(linear_solver, "_SMALL", 0)
    system = discretised(problem, MeshRecipe(3))
    wanted = np.random.default_rng(0).standard_normal((3, system.size, 2)) @ [1, 1j]
    solver, _ = inverse(system, Point([np.zeros((1, system.size))] * 2, np.zeros(1)))
    for step in (0.1, 0.05):
        shifts = radau(6).shifts / step
        found = solver.factor(shifts, np.full(1, 1e-6))(solver.jacobian.apply(wanted, shifts))
        assert 1e-9 < np.linalg.norm(found - wanted) / np.linalg.norm(wanted) < 2e-3


def test_the_stages_of_a_step_have_the_same_residuals_together_as_one_by_one():
    problem = Problem(
        domain={**SQUARE, "t": [0, 1]},
        region={"hole": "x^2 + y^2 > 0.2"},
        fields="u",
        parameters={"k": 1e-4},
        equations="u_t + (2 + u)*u_x + u_y = div(k*(1 + u^2)*grad(u)) + sin(x + t)",
        conditions=["u(x, y, 0) = 0", "u = t on hole", "dn(u) = u on box"],
    )
    system = discretised(problem, MeshRecipe(3, layers=1))
    states = 0.1 * np.random.default_rng(0).uniform(size=(2, 3, system.size))
    point = Point(list(states), np.array([0.1, 0.2, 0.4]), {"k": np.array([1e-4, 2e-4, 3e-4])})
    singly = [system.assembler.residual(point.member(number)) for number in range(3)]
    assert system.residual(point) == pytest.approx(np.array(singly), abs=1e-9)


@pytest.mark.parametrize(("formula", "walls"), [("exp(-60*y)*(2 + x)", 1), ("sin(9*x)*sin(8*y)", 0)])
def test_only_a_boundary_layer_gets_layers_at_once(formula, walls):
    conditions = [f"u({place}) = {formula}" for place in ("0, y", "1, y", "x, 0", "x, 1")]
    problem = Problem(domain=SQUARE, fields="u", equations=f"laplace(u) = laplace({formula})", conditions=conditions)
    system = discretised(problem, MeshRecipe(4, layers=2))
    finer = system.refined(system.indicators(solved(system), np.full(1, 1e-6)))
    assert len(finer.mesh.recipe.walls) == walls


def test_a_linear_function_on_curved_cells_shows_no_error():
    problem = Problem(
        domain=SQUARE,
        region={"rim": "x^2 + y^2 < 1"},
        fields="u",
        equations="laplace(u) = 0",
        conditions="u = 3*x - y on boundary",
    )
    system = discretised(problem, MeshRecipe(4))
    state = solved(system)
    spectra = indicators.spectra(system.space.bases["u"], state)
    assert spectra[:, 2:].sum() < 1e-16
    assert spectra.sum() == pytest.approx(system.norms(state)[0] ** 2, rel=1e-2)

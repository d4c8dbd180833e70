"""The stencils' orders, and the Jacobian, against mathematics."""

import numpy as np
import pytest
import torch

from pdsl import Problem
from pdsl.compiler.grid.axis_mesh import GAUSS
from pdsl.compiler.grid.mesh import Mesh
from pdsl.compiler.grid.plan import make_plan
from pdsl.compiler.point import Point
from pdsl.numerics.radau import radau
from pdsl.results.measure import true_errors
from pdsl.solvers.base import Task
from pdsl.solvers.collocation.discretisation import SplineCollocation
from pdsl.solvers.collocation.meshing import first_mesh
from pdsl.solvers.discretisation.level import Level
from pdsl.solvers.steady.adaptive import solve_steady


def slope(errors):
    return np.log2(errors[-2] / errors[-1])


@pytest.mark.parametrize("order", [2, 4, 6])
@pytest.mark.parametrize("derivative", [1, 2, 3, 4])
def test_central_stencils_have_their_order(order, derivative):
    errors = []
    for size in (32, 64):
        mesh = Mesh({"x": np.array([0, 2 * np.pi])}, 1, ("x",), {"x": size}, order)
        x = mesh.points("x", GAUSS)
        found = mesh.stencil("x", 0, GAUSS, derivative).apply(np.sin(x), 0)
        errors.append(np.abs(found - np.sin(x + derivative * np.pi / 2)).max())
    assert slope(errors) == pytest.approx(order, abs=0.1)


@pytest.mark.parametrize("size", [31, 32, 256])
def test_spectral_stencils_are_exact_to_rounding(size):
    mesh = Mesh({"x": np.array([0, 2 * np.pi])}, 1, ("x",), {"x": size})
    x = mesh.points("x", GAUSS)
    for values in (np.exp(np.sin(x)), torch.tensor(np.exp(np.sin(x)))):
        found = mesh.stencil("x", 0, GAUSS, 1).apply(values, 0)
        assert np.asarray(found) == pytest.approx(np.cos(x) * np.exp(np.sin(x)), abs=1e-11)


SQUARE = {"x": [0, 1], "y": [0, 1]}


@pytest.mark.parametrize(
    ("domain", "equation", "conditions", "degree", "order"),
    [
        ({"x": [0, 1]}, "u_xx + u_x = u^2", ["u(0) = 0", "u_x(1) + u(1) = 0"], 1, 2),
        ({"x": [0, 1]}, "u_xx + u_x = u^2", ["u(0) = 0", "u_x(1) + u(1) = 0"], 2, 4),
        ({"x": [0, 1]}, "u_xx + u_x = u^2", ["u(0) = 0", "u_x(1) + u(1) = 0"], 4, 6),
        ({"x": [0, 1]}, "u_x + u = 0", ["u(0.5) = 0"], 3, 4),
        ({"x": [0, 1]}, "u_xxxx = u", ["u = 0 on boundary", "u_x(0) = 0", "u_xx(1) = 0"], 2, 4),
        (SQUARE, "laplace(u) + u_xy/2 = 0", ["u = 0 on boundary"], 3, 5),
    ],
)
def test_cells_converge_at_their_order(domain, equation, conditions, degree, order):
    problem = Problem(domain=domain, fields="u", equations=equation, conditions=conditions)
    statement = problem.manufacture(u="sin(1 + 3*x)" + "*exp(y)" * ("y" in domain)).statement
    level, errors = Level(make_plan(statement), Task(1e-12), 1e-12, 6, False, 1.0), []
    for cells in (8, 16):
        outcome = solve_steady(
            level,
            SplineCollocation(level.plan, Mesh(dict.fromkeys(domain, np.linspace(0, 1, cells + 1)), degree)),
            None,
        )
        errors.append(true_errors(statement, outcome.fields, {})["u"])
    assert slope(errors) == pytest.approx(order, abs=0.15)
    assert errors[-1] < 16.0 ** (1 - order)


@pytest.mark.parametrize("stages", [2, 4])
def test_radau_has_order_twice_its_stages_less_one(stages):
    method, errors = radau(stages), []
    for steps in (8, 16):
        step, value = 4 / steps, 1 + 0j
        for _ in range(steps):  # y' = i y
            value += np.linalg.solve(method.derivative / step - 1j * np.eye(stages), np.full(stages, 1j * value))[-1]
        errors.append(abs(value - np.exp(4j)))
    assert slope(errors) == pytest.approx(2 * stages - 1, abs=0.1)


TANGLED = Problem(
    domain={**SQUARE, "t": [0, 1]},
    fields={"u": ["x", "y", "t"], "bath": ["t"]},
    parameters={"h": 2},
    equations=[
        "u_t = div(if(x < 0.3, 1, 4)*(1 + u^2)*grad(u)) + bath*u_xy",
        "bath' = sin(u(1, 0.5, t)) - integral(integral(u^2, x, 0, 1), y, 0, 1)",
    ],
    conditions=["u(x, y, 0) = 0", "bath(0) = 1", "dn(u) = h*(bath - u^3) on boundary"],
)


@pytest.fixture
def point_of_a_system():
    plan = make_plan(TANGLED.statement)
    system = SplineCollocation(plan, first_mesh(plan, 2, 1e-4, None, None))
    return system, np.random.default_rng(0).uniform(size=(3, 1, system.size))


def test_the_jacobian_leaves_a_second_order_remainder(point_of_a_system):
    system, (state, rate, direction) = point_of_a_system
    shift, time = np.array([3.0]), np.array([0.5])
    base = system.residual(Point([state, rate], time))
    change = system.linearise(Point([state, rate], time)).apply(direction, shift)
    remainders = [
        np.abs(
            system.residual(Point([state + h * direction, rate + h * shift * direction], time)) - base - h * change
        ).max()
        for h in (2e-4, 1e-4)
    ]
    assert slope(remainders) == pytest.approx(2, abs=0.05)


def test_the_sparse_jacobian_is_the_product_but_for_the_integral(point_of_a_system):
    system, (state, rate, _) = point_of_a_system
    jacobian = system.linearise(Point([state, rate], np.array([0.5])))
    local, whole = jacobian.dense()[0], jacobian.dense_with_nonlocal()
    assert local[:, :-1] == pytest.approx(whole[:, :-1], abs=1e-9)
    assert np.abs(local[0, -1] - whole[0, -1]).max() > 1e-3
    assert sorted(system.partners) == list(range(system.size))


def test_numpy_and_torch_share_one_lowering(point_of_a_system):
    system, (state, rate, _) = point_of_a_system
    arrays = [np.vstack([state, rate]), np.vstack([rate, state]), np.array([0.1, 0.2]), np.array([1.0, 5.0])]
    ours, theirs = (
        system.residual(Point([a, b], time, {"h": h})) for a, b, time, h in (arrays, map(torch.tensor, arrays))
    )
    assert theirs.numpy() == pytest.approx(ours, rel=1e-10, abs=1e-10)

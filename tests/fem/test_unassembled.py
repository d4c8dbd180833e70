"""The Jacobian that is kept by elements, and its factorisation, against the assembled one."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from pdsl import Problem
from pdsl.compiler.point import Point
from pdsl.numerics import element_cholesky
from pdsl.numerics.element_cholesky import ElementCholesky
from pdsl.solvers import FiniteElements
from pdsl.solvers.base import Task

pytest.importorskip("ngsolve")

from pdsl.solvers.fem import unassembled
from pdsl.solvers.fem.mesh import MeshRecipe

STRESS = "sym(grad(U)) + (div(U) - {heat})*identity"
PROBLEMS = {
    # Curved cells, layers of prisms and pyramids, and constant coefficients
    "solid": dict(
        domain={"x": [0, 1], "y": [0, 1], "z": [0, 0.5]},
        region={"skin": "x^2 + y^2 < 1"},
        fields=["u", "v", "w"],
        define={"U": "[u, v, w]", "S": STRESS.format(heat=0)},
        equations="div(S) = [0, 0, 1]",
        conditions=["U = 0 on boundary where x <= 0", "dot(S, normal) = 0 on boundary where x > 0"],
    ),
    # Two blocks, a nonlinear source, a contact resistance, and a body that is held at points
    "heated": dict(
        domain={"x": [0, 2], "y": [0, 1]},
        fields=["u", "v", "T"],
        define={"U": "[u, v]", "S": STRESS.format(heat="T"), "core": "(x - 1)^2 + (y - 0.5)^2 < 0.09"},
        equations=["3*div(S) = 0", "-div(if(core, 5, 1 + x)*grad(T)) + T^3 = 1"],
        conditions=[
            "dot(S, normal) = 0 on boundary",
            "U(0, 0) = 0",
            "v(2, 0) = 0",
            "dn(T) = -T on boundary",
            "jump(T) = 0.5*dn(T) on core",
        ],
    ),
}


@pytest.fixture
def for_cells_of_any_size(monkeypatch):
    monkeypatch.setattr(unassembled, "_SMALLEST_CELL", {2: 0, 3: 0})


def solver_at_a_random_state(keys):
    first = FiniteElements(size=0.8).discretise(Problem(**keys).statement, 1e-3)
    system = first.on(first.form, MeshRecipe(3, layers=1))
    point = Point([0.1 * np.random.default_rng(0).standard_normal((1, system.size))])
    solver = system.linear_solver(FiniteElements().level(system, Task(1e-8), 1e-8))
    solver.hold(system.linearise(point))
    return system, point, solver


@pytest.mark.usefixtures("for_cells_of_any_size")
@pytest.mark.parametrize("name", [pytest.param("solid", marks=pytest.mark.slow), "heated"])
def test_it_multiplies_and_solves_as_the_assembled_jacobian_does(name):
    system, point, solver = solver_at_a_random_state(PROBLEMS[name])
    solve = solver.factor(np.zeros(1), np.ones(len(system.columns)))
    assert "members" not in vars(solver.jacobian)  # so nothing has been assembled
    matrix = system.assembler.unassembled_derivatives(point)[1]
    assembled = system.space.scipy_matrix(solver.jacobian.members[0].entries[0])
    wanted = np.random.default_rng(1).standard_normal(system.size)
    assert matrix @ wanted == pytest.approx(assembled @ wanted, abs=1e-9)
    assert matrix.T @ wanted == pytest.approx(assembled.T @ wanted, abs=1e-9)
    assert matrix.diagonal() == pytest.approx(assembled.diagonal(), abs=1e-9)
    assert solve(solver.jacobian.product([wanted[None]]))[0] == pytest.approx(wanted, abs=1e-6)


@pytest.mark.usefixtures("for_cells_of_any_size")
@pytest.mark.parametrize("term", ["-100*u", "v_x"])
def test_an_indefinite_or_unsymmetric_jacobian_is_assembled(term):
    equations = [f"-laplace(u) + {term} = 1", "-laplace(v) + u = 0"]
    keys = dict(domain={"x": [0, 1], "y": [0, 1]}, fields=["u", "v"], equations=equations)
    system, _, solver = solver_at_a_random_state({**keys, "conditions": ["u = 0 on boundary", "v = 0 on boundary"]})
    solve = solver.factor(np.zeros(1), np.ones(2))
    assert "members" in vars(solver.jacobian)
    wanted = np.random.default_rng(1).standard_normal((1, system.size))
    assert solve(solver.jacobian.product([wanted])) == pytest.approx(wanted, abs=1e-6)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.booleans())
def test_the_cholesky_solution_is_the_dense_one_in_any_order(seed, joins_fronts):
    random = np.random.default_rng(seed)
    size = 250
    elements = [random.choice(size, count, replace=False) for count in (130, *random.integers(1, 8, 40))]
    blocks = [part @ part.T for part in (random.standard_normal((len(own), 3)) for own in elements)]
    links = sparse.random_array((size, size), density=0.002, rng=random)
    remainder = sparse.csr_array(links @ links.T + sparse.eye_array(size))
    dense = remainder.toarray()
    for own, block in zip(elements, blocks):
        dense[np.ix_(own, own)] += block
    stages = random.integers(-1, 30, size)
    with pytest.MonkeyPatch.context() as patch:
        if not joins_fronts:
            patch.setattr(element_cholesky, "front_cost", lambda pivots, rest: pivots**2)
        symbolic = ElementCholesky(elements, remainder, stages)
    right = random.standard_normal((size, 2))
    found = symbolic.factor(blocks.__getitem__, lambda: None)(right)
    kept = stages >= 0
    assert not found[~kept].any()
    assert found[kept] == pytest.approx(np.linalg.solve(dense[np.ix_(kept, kept)], right[kept]))

"""`fem` against scikit-fem, DOLFINx and a hand-tuned NGSolve script, and its growth to a million unknowns.

Run as `python -m benchmarks.finite_elements [plane] [space] [growth] [--quick]`. Times are by the clock, with imports
left out. Ours include reading the problem, meshing, the second pass and the audit. A peer is charged for its meshing,
and until it first reaches a true error, but nothing for measuring that.

`fem` must show that it is within `tol`, and so ends well below it. Each peer is therefore timed to two true errors:
`tol`, and the one that `fem` delivered. A last row gives `fem` the peers' knowledge of the truth: it has the loosest
`tol` whose answer is good enough. Install scikit-fem first. DOLFINx is installed from conda-forge on first use.
"""

import json
import logging
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import ngsolve
import numpy as np
import skfem
from netgen import occ
from scipy.sparse.linalg import cg
from skfem.helpers import dot, grad

import pdsl
from benchmarks.environments import ROOT, python_for
from pdsl.compiler.point import Point
from pdsl.numerics.threads import one_blas_thread, threads_of_a_pass
from pdsl.results.measure import true_errors
from pdsl.solvers import FiniteElements
from pdsl.solvers.base import Task
from pdsl.solvers.fem.discretisation import Galerkin
from pdsl.solvers.fem.first_mesh import first_form
from pdsl.solvers.fem.mesh import MeshRecipe
from tutorials.common import print_table

REPEATS = 3
MARKED = 0.5  # the share of the squared indicators that scikit-fem refines in each round
SCRIPT_SIZES = (0.6, 1.0)  # of the largest element, which the search for the best script tries
LOOSENINGS = (32, 16, 8, 4, 2, 1)  # of `tol`, that the search for the loosest tries
PEER_SECONDS = 15  # after which scikit-fem is not refined further, and its row shows the error that it has reached
GROWTH_ORDER = 4
GROWTH_SIZES = (0.083, 0.035)  # of elements in the unit cube, for about 100,000 and a million unknowns


@dataclass(frozen=True)
class Case:
    """Laplace's equation on an L, or on a prism over it, whose solution is singular at the re-entrant corner."""

    dimension: int
    tol: float

    def exact(self, library, x, y, z=0.0):
        angle = (library.arctan2 if library is np else library.atan2)(y - x, x + y)
        root = (x * x + y * y + 1e-300) ** (1 / 3) * library.cos(2 / 3 * angle)
        return root * (1 + z) if self.dimension == 3 else root

    def problem(self):
        formula = "(x^2 + y^2)^(1/3)*cos(2/3*atan2(y - x, x + y))" + ("*(1 + z)" if self.dimension == 3 else "")
        return pdsl.Problem(
            domain={"x": [-1, 1], "y": [-1, 1], **({"z": [0, 1]} if self.dimension == 3 else {})},
            region={"notch": "x > 0 or y > 0"},
            fields="u",
            equations="laplace(u) = 0",
            conditions=[f"u = {formula} on box", "u = 0 on notch"],
            exact={"u": formula},
        )


def ours(case, tol):
    """The seconds, the true error and the unknowns. Each peer returns those for each of some true errors, in order."""
    began = time.perf_counter()
    solution = case.problem().solve("fem", tol=tol)
    return time.perf_counter() - began, solution.true_error, solution.report.details["unknowns"]


def scikit_fem(case, goals):
    """Quadratic elements, refined where the gradient jumps most between cells."""
    began = time.perf_counter()
    element = skfem.ElementTriP2() if case.dimension == 2 else skfem.ElementTetP2()
    axes = [np.linspace(-1, 1, 5)] * 2 + [np.linspace(0, 1, 3)] * (case.dimension - 2)
    mesh = (skfem.MeshTri if case.dimension == 2 else skfem.MeshTet).init_tensor(*axes)
    mesh = mesh.remove_elements(mesh.elements_satisfying(lambda x: (x[0] < 0) & (x[1] < 0)))
    stiffness = skfem.BilinearForm(lambda u, v, _: dot(grad(u), grad(v)))
    seconds = 0.0
    results = []
    while True:
        basis = skfem.Basis(mesh, element, intorder=2)  # which is exact for this form
        matrix, right, values, free = skfem.condense(
            stiffness.assemble(basis), basis.zeros(), case.exact(np, *basis.doflocs), D=basis.get_dofs()
        )
        if case.dimension == 2:
            values[free] = skfem.solve(matrix, right)
        else:  # a factorisation would be far slower
            values[free] = cg(matrix, right, rtol=goals[len(results)] / 100, M=skfem.build_pc_diag(matrix))[0]
        seconds += time.perf_counter() - began
        error = scikit_error(case, mesh, element, values)
        reached = [goal for goal in goals[len(results) :] if error <= goal or seconds > PEER_SECONDS]
        results += [(seconds, error, basis.N)] * len(reached)
        if len(results) == len(goals):
            return results
        began = time.perf_counter()
        mesh = mesh.refined(worst_cells(mesh, element, values))


def worst_cells(mesh, element, values):
    """By the residual indicator of the error in mean square, with Dörfler's marking."""
    sides = [skfem.InteriorFacetBasis(mesh, element, side=side, intorder=2) for side in (0, 1)]
    jumps = skfem.Functional(lambda w: w.h**3 * dot(grad(w["a"]) - grad(w["b"]), w.n) ** 2)
    by_facet = np.zeros(mesh.nfacets)
    by_facet[sides[0].find] = jumps.elemental(sides[0], a=sides[0].interpolate(values), b=sides[1].interpolate(values))
    # Weighting by the distance from the corner allows for the error that it spreads.
    distance = np.hypot(*mesh.p[:2, mesh.t].mean(axis=1))
    indicators = by_facet[mesh.t2f].sum(axis=0) / distance ** (2 / 3)
    order = np.argsort(-indicators)
    return order[: np.searchsorted(np.cumsum(indicators[order]), MARKED * indicators.sum()) + 1]


def scikit_error(case, mesh, element, values):
    basis = skfem.Basis(mesh, element, intorder=6)
    truth = case.exact(np, *basis.global_coordinates().value)
    deviation = truth - np.average(truth, weights=basis.dx)
    return float(
        np.sqrt(np.sum(basis.dx * (basis.interpolate(values).value - truth) ** 2) / np.sum(basis.dx * deviation**2))
    )


def dolfinx(case, goals):
    """The quickest of its degrees, each on meshes that it refines adaptively. It runs in its own environment."""
    python = python_for("dolfinx")
    path = os.pathsep.join([str(python.parent), os.environ["PATH"]])  # for its C compiler
    command = [python, ROOT / "benchmarks" / "runners" / "dolfinx_corner.py", *map(str, (case.dimension, *goals))]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, env={**os.environ, "PATH": path}).stdout
    return json.loads(output.splitlines()[-1])


def hand_tuned(case, goals):
    """The quickest of the sizes, degrees and numbers of layers that reach each error. The search is free."""
    found = []
    for size in SCRIPT_SIZES:
        layers = 1
        for order in range(3, 13):
            found.append(ngsolve_script(case, size, order, layers))
            while found[-1][1] > min(goals):  # add layers while they help
                found.append(ngsolve_script(case, size, order, layers + 1))
                if found[-1][1] > 0.9 * found[-2][1]:
                    break
                layers += 1
            else:
                break
    return [min(result for result in found if result[1] <= goal) for goal in goals]


def ngsolve_script(case, size, order, layers):
    began = time.perf_counter()
    shape = occ.MoveTo(-1, -1).Rectangle(2, 2).Face() - occ.MoveTo(-1, -1).Rectangle(1, 1).Face()
    if case.dimension == 2:
        shape.vertices.Nearest((0, 0, 0)).hpref = 1
    else:
        shape = shape.Extrude(1)
        shape.edges.Nearest((0, 0, 0.5)).hpref = 1
    mesh = ngsolve.Mesh(occ.OCCGeometry(shape, dim=case.dimension).GenerateMesh(maxh=size))
    mesh.RefineHP(layers, 0.25)
    space = ngsolve.H1(mesh, order=order, dirichlet=".*")
    trial, test = space.TnT()
    matrix = ngsolve.BilinearForm(ngsolve.grad(trial) * ngsolve.grad(test) * ngsolve.dx, symmetric=True).Assemble().mat
    truth = case.exact(ngsolve, ngsolve.x, ngsolve.y, ngsolve.z)
    solution = ngsolve.GridFunction(space)
    solution.Set(truth, ngsolve.BND)
    solution.vec.data -= matrix.Inverse(space.FreeDofs(), inverse="sparsecholesky") * (matrix * solution.vec)
    seconds = time.perf_counter() - began

    def integral(function):
        return ngsolve.Integrate(function, mesh, order=2 * order + 2)

    variance = integral((truth - integral(truth) / integral(1)) ** 2)
    return seconds, (integral((solution - truth) ** 2) / variance) ** 0.5, space.ndof


def median_of(results):
    """The median of the seconds, with the true error and the unknowns."""
    return statistics.median(result[0] for result in results), *results[0][1:]


def compare(case, repeats):
    """Prints the seconds of each solver, and in brackets their ratio to ours. Peers run `repeats` times."""
    ours(case, 0.1)  # for the imports
    first = [ours(case, case.tol) for _ in range(REPEATS)]
    own = median_of(first)
    goals = (case.tol, own[1])

    def cells(result):
        return [f"{result[0]:.3g} ({result[0] / own[0]:.2f})", f"{result[1]:.1e}", f"{result[2]:,}"]

    rows = [["pdsl fem", *cells(own) * 2], ["pdsl fem, first run in the process", *cells(first[0]) * 2]]
    peers = {
        "scikit-fem, adaptive P2": scikit_fem,
        "DOLFINx, adaptive, best degree": dolfinx,
        "NGSolve, hand-tuned": hand_tuned,
    }
    for name, run in peers.items():
        by_goal = zip(*(run(case, goals) for _ in range(repeats)))
        rows.append([name, *(cell for results in by_goal for cell in cells(median_of(results)))])
    tol = next(factor * case.tol for factor in LOOSENINGS if ours(case, factor * case.tol)[1] <= case.tol)
    rows.append([f"pdsl fem, tol {tol:g}", *cells(median_of([ours(case, tol) for _ in range(REPEATS)])), "", "", ""])
    columns = [text for goal in goals for text in (f"seconds to {goal:.1e}", "true error", "unknowns")]
    print_table(f"A re-entrant corner in {case.dimension} dimensions", ["solver", *columns], rows)


def one_pass(size):
    """Meshes, assembles and solves Poisson's equation in a cube, in a process of its own for the peak of memory."""
    problem = pdsl.Problem(
        domain={name: [0, 1] for name in "xyz"}, fields="u", equations="laplace(u) = 0", conditions="u = 0 on boundary"
    ).manufacture(u="sin(9*x)*cos(7*y)*exp(z)")
    began = time.perf_counter()
    method = FiniteElements(size=size, memory_gb=8)
    form = first_form(problem.statement, size, ())
    meshed = time.perf_counter()
    processor = time.process_time()
    system = Galerkin.on(form, MeshRecipe(GROWTH_ORDER))
    zero = Point([np.zeros((1, system.size))])
    with one_blas_thread(), threads_of_a_pass(system.size):  # as in a solve
        solver = system.linear_solver(method.level(system, Task(1e-6), 1e-6))
        solver.hold(system.linearise(zero))
        fields = system.fields(-solver.factor(np.zeros(1), np.ones(1))(system.residual(zero)))
    ended = time.perf_counter()
    cores = (time.process_time() - processor) / (ended - meshed)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    error = true_errors(problem.statement, fields, {})["u"]
    times = [f"{seconds:.3g}" for seconds in (ended - began, meshed - began)]
    return [f"{system.size:,}", *times, f"{cores:.2f}", f"{peak:.2f}", f"{error:.1e}"]


def growth(sizes):
    rows = []
    for size in sizes:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            rows.append(pool.submit(one_pass, size).result())
    title = f"One pass of degree {GROWTH_ORDER} in a cube"
    print_table(
        title, ["unknowns", "seconds", "of which meshing", "cores in use after it", "peak GB", "true error"], rows
    )


def main(arguments):
    logging.getLogger("skfem").setLevel(logging.ERROR)
    is_quick = "--quick" in arguments
    chosen = set(arguments) - {"--quick"} or {"plane", "space", "growth"}
    if "plane" in chosen:
        compare(Case(2, 1e-4 if is_quick else 1e-6), 1 if is_quick else REPEATS)
    if "space" in chosen:
        compare(Case(3, 3e-3 if is_quick else 1e-4), 1)
    if "growth" in chosen:
        growth((0.15, GROWTH_SIZES[0]) if is_quick else GROWTH_SIZES)


if __name__ == "__main__":
    main(sys.argv[1:])

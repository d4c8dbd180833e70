"""Modes against scikit-fem's quadratic elements and against Dedalus, to a relative error of 1e-6 in each eigenvalue.

Run as `python -m benchmarks.eigenproblems [membrane] [flow] [--quick]`. Times are by the clock, with imports left out.
Ours include parsing, meshing, the second pass and the audit of each mode. Its `tol` bounds the error of the modes too,
which leaves the eigenvalues far better. So a second row has the loosest power of ten at which those reach 1e-6.
"""

import json
import logging
import statistics
import subprocess
import sys
import time
from functools import partial

import numpy as np
import skfem
from scipy.sparse.linalg import eigsh
from skfem.helpers import dot, grad
from sympy.core.cache import clear_cache

import pdsl
from benchmarks.environments import ROOT, python_for
from tutorials.common import print_table

TOL = 1e-6
REPEATS = 3
# Trefethen and Betcke, Computed eigenmodes of planar regions, Contemporary Mathematics 412 (2006).
MEMBRANE = np.array([9.639723844, 15.197251926, 19.739208802, 29.521481114, 31.912635957, 41.47450989])
POISEUILLE = np.array([0.23752648882047 + 0.00373967062298j])  # Orszag, J. Fluid Mech. 50 (1971), to more digits
MARKED = 0.6  # the share of the squared indicators that scikit-fem refines in each round
GRADINGS = (2.5, 3.0, 3.5)  # powers of the distance from the corner, of which the quickest counts

STIFFNESS = skfem.BilinearForm(lambda u, v, _: dot(grad(u), grad(v)))
MASS = skfem.BilinearForm(lambda u, v, _: u * v)


def ours(name, truth, near, tol):
    clear_cache()  # so that no run gains from sympy's work in the one before
    began = time.perf_counter()
    problem = pdsl.Problem.load(name)
    modes = problem.modes(len(truth), near, tol=tol)
    seconds = time.perf_counter() - began
    values = np.array([mode[problem.statement.eigenvalue].read().value for mode in modes])
    return seconds, np.abs(values / truth - 1).max(), modes[0].report.details["unknowns"]


def our_rows(name, truth, near, repeats):
    """The row at TOL, and that at the loosest tol whose eigenvalues are as good."""
    run = partial(ours, name, truth, near)
    loosest = next(tol for tol in (1e-1, 1e-2, 1e-3, 1e-4, 1e-5, TOL) if run(tol)[1] <= TOL)
    return [row(f"pdsl, tol {tol:g}", partial(run, tol), repeats) for tol in dict.fromkeys((TOL, loosest))]


def row(label, run, repeats):
    results = [run() for _ in range(repeats)]
    return [label, f"{statistics.median(own[0] for own in results):.3g}", f"{results[0][1]:.1e}", f"{results[0][2]:,}"]


def l_shape(cells):
    """A mesh with so many squares along each short side, each cut into two triangles."""
    mesh = skfem.MeshTri.init_tensor(*[np.linspace(-1, 1, 2 * cells + 1)] * 2)
    return mesh.remove_elements(mesh.elements_satisfying(lambda x: (x[0] > 0) & (x[1] < 0)))


def quadratic_modes(mesh):
    """The worst relative error of the eigenvalues, the modes in columns, and their basis."""
    basis = skfem.Basis(mesh, skfem.ElementTriP2())
    free = basis.complement_dofs(basis.get_dofs())
    stiffness, mass = (form.assemble(basis)[free][:, free] for form in (STIFFNESS, MASS))
    values, vectors = eigsh(stiffness, len(MEMBRANE), mass, sigma=0, tol=TOL / 100)
    modes = np.zeros((basis.N, len(MEMBRANE)))
    modes[free] = vectors / np.sqrt(values)
    return np.abs(np.sort(values) / MEMBRANE - 1).max(), modes, basis


def scikit_adaptive():
    """Refined where the modes' gradients jump most between cells, until the true error is first small enough."""
    began = time.perf_counter()
    mesh = l_shape(8)
    jumps = skfem.Functional(lambda w: w.h * dot(grad(w["a"]) - grad(w["b"]), w.n) ** 2)
    while True:
        error, modes, basis = quadratic_modes(mesh)
        if error <= TOL:
            return time.perf_counter() - began, error, basis.N
        a, b = (skfem.InteriorFacetBasis(mesh, basis.elem, side=side) for side in (0, 1))
        by_facet = np.zeros(mesh.nfacets)
        by_facet[a.find] = sum(jumps.elemental(a, a=a.interpolate(own), b=b.interpolate(own)) for own in modes.T)
        indicators = by_facet[mesh.t2f].sum(axis=0)
        order = np.argsort(-indicators)
        mesh = mesh.refined(order[: np.searchsorted(np.cumsum(indicators[order]), MARKED * indicators.sum()) + 1])


def scikit_graded(cells, power):
    """One solve on a mesh that is graded toward the corner by this power, within a third of the way to the sides."""
    began = time.perf_counter()
    mesh = l_shape(cells)
    distance = np.maximum(np.abs(mesh.p).max(axis=0), 1e-300)
    graded = distance**power / (distance ** (power - 1) + 3 ** (1 - power)) * (1 + 3 ** (1 - power))
    error, _, basis = quadratic_modes(skfem.MeshTri(mesh.p * graded / distance, mesh.t))
    return time.perf_counter() - began, error, basis.N


def tuned_grading():
    """The run with the fewest cells that reaches the error, at the best of the gradings. The search is free."""
    power = min(GRADINGS, key=lambda own: scikit_graded(24, own)[1])
    cells = 24
    while (error := scikit_graded(cells, power)[1]) > TOL:
        cells = max(cells + 1, int(cells * (error / TOL) ** 0.25))
    return partial(scikit_graded, cells, power)


def membrane(repeats):
    rows = our_rows("l_membrane", MEMBRANE, 0, repeats)
    rows.append(row("scikit-fem, adaptive P2", scikit_adaptive, repeats))
    rows.append(row("scikit-fem, P2 on one hand-graded mesh", tuned_grading(), repeats))
    print_table("Six modes of an L-shaped membrane", ["solver", "seconds", "true error", "unknowns"], rows)


def flow(repeats):
    rows = our_rows("orr_sommerfeld", POISEUILLE, 0.24, repeats)
    command = [python_for("dedalus"), "-m", "benchmarks.runners.dedalus_modes", str(TOL), str(repeats)]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    rows.append(row("Dedalus, fewest modes, unchecked", lambda: json.loads(printed.splitlines()[-1]), 1))
    print_table("Orr and Sommerfeld's equation at Re = 10,000", ["solver", "seconds", "true error", "unknowns"], rows)


def main(arguments):
    logging.getLogger("skfem").setLevel(logging.ERROR)
    chosen = [own for own in (membrane, flow) if own.__name__ in arguments] or [membrane, flow]
    for compare in chosen:
        compare(1 if "--quick" in arguments else REPEATS)


if __name__ == "__main__":
    main(sys.argv[1:])

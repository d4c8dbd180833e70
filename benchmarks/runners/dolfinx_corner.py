"""The re-entrant corner of `benchmarks.finite_elements` in DOLFINx. Run as `dolfinx_corner.py DIMENSION ERROR...`.

For each of those falling errors it prints the seconds, the true error and the unknowns of the quickest degree.
Its forms are compiled beforehand, and it is not charged for measuring its true error.
"""

import json
import sys
import time

import basix.ufl
import numpy as np
import ufl
from dolfinx import fem, mesh
from dolfinx.fem import petsc
from mpi4py import MPI
from petsc4py import PETSc

DEGREES = {2: (3, 4, 5), 3: (3, 4)}
MARKED = 0.7  # the share of the squared indicators that is refined in each round


def exact(x):
    """At points of three coordinates, of which the last is zero in a plane."""
    return (x[0] ** 2 + x[1] ** 2) ** (1 / 3) * np.cos(2 / 3 * np.arctan2(x[1] - x[0], x[0] + x[1])) * (1 + x[2])


def first_mesh(dimension):
    if dimension == 2:
        box = mesh.create_rectangle(MPI.COMM_SELF, [[-1, -1], [1, 1]], [4, 4])
    else:
        box = mesh.create_box(MPI.COMM_SELF, [[-1, -1, 0], [1, 1, 1]], [4, 4, 2])
    kept = mesh.locate_entities(box, dimension, lambda x: (x[0] > -1e-9) | (x[1] > -1e-9))
    return mesh.create_submesh(box, dimension, kept)[0]


class Forms:
    """The stiffness, and the residual indicator of the error in mean square, compiled once for all meshes."""

    def __init__(self, dimension, degree):
        cell = "triangle" if dimension == 2 else "tetrahedron"
        domain = ufl.Mesh(basix.ufl.element("Lagrange", cell, 1, shape=(dimension,)))
        self.element = basix.ufl.element("Lagrange", cell, degree)
        space = ufl.FunctionSpace(domain, self.element)
        stiffness = ufl.inner(ufl.grad(ufl.TrialFunction(space)), ufl.grad(ufl.TestFunction(space))) * ufl.dx
        self.solution = ufl.Coefficient(space)
        by_cell = ufl.TestFunction(ufl.FunctionSpace(domain, basix.ufl.element("DG", cell, 0)))
        jump = ufl.jump(ufl.grad(self.solution), ufl.FacetNormal(domain))
        indicator = ufl.avg(ufl.CellDiameter(domain)) ** 3 * jump**2 * ufl.avg(by_cell) * ufl.dS
        self.stiffness, self.indicator = (fem.compile_form(MPI.COMM_SELF, form) for form in (stiffness, indicator))


def solved(forms, grid, tol):
    dimension = grid.topology.dim
    space = fem.functionspace(grid, forms.element)
    grid.topology.create_connectivity(dimension - 1, dimension)
    held = fem.locate_dofs_topological(space, dimension - 1, mesh.exterior_facet_indices(grid.topology))
    solution = fem.Function(space)
    solution.x.array[held] = exact(space.tabulate_dof_coordinates()[held].T)
    matrix = petsc.assemble_matrix(fem.create_form(forms.stiffness, [space, space], grid, {}, {}, {}))
    matrix.assemble()
    right = matrix.createVecLeft()
    matrix.zeroRowsColumns(held, 1.0, solution.x.petsc_vec, right)
    solver = PETSc.KSP().create(MPI.COMM_SELF)
    solver.setOperators(matrix)
    if dimension == 2:
        solver.setType("preonly")
        solver.getPC().setType("cholesky")
        solver.getPC().setFactorOrdering("qmd")
    else:  # a factorisation would be far slower
        solver.setType("cg")
        solver.getPC().setType("icc")
        solver.setTolerances(rtol=tol / 100)
    solver.solve(right, solution.x.petsc_vec)
    return solution


def refined(forms, solution):
    """By Dörfler's marking. Weighting by the distance from the corner allows for the error that it spreads."""
    grid = solution.function_space.mesh
    dimension = grid.topology.dim
    by_cell = fem.functionspace(grid, ("DG", 0))
    form = fem.create_form(forms.indicator, [by_cell], grid, {}, {forms.solution: solution}, {})
    indicators = fem.assemble_vector(form).array[by_cell.dofmap.list[:, 0]]
    middles = mesh.compute_midpoints(grid, dimension, np.arange(len(indicators), dtype=np.int32))
    indicators /= np.hypot(*middles.T[:2]) ** (2 / 3)
    order = np.argsort(-indicators).astype(np.int32)
    cells = order[: np.searchsorted(np.cumsum(indicators[order]), MARKED * indicators.sum()) + 1]
    grid.topology.create_entities(1)
    grid.topology.create_connectivity(dimension, 1)
    return mesh.refine(grid, mesh.compute_incident_entities(grid.topology, np.sort(cells), dimension, 1))[0]


def true_error(solution):
    space = solution.function_space
    grid = space.mesh
    points, weights = basix.make_quadrature(grid.basix_cell(), 2 * space.element.basix_element.degree + 2)
    values = solution.x.array[space.dofmap.list] @ space.element.basix_element.tabulate(0, points)[0, :, :, 0].T
    corners = grid.geometry.x[grid.geometry.dofmaps[0]]
    edges = corners[:, 1:] - corners[:, :1]
    truth = exact(np.moveaxis(corners[:, :1] + points @ edges, -1, 0))
    weights = np.outer(np.abs(np.linalg.det(edges[:, :, : grid.topology.dim])), weights)
    deviation = truth - np.average(truth, weights=weights)
    return float(np.sqrt(np.sum(weights * (values - truth) ** 2) / np.sum(weights * deviation**2)))


def adaptive(dimension, degree, goals):
    forms = Forms(dimension, degree)
    refined(forms, solved(forms, first_mesh(dimension), goals[0]))  # so that every library is loaded
    began = time.perf_counter()
    grid = first_mesh(dimension)
    seconds = 0.0
    results = []
    while True:
        solution = solved(forms, grid, goals[len(results)])
        seconds += time.perf_counter() - began
        error = true_error(solution)
        results += [(seconds, error, len(solution.x.array)) for goal in goals[len(results) :] if error <= goal]
        if len(results) == len(goals):
            return results
        began = time.perf_counter()
        grid = refined(forms, solution)


if __name__ == "__main__":
    dimension = int(sys.argv[1])
    by_degree = [adaptive(dimension, degree, list(map(float, sys.argv[2:]))) for degree in DEGREES[dimension]]
    print(json.dumps([min(results) for results in zip(*by_degree)]))

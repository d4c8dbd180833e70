"""The unknowns of all fields on one mesh, and the pattern of the matrices that couple them.

A pressure is one degree lower than the other fields: the stable pair of C. Taylor and P. Hood, Computers and Fluids 1
(1973).

A state is the vector of all unknowns. `columns` gives each field's slice of it. A uniform field does not depend on
space. A patch is a group of subdomains over which a field is continuous. A piece is a named part of the boundary or
of an interface. A constraint is a row that holds a Dirichlet condition in place of an equation.
"""

import copy
import os
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import ngsolve
import numpy as np
from scipy import sparse

from pdsl.compiler.levelsets import Mask
from pdsl.compiler.weak.form import WeakForm
from pdsl.compiler.weak.plan import Role
from pdsl.numerics.arrays import slices
from pdsl.numerics.mesh.reference import Indices
from pdsl.numerics.supernodal import AssemblyTree, index_ranges
from pdsl.solvers.fem.basis import ScalarBasis
from pdsl.solvers.fem.mesh import RefinedMesh

_THREADED_SIZE = 50_000  # unknowns. Below it threads save little, and on a busy machine they wait for each other.


class ProductSpace:
    """`product` is NGSolve's space, whose unknowns are those of a state at the positions `spatial`.

    The state's other unknowns are the uniform fields, one each.
    """

    def __init__(self, form: WeakForm, mesh: RefinedMesh) -> None:
        """Gives each field of space its basis, shared where degrees and patches agree, and lays out the state.

        `form.plan` lists all `fields`, with their `roles`. Those in its `forms` depend on space.
        """
        self.form = form
        self.mesh = mesh
        plan = form.plan
        shared: dict[tuple[int, tuple[int, ...]], ScalarBasis] = {}
        self.bases: dict[str, ScalarBasis] = {}
        for name in [name for name in plan.fields if name in plan.forms]:
            key = (mesh.recipe.order - (plan.roles[name] is Role.PRESSURE), form.patches[name])
            self.bases[name] = shared[key] = shared.get(key) or ScalarBasis(mesh, *key)
        sizes = [self.bases[name].size if name in self.bases else 1 for name in plan.fields]
        self.columns = dict(zip(plan.fields, slices(sizes)))
        self.size = sum(sizes)
        self._components = [(name, patch) for name, own in self.bases.items() for patch in range(len(own.spaces))]
        self.assembly_trees: dict[bytes, AssemblyTree] = {}  # by the mask of the unknowns that each orders
        self._mirrored: tuple[Indices, Indices] | None = None
        self._submatrices: dict[bytes, sparse.csr_array] = {}  # whose entries are positions in the whole pattern

    @cached_property
    def product(self) -> Any:
        return ngsolve.FESpace([space for basis in self.bases.values() for space in basis.spaces])

    def component(self, name: str, subdomain: int) -> int:
        """Which of the product's factors holds a field in a subdomain."""
        return self._components.index((name, self.form.patches[name][subdomain]))

    @cached_property
    def spatial(self) -> Indices:
        return np.concatenate([np.arange(self.size)[self.columns[name]] for name in self.bases])

    @cached_property
    def is_constraint(self) -> Mask:
        """Which rows hold a condition on values, in place of an equation."""
        flags = np.zeros(self.size, bool)
        for integrand in self.form.constraints:
            for test in integrand.terms:
                flags[self.unknowns_on(integrand.regions, test.field, integrand.inside)] = True
        return flags

    @cached_property
    def is_pressure(self) -> Mask:
        """Which unknowns are a pressure's. Their rows have nothing on the diagonal, or next to nothing."""
        flags = np.zeros(self.size, bool)
        for name in self.form.plan.having(Role.PRESSURE):
            flags[self.columns[name]] = True
        return flags

    def unknowns_on(self, pieces: tuple[str, ...], name: str, subdomain: int) -> Indices:
        """The unknowns of a field, in the patch of a subdomain, whose functions reach these pieces."""
        basis = self.bases[name]
        patch = basis.patches[subdomain]
        reached = basis.spaces[patch].GetDofs(self.mesh.region(pieces, is_surface=True))
        return np.asarray(self.columns[name].start + basis.offsets[patch] + np.flatnonzero(list(reached)))

    def with_form(self, form: WeakForm) -> "ProductSpace":
        """The same space for a form that differs only in the values of its parameters, or in its ramps."""
        other = copy.copy(self)
        other.form = form
        return other

    def without_matrices(self) -> "ProductSpace":
        """The same space, holding nothing that is as large as a matrix."""
        light = copy.copy(self)
        for name in ("_real_pattern", "_complex_pattern", "pattern", "constraint_entries"):
            vars(light).pop(name, None)
        light.assembly_trees = {}
        light._mirrored = None
        light._submatrices = {}
        return light

    @property
    def is_large(self) -> bool:
        """Whether it is worth NGSolve's threads."""
        return self.size > _THREADED_SIZE

    def threads(self) -> AbstractContextManager[Any]:
        """Within this, NGSolve uses every core if that pays."""
        is_held_to_one = os.environ.get("OMP_NUM_THREADS") == "1"  # as in the workers of a pool
        return ngsolve.TaskManager() if self.is_large and not is_held_to_one else nullcontext()

    # Forms that begin as `empty_form` have one pattern, so their matrices are just arrays of entries.

    def empty_form(self, space: Any = None) -> Any:
        """Returns a bilinear form that is zero, but whose matrix has the full pattern.

        NGSolve leaves room only for the integrals that a form has, but one over facets may couple anything. So this
        has one, over an empty region.
        """
        space = space or self.product
        trials, tests = space.TnT()
        form = ngsolve.BilinearForm(space, check_unused=False)
        form += trials[0] * tests[0] * ngsolve.ds(self.mesh.region(("nowhere",), is_surface=True), skeleton=True)
        return form

    def adopt_pattern(self, matrix: Any) -> None:
        """Takes the pattern from a matrix that has been assembled anyway, if it has none yet."""
        vars(self).setdefault("_real_pattern", matrix)

    @cached_property
    def _real_pattern(self) -> Any:
        return self._empty_matrix(self.product)

    @cached_property
    def _complex_pattern(self) -> Any:
        spaces = [space for basis in self.bases.values() for space in basis.make_spaces(is_complex=True)]
        return self._empty_matrix(ngsolve.FESpace(spaces))

    def _empty_matrix(self, space: Any) -> Any:
        with self.threads():
            return self.empty_form(space).Assemble().mat

    def ngsolve_matrix(self, entries: Any) -> Any:
        """NGSolve's matrix with these real or complex entries."""
        matrix = (self._complex_pattern if np.iscomplexobj(entries) else self._real_pattern).CreateMatrix()
        matrix.AsVector().FV().NumPy()[:] = entries
        return matrix

    @cached_property
    def pattern(self) -> tuple[Any, Any]:
        """The columns of the entries, and where each row's begin, in the numbering of a state."""
        _, columns, starts = map(np.asarray, self._real_pattern.CSR())
        counts = np.zeros(self.size, np.int64)
        counts[self.spatial] = np.diff(starts)
        index_type = np.int32 if len(columns) < np.iinfo(np.int32).max else np.int64
        if len(self.spatial) < self.size:
            columns = self.spatial[columns]
        return columns.astype(index_type, copy=False), np.append(0, np.cumsum(counts)).astype(index_type)

    @cached_property
    def constraint_entries(self) -> tuple[Indices, Indices, Indices]:
        """Where the entries in the rows of constraints are, and their rows and columns."""
        columns, starts = self.pattern
        rows = np.flatnonzero(self.is_constraint)
        counts = np.diff(starts)[rows]
        positions = index_ranges(starts[rows], counts)
        return positions, np.repeat(rows, counts), columns[positions]

    def mirrored_entries(self, rows: Indices) -> Indices:
        """For each entry (i, j) of these rows, the position of the entry (j, i). The last result is kept."""
        if not (self._mirrored and np.array_equal(self._mirrored[0], rows)):
            positions = self.scipy_matrix(np.arange(len(self.pattern[0])))
            self._mirrored = rows, sparse.csr_array(positions[:, rows].T).data
        return self._mirrored[1]

    def submatrix(self, entries: Any, rows: Mask, columns: Mask) -> sparse.csr_array:
        """The matrix on whole states that has these entries in some rows and columns only. Their places are kept."""
        key = np.packbits([rows, columns]).tobytes()
        if key not in self._submatrices:
            indices, starts = self.pattern
            positions = np.flatnonzero(columns[indices] & self.by_entry(rows))
            own_starts = np.searchsorted(positions, starts).astype(starts.dtype)
            self._submatrices[key] = sparse.csr_array((positions, indices[positions], own_starts), (self.size,) * 2)
        places = self._submatrices[key]
        return sparse.csr_array((entries[places.data], places.indices, places.indptr), places.shape)

    def scipy_matrix(self, entries: Any) -> sparse.csr_array:
        """scipy's matrix on whole states, which shares these entries."""
        return sparse.csr_array((entries, *self.pattern), shape=(self.size, self.size))

    def by_entry(self, by_row: Any) -> Any:
        """Repeats a value for each entry of its row."""
        return np.repeat(by_row, np.diff(self.pattern[1]))

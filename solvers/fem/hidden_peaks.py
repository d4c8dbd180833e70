"""Finds the cells and steps in which a term of the solution peaks between the points that a rule samples.

A heat capacity with a narrow bump does so, and no estimate from the nodes would see it. Each cell gets a lattice, by
the collapsed coordinates of M. G. Duffy, SIAM J. Numer. Anal. 19 (1982), whose gaps `ResolutionCheck` encloses.

A gap is a box between neighbouring points of the lattice, and to enclose it is to bound a term on it by interval
arithmetic. A `Point` is not a place: `states[k]` holds the k-th time derivative of a batch of states, as (batch,
unknowns), beside their `time` and `parameters`. In a time step, the batch holds the states at the stages of the
Runge-Kutta method, so the same check along the batch axis finds a peak between two stages. A jet variable is the
symbol for a field or one of its derivatives, such as u or u_xx. A functional is a number that depends on a whole
field: an integral, or a value at a point.
"""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import product

import numpy as np
from sympy import Expr

from pdsl.compiler.enclosure.under_resolution import ResolutionCheck
from pdsl.compiler.point import Point
from pdsl.compiler.weak.algebra import jets_in, symbols_in
from pdsl.compiler.weak.divergence import in_space
from pdsl.compiler.weak.form import WeakForm
from pdsl.fields.base import Floats
from pdsl.fields.mesh import MeshField
from pdsl.language.statement import TIME
from pdsl.language.symbols import JetVariable, symbol
from pdsl.numerics.mesh.mapping import CellPoints
from pdsl.numerics.mesh.mesh import MeshPoints
from pdsl.numerics.mesh.reference import ReferenceCell
from pdsl.numerics.polynomials import Nodes
from pdsl.solvers.discretisation.interface import Unresolved
from pdsl.solvers.fem.space import ProductSpace

_POINTS = 5  # along each axis of a cell: no more than the coarsest rule has
_INSET = 1e-6  # of a cell, so that its lattice is on its own side of an interface
_SMALLEST = 1e-6  # of the domain: a smaller cell lies at a singular place, which no refinement would make smooth


@lru_cache(maxsize=8)
def _check(form: WeakForm) -> tuple[ResolutionCheck, list[Expr]]:
    """The check of the terms in the volume that hold no functional, and its inputs."""
    plan = form.plan
    terms = [term for own in plan.forms.values() for term in (own.source, *own.flux)]
    local = [term for term in terms if symbols_in(term).isdisjoint(plan.functionals)]
    inputs = [*map(symbol, plan.statement.coordinates), *(jet.symbol for jet in jets_in(*local))]
    return ResolutionCheck(plan.statement, local, inputs), inputs


def _lattice(cell: ReferenceCell, line: Floats) -> Floats:
    """The reference points of a tensor product of these fractions, collapsed onto each of the cell's simplices.

    A cell is a product of simplices, whose dimensions are its `factors`: a prism has 2 and 1.
    """
    points = np.array(list(product(line, repeat=cell.dimension)))
    for own in np.split(points, np.cumsum(cell.factors)[:-1], axis=1):
        own[:, 1:] *= np.cumprod(1 - own, axis=1)[:, :-1]
    return points


class HiddenPeaks:
    """Looks for such peaks on one mesh. `family` is the key under which it reports cells."""

    def __init__(self, space: ProductSpace, family: str) -> None:
        self._space = space
        self._family = family
        self._line = np.linspace(_INSET, 1 - _INSET, _POINTS)

    def unresolved(self, point: Point, stages: Nodes | None) -> Unresolved:
        """Flags the cells that hide a peak, under the key `family`, or else the time step, under the key t.

        `stages` are the positions within a step of the batch's states, or None if the batch is not a step's. The
        result is empty if nothing is hidden.
        """
        mesh = self._space.mesh
        if self._space.form.is_linear:
            return {}
        check, inputs = _check(self._space.form)
        if not check:
            return {}
        # The array axes are the batch, the cells, and the lattice.
        values = [self._values(atom, point) if atom in check.reads else 0.0 for atom in inputs]
        is_watched = mesh.widths[:, -1] > _SMALLEST
        found = {}
        gaps = check.hidden(values, {2 + axis: self._line for axis in range(mesh.dimension)})
        if (cells := gaps.any(axis=0).reshape(len(is_watched), -1).any(axis=1) & is_watched).any():
            found[self._family] = cells
        elif stages and check.hidden(values, {0: np.array(stages)})[:, is_watched].any():
            found[TIME] = np.ones(1, bool)
        return found

    @cached_property
    def _points(self) -> MeshPoints:
        """The lattice points of all cells, cell after cell."""
        cells = self._space.mesh.cells
        return cells.joined(
            [CellPoints(b, np.arange(len(b)), _lattice(b.shape, self._line)[None]) for b in cells.blocks]
        )

    def _values(self, atom: Expr, point: Point) -> Floats:
        """Returns one input of the check on every cell's lattice, as (batch, cells, *lattice).

        `atom` is the symbol of time, of a coordinate of space, or of a jet variable. The lattice has an axis of
        `_POINTS` for each dimension.
        """
        space = self._space
        grid = space.form.plan.grid
        rows: Sequence[Floats] | Floats
        if atom.name == TIME:
            rows = np.reshape(point.time, (-1, 1))
        elif (jet := JetVariable.of(atom)) is None:
            rows = self._points.positions[None, :, grid.index(atom.name)]
        else:
            rows = point.states[jet.order(TIME)][:, space.columns[jet.field]]
            if basis := space.bases.get(jet.field):
                fields = [MeshField(grid, space.mesh.cells, basis.order, row) for row in basis.nodal_values(rows)]
                rows = [field.on(self._points, in_space(jet)) for field in fields]
        shape = (len(point.states[0]), len(space.mesh.cells), *[_POINTS] * len(grid))
        return np.broadcast_to(rows, (shape[0], len(self._points))).reshape(shape)

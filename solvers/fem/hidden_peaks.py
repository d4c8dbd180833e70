"""Finds the cells and steps in which a term of the solution peaks between the points that a rule samples.

A heat capacity with a narrow bump does so, as does a wall's flux near boiling, and no estimate from the nodes would see
it. Each cell, and each facet under a condition, gets a lattice by the collapsed coordinates of M. G. Duffy, SIAM J.
Numer. Anal. 19 (1982), whose gaps `ResolutionCheck` encloses.

A gap is a box between neighbouring points of the lattice, and to enclose it is to bound a term on it by interval
arithmetic. A `Point` is not a place: `states[k]` holds the k-th time derivative of a batch of states, as (batch,
unknowns), beside their `time` and `parameters`. In a time step, the batch holds the states at the stages of the
Runge-Kutta method, so the same check along the batch axis finds a peak between two stages. A jet variable is the
symbol for a field or one of its derivatives, such as u or u_xx. A functional is a number that depends on a whole
field: an integral, or a value at a point.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np
from sympy import Add, Expr, Mul

from pdsl.compiler.enclosure.under_resolution import ResolutionCheck
from pdsl.compiler.levelsets import Mask
from pdsl.compiler.point import Point
from pdsl.compiler.weak.algebra import substitute
from pdsl.compiler.weak.conditions import PENALTY
from pdsl.compiler.weak.divergence import in_space
from pdsl.compiler.weak.form import Integrand, WeakForm
from pdsl.compiler.weak.functionals import stretches
from pdsl.fields.base import Floats
from pdsl.fields.mesh import MeshField
from pdsl.kernel.evaluator import Kernel
from pdsl.language.statement import TIME
from pdsl.language.symbols import JetVariable, normal, symbol, symbols_in
from pdsl.numerics.mesh.mapping import CellPoints
from pdsl.numerics.mesh.mesh import FACETS_PER_CELL, MeshPoints
from pdsl.numerics.mesh.quadrature import Elements, FacetRule
from pdsl.numerics.mesh.reference import Indices, ReferenceCell
from pdsl.numerics.polynomials import Nodes
from pdsl.solvers.discretisation.interface import Unresolved
from pdsl.solvers.fem.assembly import Assembler
from pdsl.solvers.fem.space import ProductSpace

_POINTS = 5  # along each axis of a cell: no more than the coarsest rule has
_INSET = 1e-6  # of a cell, so that its lattice is on its own side of an interface
_LINE = np.linspace(_INSET, 1 - _INSET, _POINTS)
RAMPS_PER_DEGREE = 4  # of a front, that a cell may span: points of its dense rule then fall on each
_OVER_R = " over r#"  # ends the name that stands for a field divided by the radius
_SMALLEST = 1e-6  # of the domain: a smaller cell lies at a singular place, which no refinement would make smooth


class _Watch(NamedTuple):
    """The check of the terms on a `surface`, or else of those in the `subdomains` of these numbers, and its inputs."""

    check: ResolutionCheck
    inputs: list[Expr]
    surface: Integrand | None
    subdomains: Sequence[int]


@lru_cache(maxsize=8)
def _watches(form: WeakForm) -> list[_Watch]:
    """One for each material and one for each integrand on a surface, unless it has no term that could hide a peak."""
    statement = form.plan.statement
    # The constraint on a solid's volume is zero but for its error, in which every ripple would pass for a peak.
    equations = [own for name, own in form.plan.forms.items() if name in statement.fields]
    in_volume = [term for own in equations for term in (_weighted(form, own.source), *own.flux)]
    # A cell's curved side strays across its interface, where the other material's coefficient would pass for a peak.
    materials: dict[tuple[Expr, ...], list[int]] = {}
    for number, subdomain in enumerate(form.mesh.subdomains):
        materials.setdefault(tuple(form.mesh.settled(term, subdomain) for term in in_volume), []).append(number)
    places: list[tuple[Iterable[Expr], Integrand | None, Sequence[int]]] = [
        *((terms, None, numbers) for terms, numbers in materials.items()),
        *((part.terms.values(), part, ()) for part in (*form.equations, *form.constraints) if part.sign is not None),
    ]
    found = []
    for written, surface, subdomains in places:
        terms = [substitute(term, _hoop_strains(form)) for term in written]
        inputs = _inputs(form, terms)
        if check := ResolutionCheck(statement, terms, inputs):
            found.append(_Watch(check, inputs, surface, subdomains))
    return found


def _weighted(form: WeakForm, source: Expr) -> Expr:
    """A source, in which each term that divides by the radius is multiplied by the weight that cancels that."""
    weight = form.plan.weight
    return Add(*(term * weight if 1 / weight in Mul.make_args(term) else term for term in Add.make_args(source)))


def _hoop_strains(form: WeakForm) -> dict[Expr, Expr]:
    """For the radial component u of each vector about an axis, r times a symbol that stands for u/r.

    Intervals of u and of r would not show that their quotient is smooth.
    """
    statement = form.plan.statement
    if statement.system == "cartesian" or "r" not in statement.space:
        return {}
    radial = {vector[statement.space.index("r")] for vector in statement.tensors.values()}
    names = [name for name in form.plan.forms if JetVariable(name).symbol in radial]
    return {JetVariable(name).symbol: symbol("r") * JetVariable(name + _OVER_R).symbol for name in names}


def _inputs(form: WeakForm, terms: Sequence[Expr]) -> list[Expr]:
    """The symbols in these terms, other than parameters."""
    atoms = frozenset().union(*map(symbols_in, terms))
    return sorted((atom for atom in atoms if atom.name not in form.plan.statement.parameters), key=str)


def _cell_lattice(space: ProductSpace) -> MeshPoints:
    """The lattice points of all cells, cell after cell."""
    cells = space.mesh.cells
    return cells.joined([CellPoints(b, np.arange(len(b)), _collapsed(b.shape)[None]) for b in cells.blocks])


def _collapsed(cell: ReferenceCell) -> Floats:
    """The reference points of a tensor product, collapsed onto each of the cell's simplices.

    A cell is a product of simplices, whose dimensions are its `factors`: a prism has 2 and 1.
    """
    points = np.array(list(product(_LINE, repeat=cell.dimension)))
    for own in np.split(points, np.cumsum(cell.factors)[:-1], axis=1):
        own[:, 1:] *= np.cumprod(1 - own, axis=1)[:, :-1]
    return points


class Lattices:
    """A lattice in each cell, or on each facet of a `surface`. `cells` has the cell that each lies in."""

    def __init__(self, space: ProductSpace, assembler: Assembler, surface: Integrand | None = None) -> None:
        """Places the points. The assembler gives the values of functionals."""
        mesh = space.mesh
        self._space = space
        self._assembler = assembler
        self.dimension = mesh.dimension - (surface is not None)
        self.cells: Indices = np.arange(len(mesh.cells))
        if surface is None:
            self._points = _cell_lattice(space)
            return
        facets = mesh.facets_on(surface.regions)
        if surface.outside is not None:  # an interface has facets on both sides
            patches = np.array(list(space.form.patches.values())).T
            facets = facets[
                (patches[mesh.subdomains[facets // FACETS_PER_CELL]] == patches[surface.inside]).all(axis=1)
            ]
        cube = np.array(list(product(_LINE, repeat=self.dimension)))
        owners = np.repeat(np.arange(len(facets)), len(cube))
        rule = Elements(mesh.cells, np.sort(facets), are_facets=True).at(owners, np.tile(cube, (len(facets), 1)))
        assert isinstance(rule, FacetRule)
        self._rule = rule
        self._points = rule.points
        self.cells = rule.points.cells[:: len(cube)]

    def values(self, atom: Expr, point: Point) -> Floats:
        """Returns a symbol of the weak form on every lattice, as (batch, lattices, *lattice).

        A lattice has an axis of `_POINTS` for each dimension.
        """
        grid = self._space.form.plan.grid
        rows: Sequence[Floats] | Floats
        if atom.name == TIME:
            rows = np.reshape(point.time, (-1, 1))
        elif atom.name in grid:
            rows = self._points.positions[None, :, grid.index(atom.name)]
        elif atom in map(normal, grid):
            rows = self._normals[None, :, list(map(normal, grid)).index(atom)]
        elif atom == PENALTY:  # which only multiplies a condition
            rows = np.ones((1, 1))
        elif (jet := JetVariable.of(atom)) and jet.field.endswith(_OVER_R):
            radii = self._points.positions[:, grid.index("r")]
            with np.errstate(all="ignore"):  # a facet may lie on the axis
                rows = self._jet_values(JetVariable(jet.field.removesuffix(_OVER_R)), point) / radii
        elif jet:
            rows = self._jet_values(jet, point)
        else:
            rows = self._assembler.functional_values(point)[atom][:, None]
        shape = (len(point.states[0]), len(self.cells), *[_POINTS] * self.dimension)
        return np.broadcast_to(rows, (shape[0], len(self._points))).reshape(shape)

    def _jet_values(self, jet: JetVariable, point: Point) -> Sequence[Floats] | Floats:
        """Returns a row for each member of the batch, with the values at all points, or with one for them all."""
        space = self._space
        states = point.states[jet.order(TIME)][:, space.columns[jet.field]]
        if not (basis := space.bases.get(jet.field)):
            return np.asarray(states)
        fields = [
            MeshField(space.form.plan.grid, space.mesh.cells, basis.order, row) for row in basis.nodal_values(states)
        ]
        return [field.on(self._across if jet.outer else self._points, in_space(jet)) for field in fields]

    @cached_property
    def _across(self) -> MeshPoints:
        return self._rule.across()

    @cached_property
    def _normals(self) -> Floats:
        """The true unit normals, in which a step along an angle is as long as its arc."""
        statement = self._space.form.plan.statement
        kernel = Kernel(statement, stretches(statement), list(map(symbol, statement.space)))
        lengths = np.broadcast_arrays(*kernel(*self._points.positions.T), self._rule.weights)[:-1]
        normals = self._rule.normals / np.transpose(lengths)
        return np.asarray(normals / np.linalg.norm(normals, axis=1, keepdims=True))


class HiddenPeaks:
    """Looks for such peaks on one mesh. `family` is the key under which it reports cells."""

    def __init__(self, space: ProductSpace, assembler: Assembler, family: str) -> None:
        self._space = space
        self._mesh = space.mesh
        self._assembler = assembler
        self._family = family
        watches = [] if space.form.is_linear else _watches(space.form)
        self._places = [(watch, Lattices(space, assembler, watch.surface)) for watch in watches]

    def unresolved(self, point: Point, stages: Nodes | None) -> Unresolved:
        """Flags the cells that hide a peak, under the key `family`, or else the time step, under the key t.

        `stages` are the positions within a step of the batch's states, or None if the batch is not a step's. The
        result is empty if nothing is hidden.
        """
        cells = np.zeros(len(self._mesh.cells), bool)
        is_in_the_step = False
        for (check, inputs, surface, subdomains), lattices in self._places:
            is_watched = self._mesh.widths[lattices.cells, -1] > _SMALLEST
            if surface is None:
                is_watched &= np.isin(self._mesh.subdomains, subdomains)
            if not (watched := lattices.cells[is_watched]).size:
                continue
            values = [lattices.values(atom, point)[:, is_watched] if atom in check.reads else 0.0 for atom in inputs]
            if lattices.dimension:
                gaps = check.hidden(values, {2 + axis: _LINE for axis in range(lattices.dimension)})
                cells[watched[gaps.any(axis=0).reshape(len(watched), -1).any(axis=1)]] = True
            if stages and not (cells.any() or is_in_the_step):
                is_in_the_step = bool(check.hidden(values, {0: np.array(stages)}).any())
        for height in self._space.form.fronts:
            cells |= self._crosses_too_quickly(height, point)
        if cells.any():
            return {self._family: cells}
        return {TIME: np.ones(1, bool)} if is_in_the_step else {}

    def _crosses_too_quickly(self, height: Expr, point: Point) -> Mask:
        """The cells that meet the ramp of a front, and span too many of its widths for quadrature to see its shape."""
        inputs = _inputs(self._space.form, [height])
        values = [self._in_cells.values(atom, point) for atom in inputs]
        heights = Kernel(self._space.form.plan.statement, [height], inputs)(*values)[0].reshape(
            *values[0].shape[:2], -1
        )
        least, most = heights.min(axis=2), heights.max(axis=2)
        is_steep = most - least > RAMPS_PER_DEGREE * self._mesh.recipe.order
        return np.asarray((is_steep & (least < 1) & (most > 0)).any(axis=0) & (self._mesh.widths[:, -1] > _SMALLEST))

    @cached_property
    def _in_cells(self) -> Lattices:
        return Lattices(self._space, self._assembler)

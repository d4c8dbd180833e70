"""An answer on a mesh at one instant: its values at quadrature points, and how far each may be off.

Within a material the true gradient is continuous, so a finite element's jump in it shows its error there. This is the
edge term of the residual estimator of Babuška and Rheinboldt, SIAM J. Numer. Anal. 15 (1978).

The answer is a computed solution, and its companion is a second approximation to it. Inputs, or items, are the leaves
of an expression: coordinates, normals, integrals and jet variables (a field or one of its derivatives; an `outer` one
is taken across the facet). A switch is an `If` or a `Floor`, and its level is the argument that decides its branch. To
settle one is to replace it by the branch that holds throughout a material, which a label numbers.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.audit.answer import Answer
from pdsl.compiler.audit.balances import inputs_of
from pdsl.compiler.levelsets import Indices, Mask
from pdsl.compiler.on_meshes.materials import Materials, materials_of
from pdsl.fields.base import Floats
from pdsl.fields.mesh import MeshField
from pdsl.kernel.evaluator import Kernel
from pdsl.language.statement import TIME
from pdsl.language.symbols import Floor, If, JetVariable, nonlocal_terms, normal, symbol
from pdsl.numerics.intervals import Interval
from pdsl.numerics.mesh.mesh import FACETS_PER_CELL, CurvedMesh, MeshPoints
from pdsl.numerics.mesh.quadrature import CellRule, Elements, FacetRule

_POINTS_AT_ONCE = 200_000
_INWARD = 1e-3  # of the way to a cell's middle: more than a curved facet strays from the surface that it stands for
_JUMPS = 2.0  # times the largest jump around a cell: the error of a derivative on its facets, where that is largest


class SettledKernel:
    """Evaluates expressions at points of a mesh, each with the coefficients of its cell's material."""

    def __init__(self, materials: Materials, expressions: Sequence[Expr]) -> None:
        """Compiles one kernel for each distinct form that the expressions take in the materials."""
        self._count = len(expressions)
        self._subdomains = materials.mesh.subdomains
        versions: dict[tuple[Expr, ...], list[int]] = {}
        for label in materials.labels.tolist():
            versions.setdefault(tuple(materials.settled(sympy.S(part), label) for part in expressions), []).append(
                label
            )
        forms = [[_from_inside(materials, part) for part in form] for form in versions]
        self.inputs = inputs_of(materials.statement, [*expressions, *(part for form in forms for part in form)])
        kernels = [Kernel(materials.statement, form, self.inputs) for form in forms]
        self._kernels = list(zip(kernels, versions.values()))

    def values(self, inputs: Sequence[Floats], cells: Indices) -> Floats:
        """The expressions at points in these cells, as (expressions, points)."""
        results = np.empty((self._count, len(cells)))
        for kernel, chosen in self._by_material(cells):
            for row, values in zip(results, kernel(*(part[chosen] for part in inputs))):
                row[chosen] = values
        return results

    def widths(self, inputs: Sequence[Interval | Floats], cells: Indices) -> Floats:
        """How much each expression may vary while its inputs stay in their intervals."""
        results = np.empty((self._count, len(cells)))
        for kernel, chosen in self._by_material(cells):
            own = [Interval(part.lower[chosen], part.upper[chosen]) for part in map(Interval.of, inputs)]
            for row, bounds in zip(results, kernel.enclose(*own)):
                row[chosen] = bounds.width
        return results

    def _by_material(self, cells: Indices) -> Iterator[tuple[Kernel, Mask | slice]]:
        """Each version of the kernel, with the points that lie in its materials."""
        for kernel, labels in self._kernels:
            yield kernel, slice(None) if len(self._kernels) == 1 else np.isin(self._subdomains[cells], labels)


def inner(coordinate: str) -> Expr:
    """A coordinate of a point that is moved a little way from its facet into its cell."""
    return symbol(f"inner#{coordinate}")


def exact(coordinate: str) -> Expr:
    """A coordinate under another name, so that the switches of a `where` are neither settled nor moved."""
    return symbol(f"exact#{coordinate}")


def _from_inside(materials: Materials, node: Expr) -> Expr:
    """The expression with each switch in space decided inside the point's cell, since a facet may lie on its jump."""
    if not node.has(If, Floor) or node in nonlocal_terms(node):
        return node
    parts = [_from_inside(materials, part) for part in node.args]
    if materials.is_switch(node):
        parts[0] = node.args[0].xreplace({symbol(name): inner(name) for name in materials.statement.space})
    return node.func(*parts)


@dataclass(frozen=True)
class MeshSnapshot:
    """The answer at one instant, to be sampled on one mesh.

    `fixed` has the coordinates other than space, and `order` is the highest of the fields on the mesh.
    """

    answer: Answer
    mesh: CurvedMesh
    order: int
    fixed: Mapping[str, float]
    _jumps: dict[Expr, Floats] = field(default_factory=dict)

    @property
    def materials(self) -> Materials:
        return materials_of(self.answer.statement, self.mesh)

    def rules(self, elements: Elements, degree: int) -> Iterator[tuple[CellRule, Indices]]:
        """Gauss rules over a few of the elements at a time, each with the positions of its points' elements."""
        step = max(1, _POINTS_AT_ONCE // (degree // 2 + self.order // 2 + 1) ** elements.dimension)
        for start in range(0, len(elements), step):
            self.answer.tick()
            rule = elements[start : start + step].rule(degree)
            yield rule, elements.owners(rule)

    def coordinates(self, points: MeshPoints) -> dict[str, Floats]:
        """The coordinates of points by name, those that are not of space included."""
        others = {name: np.full(len(points), value) for name, value in self.fixed.items()}
        return others | dict(zip(self.answer.statement.space, points.positions.T))

    def inputs(self, items: Sequence[Expr], rule: CellRule, companion: bool = False) -> list[Floats]:
        """Coordinates, normals, jet variables and integrals at the points of a rule."""
        coordinates = self.coordinates(rule.points)
        space = self.answer.statement.space
        coordinates |= {exact(name).name: coordinates[name] for name in space}
        if any(inner(name) in items for name in space):
            coordinates |= {inner(name).name: values for name, values in zip(space, self._inner_positions(rule).T)}
        if isinstance(rule, FacetRule):
            normals = zip(self.answer.statement.space, rule.normals.T)
            coordinates |= {normal(name).name: values for name, values in normals}
        located = _Located(rule)
        read = partial(self._input, coordinates, located, companion)
        return [np.broadcast_to(read(item), len(rule.weights)) for item in items]

    def _inner_positions(self, rule: CellRule) -> Floats:
        """The rule's points, with those on facets moved toward the middles of their cells."""
        points = rule.points
        if not isinstance(rule, FacetRule):
            return points.positions
        middles = np.concatenate([block.nodes.mean(axis=1) for block in self.mesh.blocks])
        return points.positions + _INWARD * (middles[points.cells] - points.positions)

    def _input(self, coordinates: Mapping[str, Floats], located: "_Located", companion: bool, item: Expr) -> Floats:
        """One item: from the cells of a mesh field, and by coordinates for anything else.

        `coordinates` are the points by name, and `located` finds their cells. With `companion` the second approximation
        is read. A jet variable with `at` is taken at a fixed place, and so not in those cells.
        """
        jet = JetVariable.of(item) if item.is_Symbol else None
        solved = (self.answer.companion if companion else self.answer.fields)[jet.field] if jet else None
        if not jet or jet.at or not isinstance(solved, MeshField):
            return self.answer.values(replace(jet, outer=False).symbol if jet else item, coordinates, companion)
        return solved.on(located.in_mesh(solved.mesh, jet.outer), jet.derivative, self.fixed.get(TIME))

    def within_error(
        self, items: Sequence[Expr], values: Sequence[Floats], cells: Indices, least: float
    ) -> tuple[list[Interval | Floats], list[Interval | Floats]]:
        """The inputs give or take what tol allows, and the same with the errors that their jumps show as well.

        `values` are the items at points in `cells`. `least` is the floor on a derivative's margin: see
        `Answer.within_tol`.
        """
        within_tol = self.answer.within_tol(items, values, least, {}, 1.0)
        widened = list(within_tol)
        for position, (item, bounds) in enumerate(zip(items, within_tol)):
            if isinstance(bounds, Interval) and item.is_Symbol:
                error = _JUMPS * self._largest_jumps(item)[cells]
                widened[position] = Interval(bounds.lower - error, bounds.upper + error)
        return within_tol, widened

    def _largest_jumps(self, item: Expr) -> Floats:
        """For each cell, the largest jump of a jet variable to a neighbour of the same material."""
        jet = JetVariable.of(item)
        assert jet is not None
        if jet.at or jet.outer or not isinstance(self.answer.fields[jet.field], MeshField):
            return np.zeros(len(self.mesh))
        if item not in self._jumps:
            rule, facets = self._facet_middles
            sizes = np.zeros(len(self.mesh) * FACETS_PER_CELL)
            sizes[facets] = self.inputs([item], rule)[0]
            sizes[facets] = np.abs(sizes[facets] - sizes[self.mesh.opposite[facets]])
            self._jumps[item] = np.nan_to_num(sizes).reshape(-1, FACETS_PER_CELL).max(axis=1)
        return self._jumps[item]

    @cached_property
    def _facet_middles(self) -> tuple[CellRule, Indices]:
        """A point on each side of each facet within a material, and the numbers of those facets."""
        mesh = self.mesh
        facets = mesh.facets[mesh.opposite[mesh.facets] >= 0]
        sides = mesh.subdomains[np.array([facets, mesh.opposite[facets]]) // FACETS_PER_CELL]
        facets = facets[sides[0] == sides[1]]
        reference = np.empty((len(facets), mesh.dimension))
        for block, slots, _ in mesh.by_block(facets // FACETS_PER_CELL):
            middles = np.array([block.shape.corners[corners].mean(axis=0) for corners in block.shape.facet_corners])
            reference[slots] = middles[facets[slots] % FACETS_PER_CELL]
        return CellRule(mesh.points_in(facets // FACETS_PER_CELL, reference), np.ones(len(facets))), facets


class _Located:
    """The points of a rule, found once in each mesh that is asked for, and on either side of their facets."""

    def __init__(self, rule: CellRule) -> None:
        self._rule = rule
        self._found = {(rule.points.mesh, False): rule.points}

    def in_mesh(self, mesh: CurvedMesh, outer: bool) -> MeshPoints:
        """The points in this mesh: in the rule's own material, or if `outer` in the one across their facets."""
        if (mesh, outer) not in self._found:
            self._found[mesh, outer] = self._find(mesh, outer)
        return self._found[mesh, outer]

    def _find(self, mesh: CurvedMesh, outer: bool) -> MeshPoints:
        """Locates the points in that mesh, among the cells of the material that `outer` chooses."""
        own = self._rule.points.mesh
        if mesh is own:
            assert isinstance(self._rule, FacetRule)
            return self._rule.across()
        # Two meshes of one shape have the same subdomains, which decide the side of an interface.
        labels = own.subdomains[self.in_mesh(own, outer).cells]
        positions = self._rule.points.positions
        cells = np.empty(len(labels), np.intp)
        reference = np.empty(positions.shape)
        for label in np.unique(labels):
            rows = labels == label
            cells[rows], reference[rows], _ = mesh.locator.find(positions[rows], mesh.subdomains == label)
        return mesh.points_in(cells, reference)

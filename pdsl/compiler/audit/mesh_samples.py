"""An answer on a mesh over a window of time: its values at quadrature points, and how far each may be off.

Within a material the true gradient is continuous, so a finite element's jump in it shows its error there. This is the
edge term of the residual estimator of Babuška and Rheinboldt, SIAM J. Numer. Anal. 15 (1978).

The answer is a computed solution, and its companion is a second approximation to it. Inputs, or items, are the leaves
of an expression: coordinates, normals, integrals and jet variables (a field or one of its derivatives; an `outer` one
is taken across the facet). A switch is an `If` or a `Floor`, and its level is the argument that decides its branch. To
settle one is to replace it by the branch that holds throughout a material, which a label numbers.

An input's values are (points,) if it is constant or stands for its mean over the window, and otherwise (times, points).
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.audit.answer import Answer
from pdsl.compiler.audit.balances import inputs_of
from pdsl.compiler.audit.mesh_windows import AuditWindow, nonlinear_inputs
from pdsl.compiler.levelsets import Indices, Mask
from pdsl.compiler.on_meshes.materials import Materials, materials_of
from pdsl.fields.base import Floats
from pdsl.fields.mesh import MeshField
from pdsl.kernel.evaluator import Kernel
from pdsl.language.statement import TIME
from pdsl.language.symbols import Floor, If, JetVariable, nonlocal_terms, normal, symbol
from pdsl.numerics.intervals import Interval
from pdsl.numerics.mesh.mapping import CellPoints
from pdsl.numerics.mesh.mesh import FACETS_PER_CELL, CurvedMesh, MeshPoints
from pdsl.numerics.mesh.quadrature import CellRule, Elements, FacetRule

_POINTS_AT_ONCE = 200_000
_FEW_TIMES = 6  # of a window, at which the size of an error is taken
_INWARD = 1e-3  # of the way to a cell's middle: more than a curved facet strays from the surface that it stands for
_JUMPS = 2.0  # times the largest jump around a cell: the error of a derivative on its facets, where that is largest


class SettledKernel:
    """Evaluates expressions at points of a mesh, each with the coefficients of its cell's material."""

    def __init__(self, materials: Materials, expressions: Sequence[Expr]) -> None:
        """Compiles one kernel for each distinct form that the expressions take in the materials.

        The `nonlinear` inputs must be given at each time of a window.
        """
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
        varying = {item for item in self.inputs if not item.is_Symbol or JetVariable.of(item) or item.name == TIME}
        self.nonlinear = nonlinear_inputs([part for form in forms for part in form], varying)

    def values(self, inputs: Sequence[Floats], cells: Indices, window: AuditWindow) -> Floats:
        """The expressions' means over the window at points in these cells, as (expressions, points)."""
        results = np.empty((self._count, len(cells)))
        for kernel, chosen in self._by_material(cells):
            for row, values in zip(results, kernel(*(part[..., chosen] for part in inputs))):
                row[chosen] = window.mean(values)
        return results

    def widths(self, inputs: Sequence[Interval | Floats], cells: Indices, window: AuditWindow) -> Floats:
        """How much each expression may vary while its inputs stay in their intervals, as a mean over the window."""
        results = np.empty((self._count, len(cells)))
        for kernel, chosen in self._by_material(cells):
            own = [Interval(part.lower[..., chosen], part.upper[..., chosen]) for part in map(Interval.of, inputs)]
            for row, bounds in zip(results, kernel.enclose(*own)):
                row[chosen] = window.weights @ bounds.width if np.ndim(bounds.width) == 2 else bounds.width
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
    """The answer over one window of time, to be sampled on one mesh. `order` is the highest of the fields there."""

    answer: Answer
    mesh: CurvedMesh
    order: int
    window: AuditWindow
    _known: dict[object, Any] = field(default_factory=dict, init=False)  # means, jumps and integrals

    @property
    def materials(self) -> Materials:
        return materials_of(self.answer.statement, self.mesh)

    def rules(
        self, elements: Elements, degree: int, resolved: Collection[Expr] = ()
    ) -> Iterator[tuple[CellRule, Indices]]:
        """Gauss rules over a few of the elements at a time, each with the positions of its points' elements.

        They have fewer points if some inputs are to be `resolved` in time.
        """
        points = _POINTS_AT_ONCE // (len(self.window.times) if resolved else 1)
        step = max(1, points // (degree // 2 + self.order // 2 + 1) ** elements.dimension)
        for start in range(0, len(elements), step):
            self.answer.tick()
            rule = (elements[start : start + step] if step < len(elements) else elements).rule(degree)
            yield rule, elements.owners(rule)

    def coordinates(self, points: MeshPoints) -> dict[str, Floats]:
        """The coordinates of points by name, with the window's times as a column."""
        others = {TIME: self.window.times[:, None]} if TIME in self.answer.statement.domain else {}
        return others | dict(zip(self.answer.statement.space, points.positions.T))

    def values(self, kernel: SettledKernel, rule: CellRule, companion: bool = False) -> Floats:
        """The means of a kernel's expressions over the window at the points of a rule, as (expressions, points)."""
        inputs = self.inputs(kernel.inputs, rule, kernel.nonlinear, companion)
        return kernel.values(inputs, rule.points.cells, self.window)

    def inputs(
        self, items: Sequence[Expr], rule: CellRule, resolved: Collection[Expr], companion: bool = False
    ) -> list[Floats]:
        """Coordinates, normals, jet variables and integrals at the points of a rule.

        Those that are `resolved` are given at each time of the window, and the others by their means.
        """
        coordinates = self.coordinates(rule.points)
        space = self.answer.statement.space
        coordinates |= {exact(name).name: coordinates[name] for name in space}
        if any(inner(name) in items for name in space):
            coordinates |= {inner(name).name: values for name, values in zip(space, self._inner_positions(rule).T)}
        if isinstance(rule, FacetRule):
            normals = zip(self.answer.statement.space, rule.normals.T)
            coordinates |= {normal(name).name: values for name, values in normals}
        located = _Located(rule)
        found = []
        for item in items:
            is_resolved = item in resolved and len(self.window.times) > 1
            values = self._input(coordinates, located, companion, item, is_resolved)
            shape = (len(self.window.times), len(rule.weights))
            found.append(np.broadcast_to(values, shape if is_resolved else shape[1:]))
        return found

    def _remembered(self, key: object, compute: Callable[[], Any]) -> Any:
        if key not in self._known:
            self._known[key] = compute()
        return self._known[key]

    def _inner_positions(self, rule: CellRule) -> Floats:
        """The rule's points, with those on facets moved toward the middles of their cells."""
        points = rule.points
        if not isinstance(rule, FacetRule):
            return points.positions
        middles = np.concatenate([block.nodes.mean(axis=1) for block in self.mesh.blocks])
        return points.positions + _INWARD * (middles[points.cells] - points.positions)

    def _input(
        self, coordinates: Mapping[str, Floats], located: "_Located", companion: bool, item: Expr, is_resolved: bool
    ) -> Floats:
        """One item: from the cells of a mesh field, and by coordinates for anything else.

        `coordinates` are the points by name, and `located` finds their cells. With `companion` the second approximation
        is read. A jet variable with `at` is taken at a fixed place, and so not in those cells.
        """
        window = self.window
        jet = JetVariable.of(item) if item.is_Symbol else None
        solved = (self.answer.companion if companion else self.answer.fields)[jet.field] if jet else None
        if jet and not jet.at and isinstance(solved, MeshField):
            points = located.in_mesh(solved.mesh, jet.outer)
            if is_resolved:
                return solved.history(points, jet.derivative, window.times)
            rate = jet.derivative.count(TIME)
            mean = self._remembered((solved, rate), partial(solved.mean, window.times, window.weights, rate))
            return np.asarray(mean.on(points, jet.derivative))
        if item.is_Symbol:
            values = self.answer.values(replace(jet, outer=False).symbol if jet else item, coordinates, companion)
        else:  # an integral has no place, so its values serve every rule
            times = {name: own for name, own in coordinates.items() if name == TIME}
            values = self._remembered((item, companion), partial(self.answer.values, item, times, companion))
        if is_resolved or np.ndim(values) < 2:
            return values
        return window.mean(np.broadcast_to(values, (len(window.times), values.shape[1])))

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
                is_resolved = np.ndim(bounds.lower) == 2
                jumps = self._remembered((item, "jumps", is_resolved), partial(self._largest_jumps, item, is_resolved))
                error = _JUMPS * jumps[..., cells]
                widened[position] = Interval(bounds.lower - error, bounds.upper + error)
        return within_tol, widened

    def _largest_jumps(self, item: Expr, is_resolved: bool) -> Floats:
        """For each cell, the largest jump of a jet variable to a neighbour of the same material.

        That of an input which `is_resolved` is its mean size at a few times, and otherwise the jump of its mean.
        """
        jet = JetVariable.of(item)
        assert jet is not None
        if jet.at or jet.outer or not isinstance(self.answer.fields[jet.field], MeshField):
            return np.zeros(len(self.mesh))
        snapshot = self.thinned if is_resolved else self
        rule, facets = self._remembered("middles", partial(_facet_middles, self.mesh))
        (values,) = snapshot.inputs([item], rule, [item] if is_resolved else [])
        sizes = np.zeros((*values.shape[:-1], len(self.mesh) * FACETS_PER_CELL))
        sizes[..., facets] = values
        sizes[..., facets] = np.abs(values - sizes[..., self.mesh.opposite[facets]])
        return np.asarray(np.nan_to_num(snapshot.window.mean(sizes)).reshape(-1, FACETS_PER_CELL).max(axis=1))

    @cached_property
    def thinned(self) -> "MeshSnapshot":
        """The same with few times, for allowances, which need no accuracy."""
        return replace(self, window=self.window.thinned(_FEW_TIMES))

    def at(self, time: float) -> "MeshSnapshot":
        """The answer at one instant."""
        return replace(self, window=AuditWindow.at(time))


def _facet_middles(mesh: CurvedMesh) -> tuple[CellRule, Indices]:
    """A point on each side of each facet within a material, and the numbers of those facets."""
    facets = mesh.facets[mesh.opposite[mesh.facets] >= 0]
    sides = mesh.subdomains[np.array([facets, mesh.opposite[facets]]) // FACETS_PER_CELL]
    facets = facets[sides[0] == sides[1]]
    groups = []
    listed = [np.empty(0, np.intp)]
    for block, slots, local in mesh.by_block(facets // FACETS_PER_CELL):
        for side, corners in enumerate(block.shape.facet_corners):
            if (is_side := facets[slots] % FACETS_PER_CELL == side).any():
                groups.append(CellPoints(block, local[is_side], block.shape.corners[corners].mean(axis=0)[None, None]))
                listed.append(facets[slots[is_side]])
    return CellRule(mesh.joined(groups), np.ones(len(facets))), np.concatenate(listed)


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

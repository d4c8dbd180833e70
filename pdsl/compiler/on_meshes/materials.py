"""Which branch of each `if` holds in each subdomain of a mesh.

A mesh follows an interface only to rounding, or to the accuracy of its curved cells. A point on it, or in the sliver
between the two, must not take its coefficient from one material and its gradient from the other.

A switch is an `If` or a `Floor` of space alone. `If(level, a, b)` is a where its level is positive, and b elsewhere. A
subdomain is a set of cells with one label. The mesh follows a switch if the borders of subdomains lie where it changes
branch.
"""

from collections.abc import Iterator
from functools import cached_property, lru_cache

import numpy as np
import sympy
from numpy.typing import NDArray
from sympy import Expr

from pdsl.fields.base import Floats
from pdsl.kernel.evaluator import Kernel
from pdsl.language.statement import NEARNESS, Statement
from pdsl.language.symbols import Floor, If, Indicator, Series, nonlocal_terms, symbol
from pdsl.numerics.mesh.mapping import CellBlock, CellPoints
from pdsl.numerics.mesh.mesh import CurvedMesh, MeshPoints
from pdsl.numerics.mesh.quadrature import cell_rule
from pdsl.numerics.mesh.reference import Indices

_SAMPLED_DEGREE = 2  # of the Gauss rule whose points stand for a cell: they keep well away from its sides
_CLEARANCE = 100  # times the mesh's distance from a surface: those points are a hundredth of a cell from its sides
_INSET = 10  # times that distance, toward a cell's centre: a point then clears the cell's sides by a few times it


def in_space(statement: Statement, expression: Expr, positions: Floats) -> Floats:
    """The values of an expression of space alone, at points given in rows."""
    with np.errstate(all="ignore"):
        values = _space_kernel(statement, expression)(*positions.T)[0]
    return np.broadcast_to(values, len(positions)).astype(float)


@lru_cache(maxsize=256)
def _space_kernel(statement: Statement, expression: Expr) -> Kernel:
    """The expression, compiled as a function of the coordinates of space."""
    return Kernel(statement, [expression], [symbol(name) for name in statement.space])


def _least_widths(block: CellBlock) -> Floats:
    """About how thick each cell is, along the direction in which it is thinnest."""
    return np.asarray(1 / np.linalg.norm(block.affine_inverse[1], axis=(1, 2)))


def _uniform_values(values: Floats, labels: Indices) -> dict[int, int]:
    """For each label whose values are all one whole number, that number."""
    found = {label: np.unique(values[labels == label]) for label in np.unique(labels).tolist()}
    return {label: int(own[0]) for label, own in found.items() if len(own) == 1 and np.isfinite(own[0])}


def switch_of(node: Expr) -> Expr:
    """The part of an `If` or a `Floor` that takes whole numbers, and so decides its branch."""
    return If(node.args[0], 1, 0) if isinstance(node, If) else node


def _branch(node: Expr, value: int) -> Expr:
    """What an `If` or a `Floor` comes to where its switch has this value."""
    return node.args[1 if value else 2] if isinstance(node, If) else sympy.Integer(value)


class Materials:
    """The subdomains of a mesh, with the branch that each switch takes in each.

    A switch is settled in a subdomain if the mesh follows it, and it has one value all over that subdomain.
    """

    def __init__(self, statement: Statement, mesh: CurvedMesh) -> None:
        """Lists the `labels` of the mesh's subdomains. Switches are settled only when they are asked for."""
        self.statement = statement
        self.mesh = mesh
        self.labels = np.unique(mesh.subdomains)
        self._values: dict[Expr, dict[int, int]] = {}
        self._at_samples: dict[Expr, Floats] = {}
        self._settled: dict[tuple[Expr, int], Expr] = {}

    def values(self, switch: Expr) -> dict[int, int]:
        """The switch's value in each subdomain in which it is settled."""
        if switch not in self._values:
            uniform = _uniform_values(self._sampled(switch), self._samples[1])
            masks = [If(-level, 1, 0) for level in self.statement.regions.values()]
            is_followed = switch in (*self._followed, *masks) or self._runs_along_interfaces(switch, uniform)
            self._values[switch] = uniform if is_followed else {}
        return self._values[switch]

    def _runs_along_interfaces(self, switch: Expr, uniform: dict[int, int]) -> bool:
        """Whether a switch that the mesher never saw, and has these values at the samples, restates some interfaces.

        It might instead enclose a spot that no sample hits, or change its branch just beside an interface.
        """
        if len(uniform) < len(self.labels) or len(set(uniform.values())) == 1:
            return False
        positions, labels = self._beside_facets
        values = in_space(self.statement, switch, positions)
        return all((values[labels == label] == value).all() for label, value in uniform.items())

    def settled(self, expression: Expr, label: int) -> Expr:
        """The expression as it is in one subdomain, without the switches that are settled there."""
        if not expression.has(If, Floor) or expression in nonlocal_terms(expression):
            return expression
        if (expression, label) not in self._settled:
            value = self.values(switch_of(expression)).get(label) if self.is_switch(expression) else None
            if value is not None:
                result = self.settled(_branch(expression, value), label)
            elif (common := self._common_branch(expression, label)) is not None:
                result = common
            else:
                result = expression.func(*(self.settled(part, label) for part in expression.args))
            self._settled[expression, label] = result
        return self._settled[expression, label]

    def _common_branch(self, expression: Expr, label: int) -> Expr | None:
        """What the expression comes to all over a subdomain, if that is one thing although its switches vary there.

        So it is outside the corner in `if(x < a, if(y < a, 10, 1), 1)`, which the mesher has made one subdomain.
        """
        switches = list(dict.fromkeys(self._switches(expression)))
        if len(switches) < 2 or not set(switches) <= set(self._followed):
            return None
        columns = [self._followed.index(switch) for switch in switches]
        patterns = {tuple(pattern[column] for column in columns) for pattern in self._patterns[label]}
        if not np.isfinite(list(patterns)).all():
            return None
        outcomes = {self._decided(expression, dict(zip(switches, map(int, pattern)))) for pattern in patterns}
        return outcomes.pop() if len(outcomes) == 1 else None

    def _decided(self, expression: Expr, values: dict[Expr, int]) -> Expr:
        """The expression where its switches have these values."""
        if not expression.has(If, Floor) or expression in nonlocal_terms(expression):
            return expression
        if self.is_switch(expression):
            return self._decided(_branch(expression, values[switch_of(expression)]), values)
        return expression.func(*(self._decided(part, values) for part in expression.args))

    def locate(self, positions: Floats) -> MeshPoints:
        """Finds points in the mesh. One beside an interface goes to the side on which the statement puts it."""
        located = self.mesh.locate(positions)
        if len(self.labels) == 1 or not self._followed:
            return located
        fits = self._fits(positions)
        own = self.labels.searchsorted(self.mesh.subdomains[located.cells])
        astray = np.flatnonzero((located.cells >= 0) & ~fits[own, np.arange(len(own))])
        if not astray.size:
            return located
        cells = located.cells.copy()
        reference = located.reference.copy()
        patterns, pattern_of = np.unique(fits[:, astray], axis=1, return_inverse=True)
        for number, pattern in enumerate(patterns.T):
            asked = astray[pattern_of.ravel() == number]
            found_cells, found, _ = self.mesh.locator.find(
                positions[asked], np.isin(self.mesh.subdomains, self.labels[pattern])
            )
            cells[asked[found_cells >= 0]] = found_cells[found_cells >= 0]
            reference[asked[found_cells >= 0]] = found[found_cells >= 0]
        return self.mesh.points_in(cells, reference)

    def _fits(self, positions: Floats) -> NDArray[np.bool_]:
        """As (subdomains, points): whether the statement's switches at a point are as in that subdomain."""
        here = np.array([in_space(self.statement, switch, positions) for switch in self._followed])
        patterns, pattern_of = np.unique(here, axis=1, return_inverse=True)
        fits = np.array([[tuple(pattern) in seen for pattern in patterns.T] for seen in self._patterns.values()])
        # A combination that no sample has shown is placed by the switches that are settled.
        unseen = ~fits.any(axis=0)
        fits[:, unseen] = True
        for switch, values in zip(self._followed, patterns):
            for label, value in self.values(switch).items():
                fits[self.labels.searchsorted(label)] &= values == value
        return fits[:, pattern_of.ravel()]

    @cached_property
    def _patterns(self) -> dict[int, set[tuple[float, ...]]]:
        """For each subdomain, the combinations of the followed switches' values that occur in it."""
        labels = self._samples[1]
        sampled = np.array([self._sampled(switch) for switch in self._followed])
        return {own: set(map(tuple, np.unique(sampled[:, labels == own], axis=1).T)) for own in self.labels.tolist()}

    def _sampled(self, switch: Expr) -> Floats:
        """The switch's value at each of the samples."""
        if switch not in self._at_samples:
            self._at_samples[switch] = in_space(self.statement, switch, self._samples[0])
        return self._at_samples[switch]

    @cached_property
    def _samples(self) -> tuple[Floats, Indices]:
        """Points within the cells, and their subdomains.

        Graded cells on a curved surface may be thinner than the mesh's distance from it, and so lie on its wrong side.
        They are left out, unless the whole subdomain is so thin.
        """
        mesh = self.mesh
        widths = np.concatenate([_least_widths(block) for block in mesh.blocks])
        widest = np.zeros(self.labels.max() + 1)
        np.maximum.at(widest, mesh.subdomains, widths)
        is_thin = widths < np.minimum(_CLEARANCE * self._stray, widest[mesh.subdomains] / 2)
        is_curved = np.concatenate([np.full(len(block), block.order > 1) for block in mesh.blocks])
        points = cell_rule(mesh, _SAMPLED_DEGREE, np.flatnonzero(~(is_thin & is_curved))).points
        return points.positions, self.mesh.subdomains[points.cells]

    @cached_property
    def _beside_facets(self) -> tuple[Floats, Indices]:
        """Points as near to the cells' sides as the mesh's accuracy allows, and their subdomains."""
        mesh = self.mesh
        doubt = max(self._stray, NEARNESS * max(map(self.statement.length, self.statement.space)))
        groups = []
        for block in mesh.blocks:
            insets = _INSET * doubt / _least_widths(block)
            cells = np.flatnonzero(insets < 1)
            nodes = block.shape.nodes(_SAMPLED_DEGREE)
            groups.append(CellPoints(block, cells, nodes + insets[cells, None, None] * (block.shape.centre - nodes)))
        points = mesh.joined(groups)
        return points.positions, mesh.subdomains[points.cells]

    @cached_property
    def _stray(self) -> float:
        """The greatest distance of the mesh from a surface that it stands for, about."""
        return float((self.mesh.shape_errors * self.mesh.sizes).max())

    @cached_property
    def _followed(self) -> list[Expr]:
        """The switches that the mesher was given: those of the equations, the interfaces and a mesh file's volumes."""
        statement = self.statement
        interfaces = {condition.surface for condition in statement.conditions}
        levels = [level for name, level in statement.parts.items() if name in interfaces or level.func == Indicator]
        expressions = [equation.residual for equation in statement.equations] + [If(level, 1, 0) for level in levels]
        return list(dict.fromkeys(switch for expression in expressions for switch in self._switches(expression)))

    def _switches(self, expression: Expr) -> Iterator[Expr]:
        """The expression's switches of space alone, but for any within the level of another."""
        is_switch = self.is_switch(expression)
        if is_switch:
            yield switch_of(expression)
        for part in expression.args[is_switch:]:
            if part.has(If, Floor):
                yield from self._switches(part)

    def is_switch(self, node: Expr) -> bool:
        """Whether this is an `If` or a `Floor` of space alone."""
        if not isinstance(node, If | Floor) or node.args[0].has(Series) or nonlocal_terms(node.args[0]):
            return False
        names = {atom.name for atom in node.args[0].free_symbols} - set(self.statement.parameters)
        return bool(names) and names <= set(self.statement.space)


@lru_cache(maxsize=4)
def materials_of(statement: Statement, mesh: CurvedMesh) -> Materials:
    """The `Materials` of a statement on a mesh, kept so that what it has worked out is reused."""
    return Materials(statement, mesh)

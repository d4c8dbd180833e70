"""Whether an answer keeps every denominator, root and logarithm of a relation in range.

A relation is an equation or a condition. Its inputs are the coordinates, integrals, fields and derivatives in it. A
level is a watched subexpression: a denominator, or what must not be negative. Its `use` is positive where the branch
that holds it is taken.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import sympy
from numpy.typing import NDArray
from sympy import Expr

from pdsl.compiler.audit.answer import Answer
from pdsl.compiler.audit.defect import Defect, near
from pdsl.compiler.audit.nodes import GaussNodes
from pdsl.compiler.enclosure.subterms import denominator, is_low_degree, subterms
from pdsl.fields.base import Floats
from pdsl.kernel.evaluator import Kernel
from pdsl.language.statement import Relation
from pdsl.language.symbols import jet_variables
from pdsl.numerics.roots import bracketed_roots

_CROSSINGS = 16  # of each denominator that are followed; one pole is enough to refuse
_NEAREST = 1e-12  # of the inputs' size: nearer to a removable 0/0 than this, rounding would look like a pole
_STEP_BACK = 1000  # times that distance. A term that is thirty times larger at the nearer place has a pole.
_GROWTH = 30
_MARGIN = 30  # times tol: an error that is tol in the mean may be this much larger in one place


class RangeCheck:
    """Collects the evidence from every set of points at which the relation is evaluated."""

    def __init__(self, answer: Answer, relation: Relation, inputs: Sequence[Expr]) -> None:
        """Compiles `_levels`, which gives each level and its use in turn, with the denominators last."""
        self._answer = answer
        self._relation = relation
        self._inputs = inputs
        self._lenient = replace(answer, tol=_MARGIN * answer.tol)
        self._found: Defect | None = None
        solved = frozenset(jet.symbol for jet in jet_variables(self._relation.residual))
        watched = dict.fromkeys(
            part for part in subterms(self._relation.residual) if not is_low_degree(part.term, solved)
        )
        self._positive = [(level, part.use) for part in watched if (level := _argument_range(part.term)) is not None]
        self._divisors = [(level, part.use) for part in watched if (level := denominator(part.term)) is not None]
        self._divisors = [pair for pair in self._divisors if jet_variables(pair[0]) and pair not in self._positive]
        if self._positive or self._divisors:
            pairs = [part for pair in self._positive + self._divisors for part in pair]
            self._levels = Kernel(answer.statement, pairs, self._inputs)

    def defect(self) -> Defect | None:
        """The first place found at which something is out of range."""
        return self._found

    def on_nodes(self, nodes: GaussNodes) -> None:
        """Looks at the Gauss points of some cells."""
        if self._positive or self._divisors:
            points = {name: nodes.interior(nodes.points[name]).ravel() for name in self._relation.free}
            self.at_points(points, [nodes.interior(nodes.values(item)).ravel() for item in self._inputs])

    def at_points(self, points: Mapping[str, Floats], values: Sequence[Floats]) -> None:
        """Records a defect if a level is out of range at these points. `values` are the inputs there, all flat.

        A root or a logarithm must be out of range even within a generous multiple of tol.
        """
        if self._found or not (self._positive or self._divisors):
            return
        values = np.broadcast_arrays(*values, *points.values())[: len(values)]
        bounds = self._levels.enclose(*self._lenient.within_tol(self._inputs, values, 1.0, {}, 1.0))
        exact = self._levels(*values)
        for row in range(0, len(bounds), 2):
            level = bounds[row]
            in_use = np.broadcast_to(bounds[row + 1].lower > 0, values[0].shape)
            if row < 2 * len(self._positive):
                wrong = np.flatnonzero(in_use & (level.upper < 0))
                what = "takes a root or a logarithm of a number outside its range"
            else:
                wrong = self._poles(row, values, in_use & (exact[row] < 0), in_use & (exact[row] > 0), points)
                what = "has a denominator that passes through zero"
            if len(wrong):
                cells = {name: np.repeat(points[name][wrong, None], 2, axis=1) for name in self._relation.free}
                self._found = Defect(self._relation, np.inf, cells, what + near(cells))

    def _poles(
        self, row: int, values: Sequence[Floats], below: Floats, above: Floats, points: Mapping[str, Floats]
    ) -> NDArray[np.intp]:
        """Points beside which the denominator changes sign and the relation is unbounded, as 0/0 would not be.

        The result indexes the points. `below` and `above` mark the sign of the denominator, which is output `row` of
        `_levels`. Its zero is sought on a straight line of inputs to the nearest point of the other sign.
        """
        if not (below.any() and above.any()):
            return np.empty(0, int)
        free = [points[name] / self._answer.statement.length(name) for name in self._relation.free]
        starts = np.flatnonzero(below if below.sum() < above.sum() else above)
        others = np.flatnonzero(above if below.sum() < above.sum() else below)
        starts = starts[:: 1 + len(starts) // _CROSSINGS]
        ends = others[[np.argmin(sum((part[others] - part[start]) ** 2 for part in free)) for start in starts]]

        def between(share: Floats) -> list[Floats]:
            return [part[starts] + share * (part[ends] - part[starts]) for part in values]

        def is_before(share: Floats) -> NDArray[np.bool_]:
            return np.asarray((self._levels(*between(share))[row] > 0) == above[starts])

        zero = bracketed_roots(is_before, np.zeros(len(starts)), np.ones(len(starts)))
        level = (self._positive + self._divisors)[row // 2][0]
        moving = [part for item, part in zip(self._inputs, values) if level.has(item)]
        sizes = [
            np.maximum(np.abs(part[starts]), np.abs(part[ends])) / np.abs(part[ends] - part[starts]) for part in moving
        ]
        distance = _NEAREST * np.fmin.reduce(sizes)
        terms = Kernel(self._answer.statement, sympy.Add.make_args(self._relation.residual), self._inputs)
        nearer, farther = (sum(map(np.abs, terms(*between(zero - step * distance)))) for step in (1, _STEP_BACK))
        return starts[nearer > _GROWTH * farther]


def _argument_range(node: Expr) -> Expr | None:
    """What must not be negative for this operation to have a real value.

    It is None for an operation that is real for all arguments.
    """
    if isinstance(node, sympy.log) or (node.is_Pow and node.exp.is_number and float(node.exp) % 1):
        return node.args[0]
    if isinstance(node, sympy.asin | sympy.acos | sympy.atanh):
        return 1 - node.args[0] ** 2
    return node.args[0] - 1 if isinstance(node, sympy.acosh) else None

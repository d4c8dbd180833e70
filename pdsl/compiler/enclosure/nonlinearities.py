"""The terms of an expression that could hide a peak between nodes, and a quick way to show that they do not.

A term hides something if, between neighbouring nodes, it goes far outside the range of its values at those nodes. No
error estimate from the nodes would see that. `ResolutionCheck` tests for it by interval arithmetic. The sites are the
nodes at which a discretisation evaluates the expression, and a gap is the change of an input from one to the next.
`If(level, a, b)` is a where its level is positive, and b elsewhere.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.enclosure.subterms import is_low_degree
from pdsl.compiler.enclosure.under_resolution import ResolutionCheck
from pdsl.kernel.evaluator import Array, Kernel
from pdsl.language.statement import Statement
from pdsl.language.symbols import If, jet_variables

_MOST_INPUTS = 3  # of a screen, whose cost grows as a power of them
_MOST_GAPS = 12  # of a screen along each input: a term that needs more is left to the check at the sites
_BOXES_A_SITE = 4  # that a screen may search, beyond which the check at the sites costs less,
_BOXES = (500, 20_000)  # and the least and the most in all
_SHIFTS = np.array([0.0, 0.38, 0.71])  # of a gap; no narrow peak lies on a node of all three grids
_RESERVE = 2.0  # by which a screen's gaps exceed the present ones, so that it serves later steps too


class Nonlinearities:
    """The parts of some expressions that are not polynomials of low degree, with the `check` for their hidden peaks.

    `inputs` are the symbols and integrals that the expressions take. Only those that hold a field count as varying,
    unless `with_data`. `check` and `kernel` take the inputs whose numbers are in `used`. An instance is false if there
    is nothing to check.
    """

    def __init__(
        self, statement: Statement, expressions: Sequence[Expr], inputs: Sequence[Expr], with_data: bool
    ) -> None:
        """Strips the expressions of their polynomial terms and factors, and builds the check for what is left."""
        # Each term that is an input stands as a symbol, so that what is inside it is left alone.
        names = {item: sympy.Dummy(real=True) for item in inputs if not item.is_Symbol}
        shown = {name: item for item, name in names.items()}
        leaves = [names.get(item, item) for item in inputs]
        varying = frozenset(leaf for leaf, item in zip(leaves, inputs) if with_data or jet_variables(item))
        parts = [part for expression in expressions for part in _cores(_cancelled(expression.xreplace(names)), varying)]
        present = set().union(*(part.free_symbols for part in parts))
        self.used = [index for index, leaf in enumerate(leaves) if leaf in present]
        self._arguments = statement, [part.xreplace(shown) for part in parts], [inputs[index] for index in self.used]
        self.check = ResolutionCheck(*self._arguments, with_data)

    @cached_property
    def kernel(self) -> Kernel:
        """The function from the `used` inputs to the values of the nonlinear parts."""
        return Kernel(*self._arguments)

    def __bool__(self) -> bool:
        return bool(self.check)


def _cores(node: Expr, varying: frozenset[Expr]) -> Iterator[Expr]:
    """The parts of an expression that are left without its polynomial terms and factors, which add no narrow peak."""
    if is_low_degree(node, varying):
        return
    others = [part for part in node.args if not is_low_degree(part, varying)]
    if isinstance(node, If) and varying.isdisjoint(node.args[0].free_symbols):
        yield from (If(node.args[0], core, 0) for core in _cores(node.args[1], varying))
        yield from (If(node.args[0], 0, core) for core in _cores(node.args[2], varying))
    elif not (node.is_Add or node.is_Mul) or not others:
        yield node
    elif len(others) == 1:
        yield from _cores(others[0], varying)
    else:
        yield node.func(*others)


def _cancelled(node: Expr) -> Expr:
    """The expression with each sum moved inside an `If` among its terms, if that makes a branch constant.

    Interval arithmetic would not otherwise show where abs(a) + a is zero.
    """
    if not node.has(If):
        return node
    node = node.func(*map(_cancelled, node.args))
    for part in node.args if node.is_Add else ():
        factor, term = part.as_coeff_Mul()
        if isinstance(term, If):
            branches = [node - part + factor * branch for branch in term.args[1:]]
            if any(branch.is_number for branch in branches):
                return If(term.args[0], *branches)
    return node


class Screen:
    """Checks a few evenly spaced values of the inputs in place of all the sites.

    If nothing hides between those, nothing does between sites that lie within their range and closer together.
    """

    def __init__(self, terms: Nonlinearities) -> None:
        self._terms = terms
        self._cleared: np.ndarray | None = None  # for each input: the least value, the greatest, and the widest gap
        self._failures = self._pause = 0  # failed tries in a row, and the calls to skip before the next try

    def clears(self, inputs: Sequence[Array]) -> bool:
        """Whether nothing can hide between the sites, given the inputs' values there. False leaves the question open.

        A range that was cleared once is remembered. After failures it backs off exponentially, to waste little time.
        """
        if len(inputs) > _MOST_INPUTS:
            return False
        least, most, gap = np.array([_extent(np.asarray(part)) for part in inputs]).T
        least, most = least - gap / 2, most + gap / 2  # crests between nodes, and the ends of cells
        if (old := self._cleared) is not None and np.all((old[0] <= least) & (most <= old[1]) & (gap <= old[2])):
            self._failures = self._pause = 0
            return True
        if self._pause:
            self._pause -= 1
            return False
        gap = np.maximum(_RESERVE * gap, (most - least) / _MOST_GAPS)
        least, most = least - gap / 2, most + gap / 2
        boxes = int(np.clip(_BOXES_A_SITE * max(map(np.size, inputs)), *_BOXES))
        is_clear = bool(np.isfinite(gap).all()) and not self._hides(least, most, gap, boxes)
        if is_clear:
            self._cleared = np.array([least, most, gap])
        # For few sites a screen pays only if it serves again, so until then it counts as a failure.
        self._failures = 0 if is_clear and boxes > _BOXES[0] else self._failures + 1
        self._pause = 2**self._failures - 1
        return is_clear

    def _hides(self, least: Array, most: Array, gap: Array, boxes: int) -> bool:
        """Whether a term may peak, or has no value, on a grid of inputs from `least` to `most` in steps of `gap`.

        Those three have an entry for each input. The grid is tried at each of the `_SHIFTS`, with so many `boxes`.
        """
        values, positions = [], dict[int, Array]()
        for axis, (low, high, step) in enumerate(zip(least, most, gap), 1):
            counts = np.arange(np.ceil((high - low) / step) + 2 if step else 1)
            shape = [len(_SHIFTS), *(-1 if other == axis else 1 for other in range(1, len(gap) + 1))]
            values.append((low + step * (counts - _SHIFTS[:, None])).reshape(shape))
            positions |= {axis: counts} if step else {}
        # Beside a node at which a term has no value, the check would find nothing.
        with np.errstate(all="ignore"):
            if not all(np.isfinite(part).all() for part in self._terms.kernel(*values)):
                return True
        return bool(positions) and bool(self._terms.check.hidden(values, positions, most_boxes=boxes).any())


def _extent(values: Array) -> tuple[float, float, float]:
    """The least and the greatest value, and the most by which they change across a box of neighbouring nodes."""
    changes = [np.abs(np.diff(values, axis=axis)).max() for axis, size in enumerate(values.shape) if size > 1]
    return values.min(), values.max(), sum(changes)

"""The smooth pieces of a level function, so that a shape with corners can be treated as several smooth ones.

A level is a function of the coordinates that is positive inside a shape. A switch is an `If`, a `Floor` or a table in
it. Its branch is a number: 1 or 0 for an `If`, the whole part for a `Floor`, and the knot below for a table. A piece is
smooth once its branches are fixed. A template is a piece with symbols for its numbers. A cut is a piece, on given
branches, in one cell. An enclosure is a bound by interval arithmetic. `lower` and `upper` are the corners of cells, as
(cells, coordinates).
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import sympy
from numpy.typing import NDArray
from sympy import Expr

from pdsl.fields.base import Floats
from pdsl.kernel.evaluator import Kernel
from pdsl.language.statement import Statement
from pdsl.language.symbols import Floor, If, Lookup, Minimum, partial, symbol
from pdsl.numerics.bisection import Boxes
from pdsl.numerics.groups import enumerated
from pdsl.numerics.intervals import Interval

Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]

_MOST_BRANCHES = 16  # of one piece in one cell; a cell with more is reported as crowded, and must be halved
_MANY_PIECES = 12  # beyond so many, those that differ only in their numbers share one kernel, as holes do
_SEARCH_CELLS = 256  # of the grid on which the box around each of those pieces' zeros is found


@dataclass(frozen=True)
class CellPieces:
    """Smooth functions that may vanish in cells: a row for each, sorted by `cell`.

    A row is a `piece` on given `branches` of its switches. Where `pinned` is not NaN, the piece is taken at that value
    of the coordinate, which restricts it to a face of the cell.
    """

    cell: Indices
    piece: Indices
    branches: Floats
    pinned: Floats

    def __len__(self) -> int:
        return len(self.cell)

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))

    def inherited(self, parents: Indices) -> Self:
        """The rows for new cells, each of which has those of its parent."""
        first, last = np.searchsorted(self.cell, parents), np.searchsorted(self.cell, parents, side="right")
        child, rank = enumerated(last - first)
        return replace(self[first[child] + rank], cell=child)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """The rows of all the parts, sorted by cell."""
        whole = cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))
        return whole[np.argsort(whole.cell, kind="stable")]


def intervals(lower: Floats, upper: Floats) -> list[Interval]:
    """The interval of each coordinate, over boxes whose corners are given as (boxes, coordinates)."""
    return [Interval(low, high) for low, high in zip(lower.T, upper.T)]


def ends(enclosures: Sequence[Interval], count: int) -> tuple[Floats, Floats]:
    """The bounds of enclosures over so many boxes, with a column for each enclosure. An unknown bound is infinite."""
    lower, upper = np.empty((2, count, len(enclosures)))
    for column, enclosure in enumerate(enclosures):
        lower[:, column] = enclosure.lower
        upper[:, column] = enclosure.upper
    return np.where(np.isnan(lower), -np.inf, lower), np.where(np.isnan(upper), np.inf, upper)


class SmoothPieces:
    """The smooth functions whose zeros hold every place at which one of some levels changes its sign or kinks."""

    def __init__(self, statement: Statement, levels: Sequence[Expr]) -> None:
        """Collects the levels' pieces. `is_switch` flags those that only mark where another one switches."""
        found: dict[Expr, bool] = {}
        for level in levels:
            for expression, is_switch in _pieces_of(level):
                expression = -expression if -expression in found else expression
                found[expression] = is_switch and found.get(expression, True)
        alike: dict[Expr, list[tuple[int, list[float]]]] = {}
        for number, expression in enumerate(found):
            is_shared = len(found) > _MANY_PIECES and not expression.has(If, Floor, Lookup, _Knot)
            template, constants = _template(expression) if is_shared else (expression, [])
            alike.setdefault(template, []).append((number, constants))
        self._pieces = [_Piece(statement, template, dict(members)) for template, members in alike.items()]
        self._kernel_of = np.empty(len(found), np.intp)
        for number, piece in enumerate(self._pieces):
            self._kernel_of[piece.members] = number
        self._width = max((len(piece.switches) for piece in self._pieces), default=0)
        self.is_switch = np.array([*found.values()], dtype=bool)

    def cuts(self, lower: Floats, upper: Floats) -> tuple[CellPieces, Mask]:
        """Each piece on each branch that it may take in each box, and the boxes in which those are too many."""
        parts = []
        crowded = np.zeros(len(lower), dtype=bool)
        for piece in self._pieces:
            if len(piece.members) > 1:
                cell, numbers = piece.members_near(lower, upper)
                branches = np.empty((len(cell), 0))
            else:
                cell, branches, too_many = piece.branches(lower, upper)
                numbers = np.full(len(cell), piece.members[0])
                crowded |= too_many
            padded = np.pad(branches, ((0, 0), (0, self._width - branches.shape[1])))
            parts.append(CellPieces(cell, numbers, padded, np.full(lower[cell].shape, np.nan)))
        return CellPieces.joined(parts), crowded

    def at(self, cuts: CellPieces, points: Floats) -> tuple[Floats, Floats]:
        """Each row's value and gradient at its own point."""
        points = np.where(np.isnan(cuts.pinned), points, cuts.pinned)
        results = np.empty((len(cuts), 1 + points.shape[1]))
        for piece, rows in self._groups(cuts):
            branches = cuts.branches[rows, : len(piece.switches)]
            outputs = piece.kernel(*points[rows].T, *branches.T, *piece.constants(cuts.piece[rows]))
            for column, values in enumerate(outputs):
                results[rows, column] = values
        return results[:, 0], results[:, 1:]

    def enclose(self, cuts: CellPieces, lower: Floats, upper: Floats) -> tuple[Floats, Floats]:
        """Bounds over each row's own box. The first column is for the value, and the others are for the gradient."""
        lower, upper = (np.where(np.isnan(cuts.pinned), end, cuts.pinned) for end in (lower, upper))
        least, most = np.empty((2, len(cuts), 1 + lower.shape[1]))
        for piece, rows in self._groups(cuts):
            branches = cuts.branches[rows, : len(piece.switches)]
            inputs = intervals(lower[rows], upper[rows]) + intervals(branches, branches)
            least[rows], most[rows] = ends(piece.kernel.enclose(*inputs, *piece.constants(cuts.piece[rows])), len(rows))
            least[rows[:, None], piece.flat] = 0.0
            most[rows[:, None], piece.flat] = 0.0
        return least, most

    def _groups(self, cuts: CellPieces) -> Iterator[tuple["_Piece", Indices]]:
        """Each kernel that the rows need, with its rows."""
        kernels = self._kernel_of[cuts.piece]
        return ((self._pieces[number], np.flatnonzero(kernels == number)) for number in np.unique(kernels))


class _Knot(sympy.Function):
    """`_Knot(index, x)`: the knot of a table at or below x."""

    is_number = False


class _Piece:
    """An expression in which each switch is set by a further input, its branch, and not by the coordinates."""

    def __init__(self, statement: Statement, expression: Expr, members: Mapping[int, list[float]]) -> None:
        """Compiles the value and the gradient. `flat` lists those of these outputs that are identically zero.

        `members` has the numbers of the pieces that it stands for, in order, with the constants of each in a template.
        """
        self.members = np.array([*members], np.intp)
        self._constants = np.array([*members.values()])
        self._bounds = np.array([*statement.domain.values()], float)
        self._tables = statement.tables
        self.switches = sorted(expression.atoms(If, Floor, _Knot), key=sympy.default_sort_key)
        names = {term: symbol(f"branch#{number}") for number, term in enumerate(self.switches)}

        def smooth(node: Expr) -> Expr:
            """The node with each switch decided by its branch symbol."""
            if isinstance(node, If):
                return If(names[node], smooth(node.args[1]), smooth(node.args[2]))
            if node in names:
                return names[node]
            return node.func(*map(smooth, node.args)) if node.has(If, Floor, _Knot) else node

        coordinates = [*map(symbol, statement.coordinates)]
        outputs = [smooth(expression), *(partial(smooth(expression), name) for name in coordinates)]
        constants = map(_constant, range(self._constants.shape[1]))
        self.kernel = Kernel(statement, outputs, [*coordinates, *names.values(), *constants])
        self.flat = np.array([column for column, output in enumerate(outputs) if output == 0], dtype=np.intp)
        arguments = [term.args[isinstance(term, _Knot)] for term in self.switches]
        self._arguments = Kernel(statement, arguments, coordinates) if arguments else None

    def constants(self, pieces: Indices) -> Floats:
        """The template's constants for each of these pieces, as (constants, pieces)."""
        return self._constants[self.members.searchsorted(pieces)].T

    def members_near(self, lower: Floats, upper: Floats) -> tuple[Indices, Indices]:
        """The numbers of a box and of a member that may vanish in it, for all such pairs."""
        least, most = self._around_zeros
        may_vanish = np.ones((len(lower), len(self.members)), bool)
        for axis in range(lower.shape[1]):
            may_vanish &= (least[:, axis] <= upper[:, axis, None]) & (lower[:, axis, None] <= most[:, axis])
        cell, member = np.nonzero(may_vanish)
        return cell, self.members[member]

    @cached_property
    def _around_zeros(self) -> tuple[Floats, Floats]:
        """For each member, the corners of a box that holds all its zeros in the domain's box."""
        is_used = ~np.isin(np.arange(len(self._bounds)), self.flat - 1)
        counts = np.where(is_used, max(2, int(_SEARCH_CELLS ** (1 / max(1, is_used.sum())))), 1)
        grid = Boxes.between([np.linspace(a, b, count + 1) for (a, b), count in zip(self._bounds, counts)])
        with np.errstate(all="ignore"):
            value = self.kernel.enclose(*intervals(grid.lower, grid.upper), *self._constants.T[..., None])[0]
        may_vanish = ~((value.lower > 0) | (value.upper < 0))[..., None]
        # A cell on a face of the box stands for the hair beyond it too.
        lower = np.where(grid.lower > self._bounds[:, 0], grid.lower, -np.inf)
        upper = np.where(grid.upper < self._bounds[:, 1], grid.upper, np.inf)
        return np.where(may_vanish, lower, np.inf).min(axis=-2), np.where(may_vanish, upper, -np.inf).max(axis=-2)

    def branches(self, lower: Floats, upper: Floats) -> tuple[Indices, Floats, Mask]:
        """Every choice of branches that a box allows, with that box's number; and the boxes that allow too many."""
        count = len(lower)
        if self._arguments is None:
            return np.arange(count), np.empty((count, 0)), np.zeros(count, dtype=bool)
        least, most = ends(self._arguments.enclose(*intervals(lower, upper)), count)
        first = np.column_stack([self._number(term, end) for term, end in zip(self.switches, least.T)])
        choices = np.column_stack([self._number(term, end) for term, end in zip(self.switches, most.T)]) - first + 1
        crowded = ~(choices.prod(1) <= _MOST_BRANCHES)
        cell, rank = enumerated(np.where(crowded, 0, choices.prod(1)).astype(np.intp))
        branches = np.empty((len(cell), len(self.switches)))
        for column, term in enumerate(self.switches):
            rank, step = np.divmod(rank, choices[cell, column].astype(np.intp))
            branches[:, column] = first[cell, column] + step
            if isinstance(term, _Knot):
                branches[:, column] = self._knots(term)[branches[:, column].astype(np.intp)]
        return cell, branches, crowded

    def _number(self, term: Expr, argument: Floats) -> Floats:
        """Which of its branches a switch takes. The number never falls as the argument rises."""
        if isinstance(term, _Knot):
            return np.maximum(np.searchsorted(self._knots(term), argument, side="right") - 1.0, 0.0)
        return np.floor(argument) if isinstance(term, Floor) else np.where(argument > 0, 1.0, 0.0)

    def _knots(self, term: Expr) -> Floats:
        """The arguments of the table that a `_Knot` refers to."""
        return np.array(self._tables[int(term.args[0])].points)


def _template(expression: Expr) -> tuple[Expr, list[float]]:
    """The expression with a symbol for each float outside an exponent, and the values of those symbols."""
    constants: list[float] = []

    def visit(node: Expr) -> Expr:
        if node.is_Float:
            constants.append(float(node))
            return _constant(len(constants) - 1)
        if node.is_Pow:
            return visit(node.base) ** node.exp
        return node.func(*map(visit, node.args)) if node.args else node

    return visit(expression), constants


def _constant(number: int) -> Expr:
    """The symbol of one of a template's constants. No name of a user's can hold a #."""
    return symbol(f"constant#{number}")


def smooth_pieces(level: Expr) -> list[Expr]:
    """The levels of the single walls that `and` and `or` have joined into this one. They may still hold abs or mod."""
    return list(dict.fromkeys(expression for expression, is_switch in _pieces_of(level) if not is_switch))


def _pieces_of(level: Expr) -> Iterator[tuple[Expr, bool]]:
    """The expressions whose zeros hold those of the level and its kinks, each with whether it only marks a switch."""
    if level.is_Mul and len(level.args) == 2 and level.args[0].is_Number:
        yield from _pieces_of(level.args[1])
    elif isinstance(level, Minimum):
        for part in level.args:
            yield from _pieces_of(part)
    elif isinstance(level, If):
        test, above, below = level.args
        # The least or the greatest of two levels vanishes only where one of them does.
        for part in (above, below) if test in (above - below, below - above) else level.args:
            yield from _pieces_of(part)
    elif not level.is_number:
        yield level, False
        for term in sorted(level.atoms(If, Floor, Lookup), key=sympy.default_sort_key):
            if isinstance(term, Lookup):
                yield term.args[2] - _Knot(term.args[0], term.args[2]), True
            else:
                yield (term.args[0] - term if isinstance(term, Floor) else term.args[0]), True

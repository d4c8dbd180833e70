"""The directions along which a problem's vectors have components, and how values are fitted to their shapes.

Curved coordinates have directions that the domain leaves out. An axisymmetric displacement has no part along theta,
but its gradient does: the hoop strain. So tensors are held along all the directions, and written along those of space.

A `Quantity` is a scalar expression or a `Tensor` of them. Its rank is its number of indices, and an `Index` holds a
position among the directions for each.
"""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

from sympy import Expr, S

from pdsl.language.errors import ProblemError
from pdsl.language.symbols import normal, symbol
from pdsl.language.tensors import Index, Quantity, Tensor, entries_of, rank_of, shape_name

ANGLES = ("theta", "θ")
_RIGHT_HANDED = (("x", "y", "z"), ("r", "theta", "z"), ("r", "θ", "z"))

# These stand for components that have no one meaning. That is a fault only if a line comes to depend on one.
UNSTATED_HOOP = symbol("undefined#hoop")
TURNING_INTEGRAL = symbol("undefined#integral")
_UNDEFINED = {
    UNSTATED_HOOP: "this needs the hoop component of a tensor that was written without one. Build the tensor from "
    "grad, identity and outer or, in cylindrical coordinates, write it with a row and a column for theta too.",
    TURNING_INTEGRAL: "this direction turns with the angle, so a vector cannot be integrated along it. "
    "Take the component first, as in integral(U[r]).",
}


def refuse_undefined(expression: Expr) -> None:
    """Raises ProblemError if the expression depends on a component that has no one meaning."""
    for marker in expression.free_symbols & _UNDEFINED.keys():
        raise ProblemError(_UNDEFINED[marker])


def is_undefined(expression: Expr) -> bool:
    """Whether the expression depends on a component that has no one meaning."""
    return not expression.free_symbols.isdisjoint(_UNDEFINED)


class OrthonormalFrame:
    """The orthonormal basis of a problem. `system` is None where the file does not state it."""

    def __init__(self, space: tuple[str, ...], system: str | None) -> None:
        """Finds the `directions` of the basis, and the `angles` among them, along which the basis turns."""
        self.space = space
        self.system = system
        self.directions = _directions(space, system)
        self.size = len(self.directions)
        is_curved = system in ("cylindrical", "spherical")
        self.angles = tuple(name for name in self.directions if is_curved and name not in ("r", "z"))

    @property
    def orientation(self) -> int:
        """1 if the directions, in their order, are right-handed, and -1 if they are like (y, x) or (r, z, theta)."""
        for standard in _RIGHT_HANDED:
            if set(self.directions) == set(standard[: self.size]):
                positions = [standard.index(name) for name in self.directions]
                return int((-1) ** sum(first > second for first, second in combinations(positions, 2)))
        return 1

    def position(self, name: str) -> int | None:
        """The index of the direction of this name, if there is one."""
        if name in ANGLES and name not in self.directions and self.angles:
            name = self.angles[0]
        return self.directions.index(name) if name in self.directions else None

    def label(self, index: Index) -> tuple[str, ...]:
        """The names of the directions of a component."""
        return tuple(self.directions[position] for position in index)

    def normal(self) -> Tensor:
        """The outward unit normal, as a vector of symbols."""
        return self.stacked([normal(name) for name in self.space])

    def stacked(self, items: Sequence[Quantity]) -> Tensor:
        """What `[a, b]` means: a vector of numbers, or a tensor of rows."""
        along = self._listed_directions(len(items))
        rows = dict(zip(along, self.alike(items, "stand in one list")))
        rank = 1 + rank_of(rows[along[0]])

        def entry(index: Index) -> Expr:
            """Returns one component. Along a direction that the list omits it is zero, but on the diagonal unstated."""
            name = self.directions[index[0]]
            if name in rows:
                return entries_of(rows[name])[index[1:]]
            return UNSTATED_HOOP if rank > 1 and len(set(index)) == 1 else S.Zero

        return Tensor.build(self.size, rank, entry)

    def nested(self, quantity: Quantity, directions: Sequence[str], index: Index = ()) -> Any:
        """The components along these directions, as a tuple of numbers or of rows.

        `index` holds the positions that the recursion has already chosen.
        """
        if len(index) == rank_of(quantity):
            return entries_of(quantity)[index]
        return tuple(self.nested(quantity, directions, (*index, self.directions.index(name))) for name in directions)

    def reshaped(self, quantity: Quantity, rank: int) -> Quantity | None:
        """The quantity with that rank, or None if it cannot serve as such.

        Zero serves for any shape. With one coordinate of space, a number and a vector along it serve for each other.
        """
        if rank_of(quantity) == rank:
            return quantity
        entries = entries_of(quantity)
        if isinstance(quantity, Expr) and quantity.is_Number and quantity.is_zero:
            return Tensor.build(self.size, rank, lambda index: S.Zero)
        if len(self.space) != 1 or (self.size > 1 and max(rank, rank_of(quantity)) > 1):
            return None
        first, *others = entries.values()
        if any(other != 0 for other in others):
            return None
        return Tensor.build(self.size, rank, lambda index: S.Zero if any(index) else first) if rank else first

    def alike(self, quantities: Sequence[Quantity], action: str) -> list[Quantity]:
        """The quantities in one shape. `action` ends the error, as in 'a vector and a number cannot be added'."""
        rank = max(map(rank_of, quantities))
        fitted = []
        for quantity in quantities:
            if (reshaped := self.reshaped(quantity, rank)) is None:
                hint = " Multiply the number by identity." if (rank, rank_of(quantity)) == (2, 0) else ""
                raise ProblemError(f"{shape_name(rank)} and {shape_name(rank_of(quantity))} cannot {action}.{hint}")
            fitted.append(reshaped)
        return fitted

    def _listed_directions(self, count: int) -> tuple[str, ...]:
        """The directions of a list of this length: those of space or, in cylindrical coordinates, theta too."""
        if not self.space:
            raise ProblemError("vectors have their components in space, and this problem has none.")
        choices = [self.space, self.directions] if self.system == "cylindrical" else [self.space]
        for names in choices:
            if len(names) == count:
                return names
        forms = " or ".join(dict.fromkeys(f"({', '.join(names)})" for names in choices))
        raise ProblemError(f"square brackets make a vector, with one component for each of {forms}.")


def _directions(space: tuple[str, ...], system: str | None) -> tuple[str, ...]:
    """The coordinates of space, with the angles that they leave out after r."""
    if system == "spherical":
        return ("r", "theta", "phi")
    if system == "cylindrical" and set(space).isdisjoint(ANGLES):
        after = space.index("r") + 1
        return (*space[:after], "theta", *space[after:])
    return space

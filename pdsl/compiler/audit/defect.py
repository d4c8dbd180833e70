"""What the audit reports of a relation that an answer does not satisfy.

A relation is an equation or a condition. Its free coordinates are those along which it holds.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from pdsl.fields.base import Floats
from pdsl.language.statement import Relation


@dataclass(frozen=True)
class Defect:
    """A relation that the answer fails, with how much and where.

    `cells` gives, for each of the relation's free coordinates, the (cells, 2) ends of the places, worst first.
    """

    relation: Relation
    size: float  # relative, to be compared with tol
    cells: Mapping[str, Floats]
    what: str  # a clause that follows the relation's citation, such as "is not satisfied near x = 2"


def out_of_balance(relation: Relation, size: float, cells: Mapping[str, Floats]) -> Defect:
    """A relation that does not hold, by this relative size."""
    return Defect(relation, size, cells, f"is not satisfied{near(cells)}, by a relative {size:.1e}")


def too_narrow_a_peak(relation: Relation, cells: Mapping[str, Floats]) -> Defect:
    """A relation that cannot be checked, since quadrature cannot follow a peak in it."""
    what = "has a term that peaks over too narrow a range of the solution to be followed"
    return Defect(relation, float("inf"), cells, what)


def near(cells: Mapping[str, Floats]) -> str:
    """Names the first of the places, if they have coordinates."""
    place = ", ".join(f"{name} = {ends[0].mean():.4g}" for name, ends in cells.items())
    return f" near {place}" if place else ""

"""What the audit reports of a relation that an answer does not satisfy."""

from collections.abc import Mapping
from dataclasses import dataclass

from pdsl.fields.base import Floats
from pdsl.language.statement import Relation


@dataclass(frozen=True)
class Defect:
    """`cells` gives, for each of the relation's free coordinates, the (cells, 2) ends of the places, worst first."""

    relation: Relation
    size: float  # relative, to be compared with tol
    cells: Mapping[str, Floats]
    what: str  # a clause that follows the relation's citation, such as "is out of balance by 12%"

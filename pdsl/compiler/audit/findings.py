"""The audit of a whole statement, and what it found.

The audit integrates each relation (equation or condition) at a computed answer. A defect is a relation that fails by
more than the tolerance and the answer's own error explain. Its size is relative, like `tol`.
"""

from dataclasses import dataclass

import numpy as np

from pdsl.compiler.audit.answer import Answer
from pdsl.compiler.audit.balances import RelationBalances
from pdsl.compiler.audit.cells import CellAudit
from pdsl.compiler.audit.defect import Defect
from pdsl.compiler.audit.events import EventAudit
from pdsl.compiler.audit.nodes import GAUSS_POINTS, GaussNodes
from pdsl.compiler.audit.on_mesh import MeshAudit, is_on_mesh
from pdsl.compiler.audit.parts import parts_of
from pdsl.compiler.audit.points import audit_points
from pdsl.compiler.delayed_fields import DelayViews
from pdsl.compiler.domain import domain_of
from pdsl.compiler.evaluation import coordinates_of
from pdsl.compiler.integrals import as_plain_integrals, nesting
from pdsl.fields.grid import GridField
from pdsl.language.statement import Relation
from pdsl.language.symbols import jet_variables, nonlocal_terms

# Nodes for the parts of one relation, and as many again for cutting them. A grid gets as many as it has values.
_FEWEST_NODES = 20_000
_MOST_NODES = 1_500_000
_FEWEST_SPARE_CELLS = 32  # enough to close in on a few places
_NODES_WITH_INTEGRALS = 1500  # where each has an integral of its own
_WORTH_SAYING = 3  # times tol: an audit that is coarser than this says so
_SCATTERED = 4096  # points, where cells would cost too much
_SCATTERED_WITH_INTEGRALS = 6  # where each has a multiple integral of its own


@dataclass(frozen=True)
class Findings:
    """The outcome of an audit, with the numbers of equations and conditions that it checked.

    `defects` are worst first. `noticed` is the smallest defect, in the sense of tol, that could not have passed.
    """

    defects: list[Defect]
    equations: int
    conditions: int
    noticed: float
    events: int = 0

    def summary(self, tol: float) -> str:
        """What was checked, for an answer that passed."""
        held = " and ".join(
            f"{count} {noun}{'s' * (count > 1)}"
            for count, noun in ((self.equations, "equation"), (self.conditions, "condition"))
            if count
        )
        coarser = f", in places only to {self.noticed:.0e}" if self.noticed > _WORTH_SAYING * tol else ""
        events = f", as {'do' if self.events > 1 else 'does'} the event{'s' * (self.events > 1)}" if self.events else ""
        return f"{held} integrated as written, and found to hold{coarser}{events}"


def audit(answer: Answer) -> Findings:
    """Checks every relation of the statement against the answer."""
    views = DelayViews(answer.statement)
    statement = views.statement
    fields, companion = views.fields(answer.fields), views.fields(answer.companion)
    answer = Answer(statement, fields, companion, views.scales(answer.scales), answer.tol, answer.tick)
    shared: dict[tuple[object, ...], GaussNodes] = {}
    with np.errstate(all="ignore"):
        events = EventAudit(answer) if statement.events else None
        relations = [relation for relation in statement.relations if not (events and events.is_superseded(relation))]
        on_mesh = [relation for relation in relations if is_on_mesh(answer, relation)]
        others = [relation for relation in relations if not is_on_mesh(answer, relation)]
        outcomes = [_audited(answer, relation, shared) for relation in others]
        outcomes += [(defect, answer.tol) for defect in (MeshAudit(answer).defects(on_mesh) if on_mesh else ())]
        outcomes += [(defect, answer.tol) for defect in (events.defects() if events else ())]
    defects = sorted((defect for defect, _ in outcomes if defect), key=lambda defect: -defect.size)
    lines = len({id(relation.origin) for relation in statement.conditions})  # `on boundary` makes one for each face
    noticed = max((noticed for _, noticed in outcomes), default=answer.tol)
    return Findings(defects, len(statement.equations), lines, noticed, len(statement.events))


def _audited(
    answer: Answer, relation: Relation, shared: dict[tuple[object, ...], GaussNodes]
) -> tuple[Defect | None, float]:
    """One relation's defect, if it has one, and the smallest that would have been noticed.

    It is integrated over boxes where that is affordable, and otherwise sampled at scattered points. `shared` caches the
    nodes, for relations with the same boxes.

    `GAUSS_POINTS` has an entry for each number of free coordinates that boxes can serve.
    """
    statement = answer.statement
    answer.tick()
    place = domain_of(statement).place(relation)
    # How costly its integrals are: their nesting, plus the coordinates beyond one that their values vary along.
    depth = max(
        (
            nesting(as_plain_integrals(statement, term)) + len(coordinates_of(statement, term)) - 1
            for term in nonlocal_terms(relation.residual)
            if coordinates_of(statement, term)
        ),
        default=0,
    )
    # A file's mesh cannot be cut into boxes.
    is_meshed = statement.mesh is not None and bool(set(statement.space) & set(relation.free))
    if len(relation.free) not in GAUSS_POINTS or depth > 2 or is_meshed:
        count = _SCATTERED_WITH_INTEGRALS if depth > 1 else _SCATTERED
        return audit_points(answer, RelationBalances(statement, relation, with_faces=False), place, count), answer.tol
    grids = [answer.fields[jet.field] for jet in jet_variables(relation.residual)]
    size = max((field.values.size for field in grids if isinstance(field, GridField)), default=0)
    nodes = _NODES_WITH_INTEGRALS if depth else min(max(size, _FEWEST_NODES), _MOST_NODES)
    # Along each axis a cell has its Gauss points and a node on each of two faces.
    cells = nodes // (GAUSS_POINTS[len(relation.free)] + 2) ** len(relation.free)
    parts = parts_of(answer, relation, cells)
    key = (relation.free, tuple(relation.fixed.items()), parts.cells.upper.tobytes())
    first = shared.setdefault(key, GaussNodes(answer, relation.free, relation.fixed, parts.cells))
    return CellAudit(
        answer,
        RelationBalances(statement, relation, with_faces=True),
        place,
        parts,
        first,
        max(cells, _FEWEST_SPARE_CELLS),
    ).run()

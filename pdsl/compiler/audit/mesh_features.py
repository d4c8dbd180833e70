"""What the quadrature of a mesh could miss: narrow features of the data, and narrow peaks in terms of the solution.

This serves the audit, which integrates each relation (equation or condition) over the elements of a mesh; `row` is the
relation's number in `balances`. The data are the terms that hold no unknown field, and a feature is a box on which they
are steep. A `MeshSnapshot` is the computed answer at one instant. A part is a box in an element's reference cube.
"""

from itertools import product

import numpy as np

from pdsl.compiler.audit.mesh_balances import MeshBalances, summed
from pdsl.compiler.audit.mesh_samples import MeshSnapshot, SettledKernel
from pdsl.compiler.enclosure.subterms import balanced_parts
from pdsl.compiler.enclosure.under_resolution import ResolutionCheck
from pdsl.compiler.lengthscales.features import at_its_place, features_of
from pdsl.compiler.levelsets import Mask
from pdsl.fields.base import Floats
from pdsl.language.statement import Relation
from pdsl.language.symbols import JetVariable, expand_derivatives
from pdsl.numerics.bisection import Boxes, bisect
from pdsl.numerics.mesh.quadrature import Elements
from pdsl.numerics.polynomials import gauss

_MOST_PARTS = 30_000  # into which elements are cut around the features of one relation
_PAIRS_AT_ONCE = 2_000_000  # of a part and a feature
_BULGE = 0.1  # of a part's extent: how far a curved one may reach beyond its corners
_GAUSS_POINTS = 4  # along each axis of a part
_FEWEST_SWEPT = 8  # values of an input in one element, since a facet may have only a few points
_OVERSHOOT = 2.0  # times the range that an element's own points show: what lies between them in a resolved term


def unseen_defects(snapshot: MeshSnapshot, balances: MeshBalances, row: int) -> Floats:
    """For each element, the integral of the residual that its usual quadrature misses at steep data.

    The residual is sampled on parts as fine as the features. Only what lies well outside its range at the element's
    usual nodes counts.
    """
    relation = balances.relations[row]
    elements = balances.elements
    parts = _parts_at(elements, *_steep_boxes(snapshot, relation))
    if not len(parts):
        return np.zeros(len(elements))
    kernel = SettledKernel(snapshot.materials, [balances.residual(row)])
    chosen = np.unique(parts.owner)
    least, most = np.full(len(elements), np.inf), np.full(len(elements), -np.inf)
    for rule, owners in snapshot.rules(elements[chosen], 2 * snapshot.order):
        values = kernel.values(snapshot.inputs(kernel.inputs, rule), rule.points.cells)[0]
        np.fmin.at(least, chosen[owners], values)
        np.fmax.at(most, chosen[owners], values)
    nodes, weights = gauss(_GAUSS_POINTS)
    shares = np.array(list(product((nodes + 1) / 2, repeat=elements.dimension)))
    weights = np.prod(list(product(weights / 2, repeat=elements.dimension)), axis=1)
    owners = np.repeat(parts.owner, len(shares))
    rule = elements.at(owners, _within(parts, shares), np.outer(parts.widths.prod(axis=1), weights).ravel())
    values = kernel.values(snapshot.inputs(kernel.inputs, rule), rule.points.cells)
    beyond = np.maximum(values - most[owners], least[owners] - values) - _OVERSHOOT * (most - least)[owners]
    return summed(np.fmax(beyond, 0) * rule.weights, owners, len(elements))[0]


def _steep_boxes(snapshot: MeshSnapshot, relation: Relation) -> tuple[Boxes, Mask]:
    """The boxes of space on which a relation's data are steep at this instant, and the axes along which they are."""
    statement = snapshot.answer.statement
    materials = snapshot.materials
    edges = {name: np.array(statement.domain[name]) for name in relation.free}
    whole = np.array(list(statement.domain.values())).T
    found = [Boxes.of(*whole)[:0]]
    across: list[Mask] = [np.empty((0, len(statement.domain)), bool)]
    data = expand_derivatives(relation.written, statement.fields) if relation.surface else relation.residual
    # A jump that the mesh follows is no feature.
    for form in dict.fromkeys(materials.settled(data, label) for label in materials.labels.tolist()):
        for names, steep in features_of(statement, at_its_place(relation, form), edges):
            columns = [statement.coordinates.index(name) for name in names]
            found.append(Boxes.of(*np.repeat(whole[:, None], len(steep.boxes), axis=1)))
            found[-1].lower[:, columns] = steep.boxes.lower
            found[-1].upper[:, columns] = steep.boxes.upper
            across.append(np.zeros(found[-1].lower.shape, bool))
            across[-1][:, columns] = steep.axes
    boxes = Boxes.joined(found)
    space = np.isin(statement.coordinates, statement.space)
    now = np.array([snapshot.fixed.get(name, np.nan) for name in statement.coordinates])
    is_now = ~((now < boxes.lower) | (boxes.upper < now)).any(axis=1)
    return Boxes.of(boxes.lower[is_now][:, space], boxes.upper[is_now][:, space]), np.concatenate(across)[is_now][
        :, space
    ]


def _parts_at(elements: Elements, steep: Boxes, across: Mask) -> Boxes:
    """Parts of the unit cubes of those elements that are wider than a steep box which they meet, cut until none is."""
    corners = np.array(list(product((0.0, 1.0), repeat=elements.dimension)))

    def is_too_wide(parts: Boxes) -> Mask:
        """Which parts, mapped into space, meet a steep box and are wider than it along a steep axis."""
        places = elements.at(np.repeat(parts.owner, len(corners)), _within(parts, corners)).points.positions
        places = places.reshape(len(parts), len(corners), -1)
        widths = np.ptp(places, axis=1)[:, None]
        lower, upper = places.min(axis=1)[:, None] - _BULGE * widths, places.max(axis=1)[:, None] + _BULGE * widths
        marks = []
        for rows in np.array_split(np.arange(len(parts)), 1 + len(parts) * len(steep) // _PAIRS_AT_ONCE):
            meets = ((lower[rows] <= steep.upper) & (steep.lower <= upper[rows])).all(axis=2)
            marks.append((meets & (across & (widths[rows] > steep.widths)).any(axis=2)).any(axis=1))
        return np.concatenate(marks)

    cubes = Boxes.of(np.zeros((len(elements), elements.dimension)), np.ones((len(elements), elements.dimension)))
    if not across.any() or not elements.dimension:
        return cubes[:0]
    leaves = bisect(cubes[is_too_wide(cubes)], is_too_wide, most=_MOST_PARTS)
    return Boxes.joined([leaves.settled, leaves.narrowest, leaves.abandoned])


def _within(parts: Boxes, shares: Floats) -> Floats:
    """The points at these fractions of each box's sides, box by box, as (boxes * points, axes)."""
    return (parts.lower[:, None] + parts.widths[:, None] * shares).reshape(-1, shares.shape[1])


def hides_a_peak(snapshot: MeshSnapshot, balances: MeshBalances, check: ResolutionCheck) -> Mask:
    """The elements in which a term of the solution peaks too narrowly for as many points as quadrature has there.

    Each input that comes from the solution is swept over its range in the element, while the others are held.
    """
    hidden = np.zeros(len(balances.elements), dtype=bool)
    items = balances.kernel.inputs
    swept = [items.index(item) for item in check.reads if item.is_Symbol and JetVariable.of(item)]
    for _, owners, inputs in balances.samples(snapshot):
        elements, first, counts = np.unique(owners, return_index=True, return_counts=True)
        held = [part[first + counts // 2, None] for part in inputs]
        shares = np.linspace(0, 1, max(counts.max(), _FEWEST_SWEPT))
        for position in swept:
            least, most = np.full(len(hidden), np.inf), np.full(len(hidden), -np.inf)
            np.fmin.at(least, owners, inputs[position])
            np.fmax.at(most, owners, inputs[position])
            line = least[elements, None] + shares * (most - least)[elements, None]
            hidden[elements] |= check.hidden([*held[:position], line, *held[position + 1 :]], {1: shares}).any(axis=1)
    return hidden


def peak_check(snapshot: MeshSnapshot, balances: MeshBalances, row: int) -> ResolutionCheck:
    """The test, by interval enclosures, for peaks in one relation's terms. It is false if none can hide a peak."""
    return ResolutionCheck(snapshot.answer.statement, balanced_parts(balances.terms()[row]), balances.kernel.inputs)

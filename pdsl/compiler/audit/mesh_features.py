"""What the quadrature of a mesh could miss: narrow features of the data, and narrow peaks in terms of the solution.

This serves the audit, which integrates each relation (equation or condition) over the elements of a mesh; `row` is the
relation's number in `balances`. The data are the terms that hold no unknown field, and a feature is a box on which they
are steep. A `MeshSnapshot` is the computed answer over a window of time. A part is a box in an element's reference
cube.
"""

from itertools import product

import numpy as np

from pdsl.compiler.audit.mesh_balances import MeshBalances, summed
from pdsl.compiler.audit.mesh_samples import MeshSnapshot, SettledKernel
from pdsl.compiler.audit.mesh_windows import GAUSS_POINTS
from pdsl.compiler.enclosure.subterms import balanced_parts
from pdsl.compiler.enclosure.under_resolution import ResolutionCheck
from pdsl.compiler.lengthscales.features import at_its_place, features_of
from pdsl.compiler.levelsets import Mask
from pdsl.fields.base import Floats
from pdsl.language.statement import TIME, Relation
from pdsl.language.symbols import JetVariable, expand_derivatives
from pdsl.numerics.bisection import Boxes, bisect
from pdsl.numerics.mesh.quadrature import Elements
from pdsl.numerics.polynomials import gauss

_MOST_PARTS = 30_000  # into which elements are cut around the features of one relation
_PAIRS_AT_ONCE = 2_000_000  # of a part and a feature
_BULGE = 0.1  # of a part's extent: how far a curved one may reach beyond its corners
_POINTS_IN_A_PART = 4  # along each axis
_FEWEST_SWEPT = 8  # values of an input in one element, since a facet may have only a few points
_OVERSHOOT = 2.0  # times the range that an element's own points show: what lies between them in a resolved term


def unseen_defects(snapshot: MeshSnapshot, balances: MeshBalances, row: int) -> Floats:
    """For each element, the most of the residual's integral that its usual quadrature misses, at any steep data.

    Each place at which the data are steep within the window is visited, at a time when they are.
    """
    boxes, across, spans = _steep_boxes(snapshot, balances.relations[row])
    unseen = np.zeros(len(balances.elements))
    while len(spans):
        # Those that have begun when the first ends all share a time.
        is_now = ~(spans[:, 0] >= spans[:, 1].min()) | (spans[:, 0] == spans[:, 1])
        time = (spans[is_now, 0].max() + spans[is_now, 1].min()) / 2
        parts = _parts_at(balances.elements, boxes[is_now], across[is_now])
        unseen = np.maximum(unseen, _unseen_on(snapshot.at(time), balances, row, parts))
        boxes, across, spans = boxes[~is_now], across[~is_now], spans[~is_now]
    return unseen


def _unseen_on(snapshot: MeshSnapshot, balances: MeshBalances, row: int, parts: Boxes) -> Floats:
    """For each element, the integral of the residual over its parts that its usual quadrature misses, at one instant.

    Only what lies well outside the residual's range at the element's usual nodes counts.
    """
    elements = balances.elements
    if not len(parts):
        return np.zeros(len(elements))
    kernel = SettledKernel(snapshot.materials, [balances.residual(row)])
    chosen = np.unique(parts.owner)
    least, most = np.full(len(elements), np.inf), np.full(len(elements), -np.inf)
    for rule, owners in snapshot.rules(elements[chosen], 2 * snapshot.order):
        values = snapshot.values(kernel, rule)[0]
        np.fmin.at(least, chosen[owners], values)
        np.fmax.at(most, chosen[owners], values)
    nodes, weights = gauss(_POINTS_IN_A_PART)
    shares = np.array(list(product((nodes + 1) / 2, repeat=elements.dimension)))
    weights = np.prod(list(product(weights / 2, repeat=elements.dimension)), axis=1)
    owners = np.repeat(parts.owner, len(shares))
    rule = elements.at(owners, _within(parts, shares), np.outer(parts.widths.prod(axis=1), weights).ravel())
    values = snapshot.values(kernel, rule)
    beyond = np.maximum(values - most[owners], least[owners] - values) - _OVERSHOOT * (most - least)[owners]
    return summed(np.fmax(beyond, 0) * rule.weights, owners, len(elements))[0]


def _steep_boxes(snapshot: MeshSnapshot, relation: Relation) -> tuple[Boxes, Mask, Floats]:
    """The distinct boxes of space on which a relation's data are steep within the snapshot's window.

    Each comes with the axes along which they are, and the ends of the longest time for which they are.
    """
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
    window = snapshot.window
    spans = np.tile([window.start, window.end], (len(boxes), 1))
    if TIME in statement.domain:
        column = statement.coordinates.index(TIME)
        spans = np.column_stack(
            [np.fmax(boxes.lower[:, column], window.start), np.fmin(boxes.upper[:, column], window.end)]
        )
    axes = np.concatenate(across)[:, space]
    lengths = spans[:, 1] - spans[:, 0]
    chosen = np.argsort(-lengths)
    chosen = chosen[~(lengths[chosen] < 0) & axes[chosen].any(axis=1)]
    lower, upper = boxes.lower[:, space], boxes.upper[:, space]
    chosen = chosen[np.unique(np.hstack([lower, upper, axes])[chosen], axis=0, return_index=True)[1]]
    return Boxes.of(lower[chosen], upper[chosen]), axes[chosen], spans[chosen]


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

    Each input that comes from the solution is swept over its range in the element, while the others are held. The
    range is that of the whole window, and where that hides something, of each interval of time in it.
    """
    hidden = np.zeros(len(balances.elements), dtype=bool)
    items = balances.kernel.inputs
    swept = [items.index(item) for item in check.reads if item.is_Symbol and JetVariable.of(item)]
    for _, owners, inputs in balances.samples(snapshot):
        starts = np.flatnonzero(np.diff(owners, prepend=-1))
        counts = np.diff(starts, append=len(owners))
        shares = np.linspace(0, 1, max(counts.max(), _FEWEST_SWEPT))
        held = [np.atleast_2d(part)[:, starts + counts // 2] for part in inputs]  # each as (times, elements)
        for position in swept:
            least, most = (
                bound.reduceat(np.atleast_2d(inputs[position]), starts, axis=1) for bound in (np.fmin, np.fmax)
            )
            is_hidden = np.ones(len(starts), bool)
            # The others may switch the term on, so they are held at each interval's values if they vary in time.
            is_alone = all(len(held[items.index(item)]) == 1 for item in check.reads if item != items[position])
            for length in dict.fromkeys([len(least), GAUSS_POINTS] if is_alone else [GAUSS_POINTS]):
                firsts = np.arange(0, max(len(least) - 1, 1), length)
                # Each range reaches the first time of the next, so that together they leave no gap.
                nexts = np.minimum(firsts + length, len(least) - 1)
                lower = np.fmin(np.fmin.reduceat(least, firsts), least[nexts])[:, is_hidden, None]
                upper = np.fmax(np.fmax.reduceat(most, firsts), most[nexts])[:, is_hidden, None]
                values = [(part[firsts] if len(part) > 1 else part)[:, is_hidden, None] for part in held]
                values[position] = lower + shares * (upper - lower)
                is_hidden[is_hidden] = check.hidden(values, {2: shares}).any(axis=(0, 2))
                if not is_hidden.any():
                    break
            hidden[owners[starts[is_hidden]]] = True
    return hidden


def peak_check(snapshot: MeshSnapshot, balances: MeshBalances, row: int) -> ResolutionCheck:
    """The test, by interval enclosures, for peaks in one relation's terms. It is false if none can hide a peak."""
    return ResolutionCheck(snapshot.answer.statement, balanced_parts(balances.terms()[row]), balances.kernel.inputs)

"""Two conditions must not give the same quantity different values over the same place.

A jet variable is the symbol for a field or one of its derivatives, such as u or u_xx. A relation's place is where it
holds: its `fixed` coordinates and any `surface`, narrowed by `where`, an expression that is 1 or 0. It holds over
its `free` coordinates. A `Point` maps the names of coordinates and parameters to numbers. A condition's data are its
terms that hold no field. `factor_of` is the derivative of a residual by a jet variable, and `coefficient` evaluates
that at a point.
"""

from collections import defaultdict
from functools import cached_property
from itertools import combinations

from pdsl.language.coefficients import coefficient, factor_of, in_some_state
from pdsl.language.enclosures import exceeds
from pdsl.language.errors import ProblemError
from pdsl.language.mesh_points import FacetPoints
from pdsl.language.numeric import Point
from pdsl.language.printing import place_text
from pdsl.language.probing import box_points, examples, holding_points
from pdsl.language.statement import Relation, Statement
from pdsl.language.symbols import JetVariable, jet_variables, nonlocal_terms

_RELATIVE = 1e-9  # data that agree this well are one value, spelt in two ways
_ABSOLUTE = 1e-14  # sin(pi) is not quite zero
_SAMPLES = 3  # points of the box that give the data's size, and of a mesh at which data are compared


class _LinearCondition:
    """A condition that is linear in its jet variables, as numbers."""

    def __init__(self, statement: Statement, condition: Relation) -> None:
        """Sets up `holds`, which is nonzero at the points that the condition's `where` keeps."""
        self._statement = statement
        self.condition = condition
        self.holds = in_some_state(statement, condition.where)
        self._at_rest = {jet.symbol.name: 0.0 for jet in jet_variables(condition.residual)}

    @cached_property
    def points(self) -> list[Point]:
        """Sample points at which the condition holds."""
        return holding_points(self._statement, self.condition)

    def coefficients(self, point: Point) -> list[float]:
        """The coefficient of each of the condition's jet variables at a point."""
        return [
            coefficient(self._statement, self.condition, jet)(point) for jet in jet_variables(self.condition.residual)
        ]

    def data(self, point: Point) -> tuple[float, float]:
        """The part with no field in it, and its size over the box, by which rounding is judged."""
        residual = in_some_state(self._statement, self.condition.residual)
        values = [residual({**place, **self._at_rest}) for place in (point, *box_points(self._statement, {}, _SAMPLES))]
        return values[0], max(map(abs, values))

    def has_data_above(self, size: float) -> bool:
        """Whether the part with no field in it is that large somewhere, if only in a narrow peak."""
        return exceeds(self._statement, self.condition.residual, size, self._at_rest)


def check_contradictions(statement: Statement) -> None:
    """Compares each two linear conditions on the same jet variables, at points where both hold."""
    alike: dict[tuple[JetVariable, ...], list[_LinearCondition]] = defaultdict(list)
    for condition in statement.conditions:
        used = tuple(jet_variables(condition.residual))
        if not nonlocal_terms(condition.residual) and not any(jet_variables(factor_of(condition, jet)) for jet in used):
            alike[used].append(_LinearCondition(statement, condition))
    for group in alike.values():
        for one, other in combinations(group, 2):
            for point in _shared_points(statement, one, other):
                if _disagree(one, other, point):
                    raise _contradiction(statement, one.condition, other.condition, point)


def _shared_points(statement: Statement, one: _LinearCondition, other: _LinearCondition) -> list[Point]:
    """Returns sample points at which both conditions hold.

    Places that only meet at a corner may disagree, so there are none unless one place lies within the other.

    `statement.level` is None for a surface that is made of a mesh's facets. `examples` searches a place for points at
    which given expressions are positive, and so finds an overlap that the samples miss.
    """
    surfaces = [one.condition.surface, other.condition.surface]
    if statement.mesh is not None and all(surface and statement.level(surface) is None for surface in surfaces):
        return _shared_on_mesh(statement, one.condition, other.condition)
    if surfaces[0] != surfaces[1]:
        return []
    pairs = [(a, b) for a, b in ((one, other), (other, one)) if a.condition.fixed.items() <= b.condition.fixed.items()]
    points = [point for wide, narrow in pairs for point in narrow.points if wide.holds(point)]
    if pairs and not points:
        narrow = pairs[0][1].condition
        found = examples(statement, narrow.fixed, narrow.surface, [one.condition.where, other.condition.where])
        return [point for point in found if one.holds(point) and other.holds(point)]
    return points


def _shared_on_mesh(statement: Statement, one: Relation, other: Relation) -> list[Point]:
    """Returns sample points of the mesh's facets on which both conditions hold.

    A mesh's surfaces may overlap each other, and the whole boundary.
    """
    assert one.surface is not None and other.surface is not None
    if any(other.fixed.get(name, at) != at for name, at in one.fixed.items()):
        return []
    facets = FacetPoints(statement, one.surface, {**one.fixed, **other.fixed})
    return facets.some(facets.on(other.surface) & facets.where([one.where, other.where]), _SAMPLES)


def _disagree(one: _LinearCondition, other: _LinearCondition, point: Point) -> bool:
    """Whether the left sides are proportional at a point, and the data differ by more than rounding."""
    pairs = list(zip(one.coefficients(point), other.coefficients(point)))
    # Each line is divided by its own coefficient in this pair.
    scale, other_scale = max(pairs, key=lambda pair: abs(pair[0]))
    if not scale or not other_scale:
        return False
    if not all(abs(ours / scale - theirs / other_scale) <= _RELATIVE * abs(ours / scale) for ours, theirs in pairs):
        return False
    datum, size = one.data(point)
    other_datum, other_size = other.data(point)
    gap = abs(datum / scale - other_datum / other_scale)
    if not gap > _RELATIVE * max(size / abs(scale), other_size / abs(other_scale)) + _ABSOLUTE:
        return False
    # Beside data this large, the gap would be rounding.
    large = gap / _RELATIVE
    return not (one.has_data_above(abs(scale) * large) or other.has_data_above(abs(other_scale) * large))


def _contradiction(statement: Statement, earlier: Relation, later: Relation, point: Point) -> ProblemError:
    """The error that cites both lines, and the place."""
    narrowed = earlier.where != 1 or later.where != 1 or later.surface
    names = {*earlier.fixed, *later.fixed, *(later.free if narrowed else ())}
    place = place_text({name: point[name] for name in statement.coordinates if name in names}, statement)
    return ProblemError(
        f"this contradicts {earlier.origin.cite()}{place and ' at '}{place}. "
        "No condition overrides another: remove one, or keep them apart with 'where'.",
        later.origin,
    )

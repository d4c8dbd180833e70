"""What the equations and conditions leave open: the level of a field, or a rigid motion of a body.

The level of a field is its additive constant, while `statement.level` gives a surface's level-set function. A line,
or relation, is an equation or a condition, and it restrains a motion if adding that motion changes its residual. A
jet variable is the symbol for a field or one of its derivatives, such as u or u_xx. Its `at` lists the coordinates
at which it is pinned, as in u(0, t). A `Point` maps the names of coordinates and parameters to numbers. `factor_of`
is the derivative of a residual by a jet variable, and `coefficient` evaluates that at a point.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from pdsl.language.checks.counts import whole_file
from pdsl.language.coefficients import coefficient, factor_of
from pdsl.language.errors import ProblemError
from pdsl.language.frame import ANGLES
from pdsl.language.mesh_points import FacetPoints
from pdsl.language.numeric import Point
from pdsl.language.printing import to_text
from pdsl.language.probing import domain_points, holding_points, inside
from pdsl.language.statement import Relation, Statement
from pdsl.language.symbols import Floor, If, JetVariable, Lookup, Minimum, jet_variables, nonlocal_terms, normal

_ROUNDING = 1e-12  # of the terms that make up a restraint: one that is smaller has cancelled
_ENOUGH_POINTS = 4  # a rigid motion that a smooth piece of surface allows at this many, it allows all over
_FACETS = 12  # drawn from a mesh's surface; with fewer in all, a patch may lie between them
_FEWEST_DIGITS = 3  # of a suggested point
_MOST_DIGITS = 17  # which give any float64 again


def check_levels(statement: Statement) -> None:
    """Raises ProblemError for a field that is fixed only up to a constant.

    That is one which no condition mentions, and which the equations only differentiate.
    """
    for field in (field for field in statement.fields if not statement.conditions_of[field]):
        used = [jet for equation in statement.equations_of[field] for jet in jet_variables(equation.residual)]
        own = [jet for jet in used if jet.field == field]
        if own and all(jet.derivative for jet in own):
            place = _some_point(statement, {name for jet in own for name in jet.derivative})
            value = JetVariable(statement.whole_field(field)).symbol
            raise ProblemError(
                f"only derivatives of {field} appear, so it is fixed only up to a constant. Give its value at one "
                f"point, with a line such as: {to_text(value, statement, place)} = 0",
                whole_file(statement),
            )


def _some_point(statement: Statement, names: set[str]) -> Mapping[str, float]:
    """Values of these coordinates, as short as they can be, at a point of the domain."""
    if not statement.is_box and (points := domain_points(statement, {}, 1)):
        for digits in range(_FEWEST_DIGITS, _MOST_DIGITS + 1):
            place = {name: float(f"{points[0][name]:.{digits}g}") for name in names}
            in_box = all(statement.domain[name][0] <= at <= statement.domain[name][1] for name, at in place.items())
            if in_box and inside(statement, [{**points[0], **place}]):
                return place
    return {name: statement.domain[name][0] for name in names}


@dataclass(frozen=True)
class _RigidMotion:
    """A displacement `shift + gradient @ (position - centre)`, of about 1 across the domain."""

    description: str
    shift: NDArray[np.float64]
    gradient: NDArray[np.float64]


def check_rigid_motions(statement: Statement) -> None:
    """Raises ProblemError if a rigid motion can be added to a vector of fields without changing any line."""
    for fields in _vectors_of_fields(statement):
        motions = list(_rigid_motions(statement))
        free = _Restraints(statement, fields, motions).free_motions()
        if free:
            raise ProblemError(
                f"the body is free to move: no condition keeps ({', '.join(fields)}) from {', or from '.join(free)}. "
                "Fix the displacement on a surface, on a plane of symmetry, or at enough points.",
                whole_file(statement),
            )


def _vectors_of_fields(statement: Statement) -> list[tuple[str, ...]]:
    """The defined vectors whose components are different fields. Failing that, the fields of a plain solid."""
    space = statement.space
    if len(space) not in (2, 3) or (statement.system != "cartesian" and not set(space).isdisjoint(ANGLES)):
        return []
    plain = {JetVariable(field).symbol: field for field, own in statement.fields.items() if set(space) <= set(own)}
    vectors = [
        tuple(plain[part] for part in vector) for vector in statement.tensors.values() if set(vector) <= set(plain)
    ]
    vectors = [vector for vector in dict.fromkeys(vectors) if len(set(vector)) == len(space)]
    used = [jet for equation in statement.equations for jet in jet_variables(equation.residual)]
    mixed = {jet.field for jet in used if len(set(jet.derivative) & set(space)) > 1}
    if not vectors and len(mixed) == len(space):  # only the equations of elasticity couple their fields so
        return [tuple(field for field in statement.fields if field in mixed)]
    return vectors


def _rigid_motions(statement: Statement) -> Iterator[_RigidMotion]:
    """Yields a basis of the rigid motions that the coordinates allow.

    A body of revolution can only slide along its axis.
    """
    space = statement.space
    unit = np.eye(len(space))
    for axis, name in enumerate(space):
        if statement.system == "cartesian" or name == "z":
            yield _RigidMotion(f"sliding along {name}", unit[axis], 0 * unit)
    size = max(map(statement.length, space))
    for first, second in combinations(range(len(space)), 2) if statement.system == "cartesian" else ():
        if {space[first], space[second]}.isdisjoint(statement.periodic):
            spin = (np.outer(unit[second], unit[first]) - np.outer(unit[first], unit[second])) / size
            yield _RigidMotion(f"turning in the plane of {space[first]} and {space[second]}", 0 * unit[0], spin)


class _Restraints:
    """How much each line changes, at points where it holds, when a rigid motion is added to a vector of fields."""

    def __init__(self, statement: Statement, fields: tuple[str, ...], motions: list[_RigidMotion]) -> None:
        """Takes the fields that are the displacement's components, in the order of space, and the motions to try."""
        self._statement = statement
        self._fields = fields
        self._motions = motions
        self._centre = np.array([sum(statement.domain[name]) / 2 for name in statement.space])

    def free_motions(self) -> list[str]:
        """Descriptions of the motions that change no line. There are none if that cannot be established."""
        count = len(self._motions)
        rows = [np.zeros(count)] * count
        is_certain = True
        for relation in self._statement.conditions + self._statement.equations:
            variables = [jet for jet in jet_variables(relation.residual) if jet.field in self._fields]
            if not variables:
                continue
            # Inertia and damping hold a body, and so may a mean value or a tie between two places.
            if nonlocal_terms(relation.residual) or any(map(self._is_beyond_a_point, variables)):
                return []
            changing = [jet for jet in variables if len(jet.derivative) < 2]
            points = self._points(relation) if changing else []
            is_certain &= self._is_represented(relation, changing, points)
            rows += self._changes(relation, changing, points)
            if not np.isfinite(rows).all() or np.linalg.matrix_rank(rows, tol=_ROUNDING) == count:
                return []
        return self._descriptions(np.array(rows)) if is_certain else []

    def _is_beyond_a_point(self, jet: JetVariable) -> bool:
        """Whether the jet variable is pinned at another place, or is differentiated by time."""
        return bool(jet.at) or not set(jet.derivative) <= set(self._statement.space)

    def _points(self, relation: Relation) -> list[Point]:
        """Points at which a relation holds. On a mesh, they include those at which the normal is most unusual."""
        statement = self._statement
        if relation.surface is None or statement.level(relation.surface) is not None:
            return holding_points(statement, relation)
        facets = FacetPoints(statement, relation.surface, relation.fixed)
        holds = facets.where([relation.where])
        return facets.some(holds, _FACETS) + facets.some(_extreme_facets(statement, facets, holds), len(facets))

    def _is_represented(self, relation: Relation, variables: list[JetVariable], points: list[Point]) -> bool:
        """Whether the points show all that a line restrains. They may miss a small spring, patch or hole.

        An `If`, a `Floor` or a table's `Lookup` in a coefficient or in the surface may hide such a piece.
        """
        statement = self._statement
        values = [jet for jet in variables if not jet.derivative]
        if not values:
            return True
        level = statement.level(relation.surface) if relation.surface else None
        pieces = [factor_of(relation, jet) for jet in values] + ([] if level is None else [level])
        if any(piece.has(If, Floor, Lookup, Minimum) for piece in pieces):
            return False
        extends = any(name in statement.space for name in relation.free)
        return len(points) >= (_ENOUGH_POINTS if extends else 1)

    def _changes(
        self, relation: Relation, variables: list[JetVariable], points: list[Point]
    ) -> list[NDArray[np.float64]]:
        """Returns a row for each point, with the change of the relation's residual under each motion.

        Changes that are only rounding are set to zero, and each row is scaled to a largest entry of 1.
        """
        factors = [coefficient(self._statement, relation, jet) for jet in variables]
        rows = []
        for point in points:
            terms = np.array([factor(point) * self._values(jet, point) for jet, factor in zip(variables, factors)])
            changes = terms.sum(axis=0)
            changes[np.abs(changes) <= _ROUNDING * np.abs(terms).sum(axis=0)] = 0
            rows.append(changes / (np.abs(changes).max() or 1))
        return rows

    def _values(self, jet: JetVariable, point: Point) -> NDArray[np.float64]:
        """A field's value or first derivative in each motion."""
        space = self._statement.space
        component = self._fields.index(jet.field)
        if jet.derivative:
            return np.array([motion.gradient[component, space.index(jet.derivative[0])] for motion in self._motions])
        offset = np.array([point[name] for name in space]) - self._centre
        return np.array([motion.shift[component] + motion.gradient[component] @ offset for motion in self._motions])

    def _descriptions(self, rows: NDArray[np.float64]) -> list[str]:
        """The motions that add nothing to the rank of those before them. So a turn may be about any point.

        `rows` has a row for each restraint and a column for each motion.
        """
        ranks = [0, *(np.linalg.matrix_rank(rows[:, : k + 1], tol=_ROUNDING) for k in range(len(self._motions)))]
        return [motion.description for k, motion in enumerate(self._motions) if ranks[k + 1] == ranks[k]]


def _extreme_facets(statement: Statement, facets: FacetPoints, holds: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Flags a few of the facets in `holds` whose normals and moments span those of all the others.

    They are chosen by pivoted QR, so that no small facet which stops a motion is missed.
    """
    import scipy.linalg

    chosen = np.zeros(len(facets), dtype=bool)
    if holds.any():
        positions = [facets.columns[name] - sum(statement.domain[name]) / 2 for name in statement.space]
        normals = [facets.columns[normal(name).name] for name in statement.space]
        size = max(map(statement.length, statement.space))
        moments = np.array([*normals, *(arm / size * component for arm in positions for component in normals)])
        pivots = scipy.linalg.qr(moments[:, holds], mode="r", pivoting=True)[1][: len(moments)]
        chosen[np.flatnonzero(holds)[pivots]] = True
    return chosen

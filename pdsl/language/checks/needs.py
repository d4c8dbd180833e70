"""How many conditions a system provably needs along a coordinate. Where theory is unsure, the answer is the lower.

The count is that of the constants of integration: the degree of the determinant of the system's symbol. Diffusion and
waves need half of theirs at each end, and transport needs its own at the inflow. A singular end needs fewer.

A jet variable is the symbol for a field or one of its derivatives, such as u or u_xx. A `Point` maps the names of
coordinates and parameters to numbers. A face is where the coordinate is at an end of its interval, and a line runs
along the coordinate between its two faces. A leading term holds its field's highest derivative along the coordinate.
A term is two-sided if it is diffusion or a wave, and so needs conditions at both ends. Coefficients that depend on
the fields are evaluated at generic made-up values of them.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

from sympy import Expr, S

from pdsl.language.characteristics import flows_in, transport_speed
from pdsl.language.checks.direction import marching_directions
from pdsl.language.coefficients import factor_of, in_some_state, some_state
from pdsl.language.enclosures import search, vanishes
from pdsl.language.numeric import Evaluator, Point
from pdsl.language.probing import approach, box_points, domain_points, near
from pdsl.language.statement import TIME, Relation, Statement
from pdsl.language.symbols import If, JetVariable, jet_variables, symbol

_SAMPLES = 8  # points of the domain at which the signs and sizes of coefficients are compared
_LARGEST_DETERMINANT = 8  # fields; the exact arithmetic of more would hold up loading
_DOUBLINGS = 400  # a derivative of 2^400 outweighs any coefficient, so a determinant grows by its leading power alone
_DEPTHS = (1e-8, 0.13, 0.41)  # fractions of a line, from each end, that are unlikely to be zeros of a coefficient
_DEGENERATE = 1e-6  # a coefficient this small on a surface, beside its typical size, may need no condition there

# A coefficient is taken at two fractions of the box from an end. If it halves between them it vanishes at that end,
# and if it grows a thousandfold it is unbounded. A smooth one does neither.
_FAR = 1e-4
_CLOSE = 1e-12
_VANISHING = 0.5
_UNBOUNDED = 1000


@dataclass(frozen=True)
class LinearisedTerm:
    """A jet variable in the equation numbered `row`, with its coefficient."""

    row: int
    jet: JetVariable
    factor: Expr
    coefficient: Evaluator  # the factor's value
    depends_on_fields: bool


class CoupledFields:
    """The fields that share their coordinates, with the terms of as many equations over those coordinates."""

    def __init__(self, statement: Statement, fields: list[str], equations: list[Relation]) -> None:
        """Linearises the equations into `terms`, and picks the sample `points` at which coefficients are compared."""
        self.statement = statement
        self.fields = fields
        self.equations = equations
        self.coordinates = tuple(name for name in statement.fields[fields[0]] if name not in statement.family)
        self.points = domain_points(statement, {}, _SAMPLES) or box_points(statement, {}, _SAMPLES)
        self._of_field: dict[str, list[LinearisedTerm]] = {field: [] for field in fields}
        self.rows = [list(self._terms_of(row, equation)) for row, equation in enumerate(equations)]
        self.terms = [term for row in self.rows for term in row]
        for term in self.terms:
            self._of_field[term.jet.field].append(term)

    def holds(self, field: str) -> bool:
        """Whether this is one of the fields."""
        return field in self._of_field

    def of(self, field: str, row: int | None = None) -> list[LinearisedTerm]:
        """The terms of a field, in one equation or in all."""
        return self._of_field[field] if row is None else [term for term in self.rows[row] if term.jet.field == field]

    def _terms_of(self, row: int, equation: Relation) -> Iterator[LinearisedTerm]:
        """The terms whose coefficients are not provably zero."""
        for jet in jet_variables(equation.residual):
            if not self.holds(jet.field) or jet.at:
                continue
            factor = factor_of(equation, jet)
            coefficient = in_some_state(self.statement, factor)
            is_seen = any(coefficient(point) != 0 for point in self.points)
            if is_seen or not vanishes(self.statement.with_parameters_of(factor), factor, {}):
                yield LinearisedTerm(row, jet, factor, coefficient, bool(jet_variables(factor)))


def coupled_fields(statement: Statement) -> Iterator[CoupledFields]:
    """Each group of fields with the same coordinates, if it has an equation for each."""
    for own in dict.fromkeys(statement.fields.values()):
        fields = [name for name, coordinates in statement.fields.items() if coordinates == own]
        equations = [equation for equation in statement.equations if equation.free == own]
        if len(equations) == len(fields):
            yield CoupledFields(statement, fields, equations)


class ConditionCount:
    """What coupled fields need along one coordinate.

    `orders` has each field's highest derivative along it, and `degree` is the number of constants of integration.
    """

    def __init__(self, system: CoupledFields, name: str) -> None:
        """Finds the orders and the leading terms along the coordinate `name`."""
        self._system = system
        self._statement = system.statement
        self._name = name
        self.orders = dict.fromkeys(system.fields, 0)
        for term in system.terms:
            self.orders[term.jet.field] = max(self.orders[term.jet.field], term.jet.order(name))
        self._leading = [term for term in system.terms if term.jet.order(name) == self.orders[term.jet.field]]
        self.degree = self._count_constants()
        self._highest = [term for term in self._leading if term.jet.order(name)]
        self._two_sided = [term for term in self._highest if self._is_two_sided(term)]

    def lacks(self, point: Point, given: int) -> bool:
        """Whether more conditions than are given are needed along the line through a point."""
        return given < self._in_all(point, proved=False) and given < self._in_all(point, proved=True)

    def at_face(self, point: Point) -> list[str]:
        """A field's name for each condition that it needs at this point of a face."""
        regular = [term for term in self._two_sided_at(point) if not self._is_singular(term, point)]
        return (self._halves(regular) + self._inflowing(point))[: self.degree]

    def at_surface(self, point: Point) -> list[str]:
        """A field's name for each condition that it needs at this point of a region's or a mesh's boundary."""

        def is_regular(term: LinearisedTerm) -> bool:
            typical = max(abs(term.coefficient(place)) for place in self._system.points)
            return abs(term.coefficient(point)) > _DEGENERATE * typical

        return self._halves(list(filter(is_regular, self._two_sided_at(point))))

    def is_singular(self, end: Point) -> bool:
        """Whether a leading coefficient vanishes at this point of a face, or is outgrown there by an unbounded one."""
        return any(self._is_singular(term, end) for term in self._highest)

    def may_flow_out(self, field: str, point: Point, on_surface: bool) -> bool:
        """Whether a flow that carries the field, or whose velocity it is, may leave at this point of the boundary.

        It only chooses the advice in an error. `on_surface` says that the point is on a region's or a mesh's boundary
        and not on a face, so that the outward direction is not known.
        """
        if self._name not in self._statement.space or self.orders[field] != 2:
            return False
        terms = self._system.of(field)
        second_order = {term.row for term in self._system.terms if len(term.jet.derivative) > 1}
        if any(term.jet.derivative and term.row not in second_order for term in terms):  # as in div(u) = 0
            return True
        outward = 1 if point[self._name] == self._statement.domain[self._name][1] else -1
        uniform = {**point, **{term.jet.symbol.name: 0.0 for term in terms if term.jet.derivative}}
        for drift in (term for term in terms if term.jet.derivative == (self._name,)):
            for diffusion in (term for term in self._highest if (term.row, term.jet.field) == (drift.row, field)):
                speed = -outward * drift.coefficient(uniform) * diffusion.coefficient(point)
                if speed > 0 or (speed < 0 and (drift.depends_on_fields or on_surface)):
                    return True
        return False

    def _in_all(self, point: Point, proved: bool) -> int:
        """The conditions needed along the line through a point.

        A leading coefficient that passes zero may spare its field all of them. Samples miss zeros, and so give an
        upper bound. It is `proved` by ruling out the zeros between them, which takes longer.
        """
        ends = [{**point, self._name: end} for end in self._statement.domain[self._name]]
        lower_half, upper_half = ([near(self._statement, end, self._name, depth) for depth in _DEPTHS] for end in ends)
        is_transported = self._name != TIME and len(self._system.coordinates) > 1
        waived: dict[str, int] = {}
        for term in self._highest:
            order = term.jet.order(self._name)
            values = [term.coefficient(place) for place in lower_half + upper_half]
            may_turn = (
                min(values) <= 0 <= max(values)
                or (is_transported and order % 2 and term.depends_on_fields)
                or (proved and self._may_vanish(term, lower_half[0], upper_half[0]))
            )
            singular_ends = sum(self._is_singular(term, end) for end in ends)
            spared = order if may_turn else min(order, singular_ends * math.ceil(order / 2))
            waived[term.jet.field] = max(spared, waived.get(term.jet.field, 0))
        return self.degree - sum(waived.values())

    def _may_vanish(self, term: LinearisedTerm, first: Point, last: Point) -> bool:
        """Whether a zero of the coefficient cannot be ruled out between two points of a line.

        `search` tries to prove, by interval arithmetic, that no point makes all the given expressions positive.
        """
        along = symbol(self._name)
        given = {name: value for name, value in first.items() if name != self._name} | some_state(term.factor)
        loses_sign = If(term.factor if term.coefficient(first) > 0 else -term.factor, S.Zero, S.One)
        between = [along - first[self._name], last[self._name] - along]
        return not search(self._statement, [loses_sign, *between], given).is_empty

    def _two_sided_at(self, point: Point) -> list[LinearisedTerm]:
        """The terms that need conditions at both ends, less those whose equation is hyperbolic in space here."""
        return [term for term in self._two_sided if not self._is_opposed(term, [point])]

    def _halves(self, terms: list[LinearisedTerm]) -> list[str]:
        """Each of the terms' fields, once for every two orders that it has."""
        fields = dict.fromkeys(term.jet.field for term in terms)
        return [field for field in fields for _ in range(self.orders[field] // 2)][: self.degree // 2]

    def _inflowing(self, point: Point) -> list[str]:
        """The fields that a known speed carries in at this point of a face.

        `marching_directions` are those in time (1 is forward) in which the field is integrated from its data.
        """
        fields = []
        for term in self._highest:
            field = term.jet.field
            derivatives = [other for other in self._system.rows[term.row] if other.jet.derivative]
            rates = [other for other in derivatives if other.jet == JetVariable(field, (TIME,))]
            is_transport = all(other.jet.field == field and len(other.jet.derivative) == 1 for other in derivatives)
            directions = marching_directions(self._statement, field) if rates and is_transport else ()
            if len(directions) == 1 and not (term.depends_on_fields or rates[0].depends_on_fields):
                speed = transport_speed(term.factor, rates[0].factor, directions[0])
                enters = flows_in(self._statement, speed, self._name, point[self._name], point)
                if enters and not self._is_singular(term, point):
                    fields.append(field)
        return fields

    def _is_two_sided(self, term: LinearisedTerm) -> bool:
        """Whether this is diffusion or a wave, which needs half of its conditions on each side."""
        name = self._name
        own = [other.jet for other in self._system.of(term.jet.field, term.row)]
        is_ordinary = all(set(jet.derivative) <= {name} for jet in own)
        if name == TIME or term.jet.order(name) % 2 or is_ordinary:
            return False
        if any(jet.order(name) % 2 and set(jet.derivative) != {name} for jet in own):  # u_xy may change the type
            return False
        return not self._is_opposed(term, self._system.points)

    def _is_opposed(self, term: LinearisedTerm, points: list[Point]) -> bool:
        """Whether a spatial derivative of the same order has a coefficient of the opposite sign at any of the points.

        With opposite signs, as in u_xx = u_yy, either coordinate may play the part of time.
        """
        order = term.jet.order(self._name)
        own = self._system.of(term.jet.field, term.row)
        peers = [other for other in own if len(other.jet.derivative) == order and TIME not in other.jet.derivative]
        return any(peer.coefficient(point) * term.coefficient(point) < 0 for peer in peers for point in points)

    def _is_singular(self, term: LinearisedTerm, end: Point) -> bool:
        """Whether the leading coefficient vanishes at the end, by itself or beside one that is unbounded."""
        far, close = approach(self._statement, end, self._name, _FAR, _CLOSE)
        if abs(term.coefficient(close)) <= _VANISHING * abs(term.coefficient(far)):
            return True
        peers = self._system.rows[term.row]
        return any(abs(peer.coefficient(close)) > _UNBOUNDED * abs(peer.coefficient(far)) > 0 for peer in peers)

    def _count_constants(self) -> int:
        """The constants of integration: the degree, in this coordinate's derivative, of the system's determinant.

        The degree is read from the determinant's growth between two huge values of the derivative. It is 0 if it
        cannot be found.
        """
        count = len(self._system.fields)
        pairs = {(term.row, term.jet.field) for term in self._leading}
        rows = {row for row, _ in pairs}
        fields = {field for _, field in pairs}
        if len(pairs) == len(rows) == len(fields) == count:  # each field leads in an equation of its own
            return sum(self.orders.values())
        if count > _LARGEST_DETERMINANT:
            return 0
        low = self._symbol_determinant(2**_DOUBLINGS)
        high = self._symbol_determinant(2 ** (2 * _DOUBLINGS))
        if not low or not high:
            return 0
        growth = abs(high / low)
        return round((growth.numerator.bit_length() - growth.denominator.bit_length()) / _DOUBLINGS)

    def _symbol_determinant(self, derivative: int) -> Fraction:
        """The determinant with this number for the coordinate's derivative, and small odd ones for the others'."""
        fields = self._system.fields
        wavenumbers = {name: 3 + 2 * index for index, name in enumerate(self._statement.coordinates)}
        wavenumbers[self._name] = derivative
        rows = [[Fraction(0)] * len(fields) for _ in fields]
        for term in self._system.terms:
            if not math.isfinite(value := term.coefficient(self._system.points[0])):
                return Fraction(0)
            entry = Fraction(value) * math.prod(wavenumbers[name] for name in term.jet.derivative)
            rows[term.row][fields.index(term.jet.field)] += entry
        return _determinant_up_to_sign(rows)


def _determinant_up_to_sign(rows: list[list[Fraction]]) -> Fraction:
    """Returns the determinant of a square matrix up to its sign, by Gaussian elimination in exact arithmetic."""
    product = Fraction(1)
    while rows:
        pivot = next((row for row in rows if row[0] != 0), None)
        if pivot is None:
            return Fraction(0)
        product *= pivot[0]
        others = [row for row in rows if row is not pivot]
        rows = [[entry - above * row[0] / pivot[0] for entry, above in zip(row[1:], pivot[1:])] for row in others]
    return product

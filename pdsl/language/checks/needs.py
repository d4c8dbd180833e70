"""How many conditions a system provably needs along a coordinate. Where theory is unsure, the answer is the lower."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

from sympy import Expr, S

from pdsl.language.bounds import search, vanishes
from pdsl.language.characteristics import flows_in
from pdsl.language.checks.direction import marching_directions
from pdsl.language.numeric import Evaluator, Point
from pdsl.language.probing import approach, box_points, domain_points, factor_of, in_some_state, near, some_state
from pdsl.language.statement import TIME, Relation, Statement
from pdsl.language.symbols import If, JetVariable, jet_variables, symbol

_LARGEST_DETERMINANT = 8


@dataclass(frozen=True)
class Term:
    """A jet variable in the equation numbered `row`, with its coefficient."""

    row: int
    jet: JetVariable
    factor: Expr
    coefficient: Evaluator  # the factor's value
    depends_on_fields: bool


class System:
    """The fields that share their coordinates, with the terms of as many equations over those coordinates."""

    def __init__(self, statement: Statement, fields: list[str], equations: list[Relation]) -> None:
        self.statement, self.fields = statement, fields
        self.coordinates = tuple(name for name in statement.fields[fields[0]] if name not in statement.family)
        self.points = domain_points(statement, {}, 8) or box_points(statement, {}, 8)
        self.terms: list[Term] = []
        for row, equation in enumerate(equations):
            for jet in jet_variables(equation.residual):
                if jet.field in fields and not jet.at:
                    factor = factor_of(equation, jet)
                    term = Term(row, jet, factor, in_some_state(statement, factor), bool(jet_variables(factor)))
                    if any(term.coefficient(point) != 0 for point in self.points) or not vanishes(
                        statement, factor, {}
                    ):
                        self.terms.append(term)

    def of(self, field: str, row: int | None = None) -> list[Term]:
        return [term for term in self.terms if term.jet.field == field and row in (None, term.row)]


def systems(statement: Statement) -> Iterator[System]:
    for own in dict.fromkeys(statement.fields.values()):
        fields = [name for name, coordinates in statement.fields.items() if coordinates == own]
        equations = [equation for equation in statement.equations if equation.free == own]
        if len(equations) == len(fields):
            yield System(statement, fields, equations)


class Needs:
    """What a system needs along one coordinate."""

    def __init__(self, system: System, name: str) -> None:
        self._system, self._statement, self._name = system, system.statement, name
        self.orders = dict.fromkeys(system.fields, 0)
        for term in system.terms:
            self.orders[term.jet.field] = max(self.orders[term.jet.field], term.jet.order(name))
        self._leading = [term for term in system.terms if term.jet.order(name) == self.orders[term.jet.field]]
        self._degree = self._count_constants()
        self._highest = [term for term in self._leading if term.jet.order(name)]
        self._two_sided = [term for term in self._highest if self._is_two_sided(term)]

    def lacks(self, point: Point, given: int) -> bool:
        """Whether more conditions than are given are needed along the line through a point."""
        return given < self._in_all(point, proved=False) and given < self._in_all(point, proved=True)

    def _in_all(self, point: Point, proved: bool) -> int:
        """Samples alone give an upper bound. It is `proved` by ruling out the zeros between them."""
        ends = [{**point, self._name: end} for end in self._statement.domain[self._name]]
        line = [near(self._statement, end, self._name, part) for end in ends for part in (1e-8, 0.13, 0.41)]
        transported = self._name != TIME and len(self._system.coordinates) > 1
        waived: dict[str, int] = {}
        for term in self._highest:
            order, values = term.jet.order(self._name), [term.coefficient(place) for place in line]
            turns = min(values) <= 0 <= max(values) or (transported and order % 2 and term.depends_on_fields)
            turns = turns or (proved and self._may_vanish(term, line[0], line[3]))
            singular = sum(self._is_singular(term, end) for end in ends)
            spared = order if turns else min(order, singular * math.ceil(order / 2))
            waived[term.jet.field] = max(spared, waived.get(term.jet.field, 0))
        return self._degree - sum(waived.values())

    def at_face(self, point: Point) -> list[str]:
        """A field's name for each condition that it needs at this point of a face."""
        regular = [term for term in self._two_sided_at(point) if not self._is_singular(term, point)]
        return (self._halves(regular) + self._inflowing(point))[: self._degree]

    def at_surface(self, point: Point) -> list[str]:
        def typical(term: Term) -> float:
            return max(abs(term.coefficient(place)) for place in self._system.points)

        return self._halves([t for t in self._two_sided_at(point) if abs(t.coefficient(point)) > 1e-6 * typical(t)])

    def is_singular(self, end: Point) -> bool:
        return any(self._is_singular(term, end) for term in self._highest)

    def may_flow_out(self, field: str, point: Point, on_surface: bool) -> bool:
        """Whether a flow that carries the field, or whose velocity it is, may leave at this point of the boundary."""
        if self._name not in self._statement.space or self.orders[field] != 2:
            return False
        terms = self._system.of(field)
        second_order = {term.row for term in self._system.terms if len(term.jet.derivative) > 1}
        if any(term.jet.derivative and term.row not in second_order for term in terms):  # as in div(u) = 0
            return True
        outward = 1 if point[self._name] == self._statement.domain[self._name][1] else -1
        level = {**point, **{term.jet.symbol.name: 0.0 for term in terms if term.jet.derivative}}
        for drift in (term for term in terms if term.jet.derivative == (self._name,)):
            for diffusion in (term for term in self._highest if (term.row, term.jet.field) == (drift.row, field)):
                speed = -outward * drift.coefficient(level) * diffusion.coefficient(point)
                if speed > 0 or (speed < 0 and (drift.depends_on_fields or on_surface)):
                    return True
        return False

    def _may_vanish(self, term: Term, first: Point, last: Point) -> bool:
        """Whether a zero of the coefficient cannot be ruled out between two points of a line."""
        along = symbol(self._name)
        given = {name: value for name, value in first.items() if name != self._name} | some_state(term.factor)
        lost = If(term.factor if term.coefficient(first) > 0 else -term.factor, S.Zero, S.One)
        return not search(self._statement, [lost, along - first[self._name], last[self._name] - along], given).is_empty

    def _two_sided_at(self, point: Point) -> list[Term]:
        return [term for term in self._two_sided if not self._is_opposed(term, [point])]

    def _halves(self, terms: list[Term]) -> list[str]:
        fields = dict.fromkeys(term.jet.field for term in terms)
        return [field for field in fields for _ in range(self.orders[field] // 2)][: self._degree // 2]

    def _inflowing(self, point: Point) -> list[str]:
        fields = []
        for term in self._highest:
            field = term.jet.field
            moving = [t for t in self._system.terms if t.row == term.row and t.jet.derivative]
            rates = [t for t in moving if t.jet == JetVariable(field, (TIME,))]
            alone = all(t.jet.field == field and len(t.jet.derivative) == 1 for t in moving)
            directions = marching_directions(self._statement, field) if rates and alone else ()
            if len(directions) == 1 and not (term.depends_on_fields or rates[0].depends_on_fields):
                speed = directions[0] * term.factor / rates[0].factor
                enters = flows_in(self._statement, speed, self._name, point[self._name], point)
                if enters and not self._is_singular(term, point):
                    fields.append(field)
        return fields

    def _is_two_sided(self, term: Term) -> bool:
        """Whether this is diffusion or a wave, which needs half of its conditions on each side."""
        name, order = self._name, term.jet.order(self._name)
        own = self._system.of(term.jet.field, term.row)
        if name == TIME or order % 2 or all(set(t.jet.derivative) <= {name} for t in own):
            return False
        if any(t.jet.order(name) % 2 and set(t.jet.derivative) != {name} for t in own):
            return False
        return not self._is_opposed(term, self._system.points)

    def _is_opposed(self, term: Term, points: list[Point]) -> bool:
        """With opposite signs, as in u_xx = u_yy, either coordinate may play the part of time."""
        own, order = self._system.of(term.jet.field, term.row), term.jet.order(self._name)
        peers = [t for t in own if len(t.jet.derivative) == order and TIME not in t.jet.derivative]
        return any(t.coefficient(p) * term.coefficient(p) < 0 for t in peers for p in points)

    def _is_singular(self, term: Term, end: Point) -> bool:
        """Whether the leading coefficient vanishes at the end, by itself or beside one that is unbounded."""
        far, close = approach(self._statement, end, self._name, 1e-4, 1e-12)
        if abs(term.coefficient(close)) <= 0.5 * abs(term.coefficient(far)):
            return True
        peers = [t for t in self._system.terms if t.row == term.row]
        return any(abs(t.coefficient(close)) > 1000 * abs(t.coefficient(far)) > 0 for t in peers)

    def _count_constants(self) -> int:
        """The constants of integration: the degree, in this coordinate's derivative, of the system's determinant."""
        count = len(self._system.fields)
        pairs = {(term.row, term.jet.field) for term in self._leading}
        if len(pairs) == len(dict(pairs)) == len({field for _, field in pairs}) == count:
            return sum(self.orders.values())
        if count > _LARGEST_DETERMINANT:
            return 0
        low, high = (self._determinant(2**bits) for bits in (400, 800))
        if not low or not high:
            return 0
        growth = abs(high / low)
        return round((growth.numerator.bit_length() - growth.denominator.bit_length()) / 400)

    def _determinant(self, derivative: int) -> Fraction:
        fields, point = self._system.fields, self._system.points[0]
        waves = {name: 3 + 2 * index for index, name in enumerate(self._statement.coordinates)}
        waves[self._name] = derivative
        rows = [[Fraction(0)] * len(fields) for _ in fields]
        for term in self._system.terms:
            if not math.isfinite(value := term.coefficient(point)):
                return Fraction(0)
            entry = Fraction(value) * math.prod(waves[name] for name in term.jet.derivative)
            rows[term.row][fields.index(term.jet.field)] += entry
        product = Fraction(1)
        while rows:
            pivot = rows.pop(max(range(len(rows)), key=lambda index: rows[index][0] != 0))
            if not (product := product * pivot[0]):
                break
            rows = [[a - b * row[0] / pivot[0] for a, b in zip(row[1:], pivot[1:])] for row in rows]
        return product

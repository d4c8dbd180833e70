"""Finds conditions that are provably missing, and offers a line that would do."""

from collections.abc import Mapping
from typing import NoReturn

import sympy

from pdsl.language.checks.counts import whole_file
from pdsl.language.checks.needs import Needs, System, systems
from pdsl.language.errors import ProblemError
from pdsl.language.numeric import Point
from pdsl.language.printing import place_text, to_text
from pdsl.language.probing import domain_points, examples, in_some_state, inside, place_points
from pdsl.language.statement import TIME, Relation, Statement
from pdsl.language.symbols import JetVariable, jet_variables, symbol


def check_missing(statement: Statement) -> None:
    for system in systems(statement):
        for name in sorted(system.coordinates, key=lambda name: name != TIME):
            if name not in statement.periodic or statement.regions:
                _Coverage(system, name).check()
    _check_levels(statement)


class _Coverage:
    """Compares, point by point, the conditions given along one coordinate with those needed."""

    def __init__(self, system: System, name: str) -> None:
        self._system, self._statement, self._name = system, system.statement, name
        self._needs = Needs(system, name)
        others = set(system.coordinates) - {name}
        self._given = [
            condition
            for condition in self._statement.conditions
            if any(jet.field in system.fields for jet in jet_variables(condition.residual))
            and others <= set(condition.free)
            and (
                name not in condition.free or condition.surface or any(s.at for s in jet_variables(condition.residual))
            )
        ]
        self._holds = {c.where: in_some_state(self._statement, c.where) for c in self._given}

    def check(self) -> None:
        statement, name = self._statement, self._name
        ends = statement.domain[name]
        cut = name in statement.space and bool(statement.regions)
        half = sum((order + 1) // 2 for order in self._needs.orders.values())
        planar = [condition for condition in self._given if not condition.surface]
        if name in statement.space and name not in statement.periodic:
            for end, opposite in (ends, ends[::-1]):
                # A condition that ties the ends together, or lies between them, may serve either.
                serving = [condition for condition in planar if condition.fixed.get(name) != opposite]
                for point in self._points({name: end}, None, serving, half):
                    if len(fields := self._needs.at_face(point)) > len(held := self._holding(serving, point)):
                        self._refuse(fields, {name: end}, None, serving, held, point)
        for region in statement.regions if cut else ():
            serving = [condition for condition in self._given if condition.surface == region]
            for point in self._points({}, region, serving, half):
                if len(fields := self._needs.at_surface(point)) > len(held := self._holding(serving, point)):
                    self._refuse(fields, {}, region, serving, held, point)
        if not cut and name not in statement.periodic:
            for point in self._points({name: ends[0]}, None, planar, sum(self._needs.orders.values())):
                held = self._holding(planar, point)
                if self._needs.lacks(point, len(held)):
                    self._refuse(self._system.fields, {name: self._emptier_end(held, point)}, None, planar, held, point)

    def _points(
        self, fixed: dict[str, float], surface: str | None, serving: list[Relation], enough: int
    ) -> list[Point]:
        """The points to look at: none if `enough` conditions hold all over the place."""
        if sum(condition.where == 1 for condition in serving) >= enough:
            return []
        points = place_points(self._statement, fixed, surface, [condition.where for condition in serving])
        if all(condition.where == 1 for condition in serving):
            return points
        held = sum(c.where.xreplace({symbol(name): sympy.Float(at) for name, at in c.fixed.items()}) for c in serving)
        return points + examples(self._statement, fixed, surface, [enough - held])  # in a gap, however narrow

    def _holding(self, conditions: list[Relation], point: Point) -> list[Relation]:
        return [c for c in conditions if self._holds[c.where]({**point, **c.fixed}) != 0]

    def _emptier_end(self, held: list[Relation], point: Point) -> float:
        """Where the next condition would most likely be wanted."""
        ends = self._statement.domain[self._name]
        lower, upper = (sum(condition.fixed.get(self._name) == end for condition in held) for end in ends)
        if self._name == TIME:
            return ends[upper > lower]
        if self._needs.is_singular({**point, self._name: ends[0]}):
            return ends[1]
        first_order = max(self._needs.orders.values()) == 1
        return ends[upper > lower if first_order else lower > upper]

    def _refuse(
        self,
        fields: list[str],
        fixed: dict[str, float],
        surface: str | None,
        serving: list[Relation],
        held: list[Relation],
        point: Point,
    ) -> NoReturn:
        statement, name = self._statement, self._name
        here = [c for c in held if all(c.fixed.get(key, value) == value for key, value in fixed.items())]
        taken = [jet for condition in here for jet in jet_variables(condition.residual)]
        wanted = [(order, field) for field in fields for order in range(self._needs.orders[field])]
        wanted.sort(key=lambda item: (sum(jet.field == item[1] for jet in taken) > item[0], item[0]))
        unused = [(order, f) for order, f in wanted if not any(s.field == f and s.order(name) == order for s in taken)]
        order, field = (unused or wanted)[0]
        jet = JetVariable(field, (name,) * order)
        place, clause = f"on {surface}" if surface else f"at {place_text(fixed)}", ""
        message = f"a condition on {field if surface else to_text(jet.symbol)} is missing {place}"
        if gaps := [c for c in serving if c not in held and c.where != 1]:
            rest = {key: point[key] for key in statement.fields[field] if key not in fixed}
            lines = " and ".join(dict.fromkeys(condition.origin.cite() for condition in gaps))
            message += f", near {place_text(rest)}, which 'where' leaves out in {lines}"
            clause = " where ..."

        def line(order: int) -> str:
            if surface:
                return f"{f'dn({field})' if order else field} = 0 on {surface}{clause}"
            return f"{to_text(JetVariable(field, (name,) * order).symbol, statement, fixed)} = 0{clause}"

        advice = f"Add a line such as: {line(order)}"
        if not order and self._needs.may_flow_out(field, {**point, **fixed}, bool(surface)):
            advice = f"At a wall or an inlet, give its value. At an outlet, add a line such as: {line(1)}"
        raise ProblemError(f"{message}. {advice}", whole_file(statement))


def _check_levels(statement: Statement) -> None:
    """A field that no condition mentions, and that the equations only differentiate, is open by a constant."""
    conditioned = {jet.field for condition in statement.conditions for jet in jet_variables(condition.residual)}
    used = [jet for equation in statement.equations for jet in jet_variables(equation.residual)]
    for field in statement.fields:
        own = [jet for jet in used if jet.field == field]
        if own and field not in conditioned and all(jet.derivative for jet in own):
            place = _some_point(statement, {name for jet in own for name in jet.derivative})
            raise ProblemError(
                f"only derivatives of {field} appear, so it is fixed only up to a constant. Give its value at one "
                f"point, with a line such as: {to_text(JetVariable(field).symbol, statement, place)} = 0",
                whole_file(statement),
            )


def _some_point(statement: Statement, names: set[str]) -> Mapping[str, float]:
    if statement.regions and (points := domain_points(statement, {}, 1)):
        for digits in range(3, 18):  # as few as leave it in the domain
            place = {name: float(f"{points[0][name]:.{digits}g}") for name in names}
            in_box = all(statement.domain[name][0] <= at <= statement.domain[name][1] for name, at in place.items())
            if in_box and inside(statement, [{**points[0], **place}]):
                return place
    return {name: statement.domain[name][0] for name in names}

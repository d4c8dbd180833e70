"""Changes of coordinates that turn a domain which moves, or which is very long, into a plain box.

An interval whose bounds move becomes [0, 1]. That is Landau's transformation (Quart. Appl. Math. 8, 1950); see Crank,
Free and Moving Boundary Problems (Oxford, 1984), chapter 5. A long one is stretched by x = centre + scale sinh(y), in
which a power of x decays exponentially (Boyd, Chebyshev and Fourier Spectral Methods, Dover, 2001, chapter 17).

A coordinate keeps its name in the box. A jet variable is a field or one of its derivatives, taken as a plain symbol.
In the user's statement, an infinity as its place means a bound that moves.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import sympy
from sympy import Expr

from pdsl.language.calculus import bound_coordinates, moved
from pdsl.language.errors import ProblemError, blaming
from pdsl.language.measure import iterated
from pdsl.language.numeric import evaluator
from pdsl.language.statement import TIME, Frozen, Relation, Statement
from pdsl.language.symbols import (
    Convolve,
    Diff,
    Integral,
    JetVariable,
    differentiate,
    jet_variables,
    partial,
    symbol,
)

GAP = "gap#"  # the parameter that stands in for a length of zero, at which the mapped equations have no meaning
_NOMINAL_GAP = 1e-6  # while a problem is only checked
_STEEPEST = 2**12  # a coefficient that grows by more as the distance doubles is no power of it
_NO_LENGTH = 1e-13  # of the bounds' size: a shorter interval is a point, but for rounding


@dataclass(frozen=True, eq=False)
class CoordinateMap:
    """Maps the intervals of `stated` that move, and those that have a scale in `stretches`.

    An interval that starts as a point is taken to be `gap` long then, and sqrt(length² + gap²) later.
    """

    stated: Statement
    stretches: Mapping[str, float]
    gap: float = _NOMINAL_GAP

    @cached_property
    def positions(self) -> dict[str, Expr]:
        """Each of the user's coordinates that is mapped, as an expression in those of the box."""
        found = {name: self.centre(name) + scale * sympy.sinh(symbol(name)) for name, scale in self.stretches.items()}
        for name, (lower, upper) in self.stated.moving.items():
            if name in self.stated.infinite and "extent" not in self.stated.source:
                # No solver has placed the cut yet, and the parser's may lie on the wrong side of the other bound.
                lower, upper = (upper - 1, upper) if self.stated.infinite[name][0] else (lower, lower + 1)
            found[name] = lower + symbol(name) * self._length(name, upper - lower)
        return found

    def _length(self, name: str, length: Expr) -> Expr:
        """An interval's length, kept above the gap if it starts as a point."""
        return sympy.sqrt(length**2 + symbol(GAP) ** 2) if name in self.starting_as_points else length

    def centre(self, name: str) -> float:
        """Where an interval with an infinite end starts: at its finite bound, or else at zero."""
        finite = [end for end, is_cut in zip(self.stated.domain[name], self.stated.infinite[name]) if not is_cut]
        return finite[0] if finite else 0.0

    @cached_property
    def starting_as_points(self) -> tuple[str, ...]:
        """The coordinates whose interval has no length at first. Raises ProblemError if that is negative."""
        points = []
        for name in self.stated.moving if TIME in self.stated.domain else ():
            lower, upper = self.known_bounds(name, self.stated.domain[TIME][0])
            if name in self.stated.infinite:  # its cut is not yet where it will be
                continue
            if abs(upper - lower) <= _NO_LENGTH * abs(lower):
                points.append(name)
            elif upper < lower:
                raise ProblemError(f"{name} starts from {lower:g} to {upper:g}, but the lower bound must come first.")
        return tuple(points)

    def known_bounds(self, name: str, time: float) -> tuple[float, float]:
        """The bounds of a coordinate at a time, from the conditions that hold then, or from a steady problem's guess.

        One that those do not give is NaN.
        """
        stated = self.stated
        values = {**stated.parameters, TIME: time}
        for field, guess in stated.guess.items():
            if not stated.fields[field]:
                values[JetVariable(field).symbol.name] = evaluator(guess, stated.tables)(values)
        for condition in stated.conditions:
            jets = jet_variables(condition.residual)
            if condition.fixed == {TIME: time} and not condition.free and len(jets) == 1:
                residual = evaluator(condition.residual, stated.tables)
                at_zero, at_one = (residual({**values, jets[0].symbol.name: at}) for at in (0.0, 1.0))
                values[jets[0].symbol.name] = at_zero / (at_zero - at_one) if at_zero != at_one else math.nan
        lower, upper = (
            evaluator(bound, stated.tables)({atom.name: math.nan for atom in bound.free_symbols} | values)
            for bound in stated.moving[name]
        )
        return lower, upper

    def place(self, name: str, value: float) -> float:
        """Where in the box a coordinate has this value. Raises ProblemError if that place moves in the box."""
        if name in self.stretches:
            return math.asinh((value - self.centre(name)) / self.stretches[name])
        if name not in self.positions:
            return value
        if math.isinf(value):
            return float(value > 0)
        if value in self.stated.domain[name]:
            return float(self.stated.domain[name].index(value))
        raise ProblemError(f"where a bound of {name} moves, a line can take a field only at a bound, not at {value:g}.")

    def in_box(self, name: str, position: Expr) -> Expr:
        """The coordinate of the box at a position, which is an expression in the box's own coordinates."""
        if position == self.positions[name]:
            return symbol(name)
        if name in self.stretches:
            own = sympy.asinh((position - self.centre(name)) / self.stretches[name])
            return sympy.Float(self.place(name, float(position))) if position.is_number else own
        lower, upper = self.stated.moving[name]
        for share, bound in enumerate((lower, upper)):
            if (position - bound).is_zero:
                return sympy.Integer(share)
        return (position - lower) / (upper - lower)

    # Expressions

    def mapped(self, expression: Expr) -> Expr:
        """An expression of the user's in the coordinates of the box, by the chain rule."""
        if expression.is_Symbol:
            jet = JetVariable.of(expression)
            return self._jet(jet) if jet else self.positions.get(expression.name, expression)
        if expression.func == Diff:
            inner = self.mapped(expression.args[0])
            terms = self._chain_rule(expression.args[1].name).items()
            return sympy.Add(*(factor * Diff(inner, symbol(name)) for name, factor in terms))
        if expression.func == Integral:
            return self._integral(expression)
        if expression.func == Convolve:
            raise ProblemError("a convolution needs a domain that does not move.")
        return expression.func(*map(self.mapped, expression.args)) if expression.free_symbols else expression

    def _chain_rule(self, name: str) -> dict[str, Expr]:
        """A derivative along one of the user's coordinates, as the factors on those along the box's."""
        fields = self.stated.fields
        slopes = {own: partial(position, symbol(own)) for own, position in self.positions.items()}
        if name in slopes:
            return {name: 1 / slopes[name]}
        drifts = {own: -differentiate(position, name, fields) / slopes[own] for own, position in self.positions.items()}
        return {name: sympy.S.One} | {own: drift for own, drift in drifts.items() if drift != 0}

    def _jet(self, jet: JetVariable) -> Expr:
        """A field's derivative in the user's coordinates, as derivatives in the box's, at the mapped places."""
        fields = self.stated.fields
        at = dict(jet.at)
        is_carried = any(name in fields[jet.field] and not _is_number(at.get(name)) for name in self.stated.moving)
        if is_carried and TIME in at:
            raise ProblemError("where a bound moves, a line cannot take a field of space at another time.")
        if self.positions.keys().isdisjoint(fields[jet.field]):
            return jet.symbol
        result: Expr = JetVariable(jet.field).symbol
        for name in jet.derivative:
            terms = self._chain_rule(name).items()
            result = sympy.Add(*(factor * differentiate(result, own, fields) for own, factor in terms))
        places = {name: own if isinstance(own, str) else self.place(name, own) for name, own in at.items()}
        return moved(result, places, fields) if places else result

    def _integral(self, term: Expr) -> Expr:
        """An integral, with its variable changed too if it runs along a coordinate that is mapped."""
        integrand, bound, *limits = term.args
        limits = [*map(self.mapped, limits)]
        for name in bound_coordinates(term) & self.positions.keys():
            position = self.positions[name].xreplace({symbol(name): bound})
            # The chain rule puts the variable into the integrand as well, where it is the box's already.
            stand_in = sympy.Dummy(real=True)
            changed = self.mapped(integrand.xreplace({bound: stand_in})).xreplace({stand_in: position})
            return Integral(changed * partial(position, bound), bound, *(self.in_box(name, end) for end in limits))
        return Integral(self.mapped(integrand), bound, *limits)

    # The statement

    @cached_property
    def boxed(self) -> Statement:
        """The problem on the box, which holds no bound that moves or is infinite."""
        stated = self.stated
        if not stated.moving and not stated.infinite:
            return stated
        plain = replace(stated, moving=Frozen(), infinite=Frozen())
        if not self.positions:
            return plain
        box = {
            name: (self.place(name, lower), self.place(name, upper)) for name, (lower, upper) in stated.domain.items()
        }
        # The operators are written out already, but an end at r = 0 is taken for an axis.
        keeps_axis = self.positions.get("r", symbol("r")).xreplace({symbol("r"): sympy.S.Zero}).is_zero
        conditions = tuple(map(self._relation, stated.conditions))
        return replace(
            plain,
            domain=Frozen(box),
            system=stated.system if keeps_axis else "cartesian",
            parameters=Frozen({**stated.parameters, **({GAP: self.gap} if self.starting_as_points else {})}),
            equations=tuple(self._relation(self._balanced(equation)) for equation in stated.equations),
            conditions=conditions + self._missing_starts(conditions),
            guess=self._formulas(stated.guess),
            exact=Frozen(),
            parts=Frozen(),
            tensors=Frozen(),
            events=tuple(
                replace(
                    event,
                    level=self.mapped(event.level),
                    assignments=tuple((jet, self.mapped(value)) for jet, value in event.assignments),
                )
                for event in stated.events
            ),
            history=self._formulas(stated.history),
        )

    def _formulas(self, formulas: Mapping[str, Expr]) -> Frozen[Expr]:
        """Formulas by field, in the box. A bound that is a field takes its own formula, or else the length 1."""
        own = {JetVariable(name).symbol: formulas.get(name, sympy.S.One) for name in self.stated.fields}
        return Frozen({name: self.mapped(formula).xreplace(own) for name, formula in formulas.items()})

    def _balanced(self, equation: Relation) -> Relation:
        """A steady equation times the factor that keeps its leading coefficient of one size far out in the box."""
        factor = sympy.S.One
        for name, scale in self.stretches.items() if TIME not in self.stated.domain else ():
            if leading := max(jet_variables(equation.residual), key=lambda jet: jet.order(name), default=None):
                power = leading.order(name) - self._growth(partial(equation.residual, leading.symbol), name)
                factor *= (1 + ((symbol(name) - self.centre(name)) / scale) ** 2) ** sympy.Rational(power, 2)
        return replace(equation, residual=factor * equation.residual, written=factor * equation.written)

    def _growth(self, coefficient: Expr, name: str) -> int:
        """The power of the distance as which a coefficient grows far out along a coordinate, or else 0."""
        values = dict.fromkeys((atom.name for atom in coefficient.free_symbols), 1.0) | dict(self.stated.parameters)
        farthest = max(self.stated.domain[name], key=abs)
        far, near = (abs(evaluator(coefficient, self.stated.tables)(values | {name: farthest / k})) for k in (1, 2))
        return round(math.log2(far / near)) if 0 < near < math.inf and near / _STEEPEST < far < _STEEPEST * near else 0

    def _relation(self, relation: Relation) -> Relation:
        """An equation or a condition, and its place, in the coordinates of the box."""
        with blaming(relation.origin):
            if relation.surface:
                raise ProblemError("where a bound moves, a condition cannot hold on the surface of a part.")
            where = self.mapped(relation.where)
            if jet_variables(where):
                raise ProblemError("'where' cannot pick a part of an interval whose bound is to be found. Use 'if'.")
            return replace(
                relation,
                residual=self.mapped(iterated(self.stated, relation.residual)),
                written=self.mapped(iterated(self.stated, relation.written)),
                fixed={name: self.place(name, value) for name, value in relation.fixed.items()},
                where=where,
                cuts=tuple(map(self.mapped, relation.cuts)),
            )

    def _missing_starts(self, conditions: tuple[Relation, ...]) -> tuple[Relation, ...]:
        """Initial conditions for fields on an interval that starts as a point, where the user need give none.

        Such a field starts from its value at a bound, if it has one, and otherwise from zero.
        """
        stated = self.stated
        added = []
        for name, coordinates in stated.fields.items():
            value = JetVariable(name).symbol
            is_marched = any(e.residual.has(JetVariable(name, (TIME,)).symbol) for e in stated.equations)
            own = [condition for condition in conditions if condition.residual.has(value)]
            if is_marched and set(coordinates) & set(self.starting_as_points) and all(TIME not in c.fixed for c in own):
                given = [c for c in own if len(jet_variables(c.residual)) == 1 and c.where == 1]
                model = given[-1] if given else stated.equations[0]
                residual = (
                    value
                    if not given
                    else model.residual.xreplace({symbol(c): sympy.Float(at) for c, at in model.fixed.items()})
                )
                free = tuple(own for own in coordinates if own != TIME)
                added.append(
                    Relation(residual, residual, free, {TIME: stated.domain[TIME][0]}, sympy.S.One, None, model.origin)
                )
        return tuple(added)


def _is_number(place: float | str | None) -> bool:
    return isinstance(place, float)

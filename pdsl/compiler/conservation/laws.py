"""Reads a balance law off one equation: what is conserved, its fluxes and its sources.

The equation becomes  d/dt density + div(convective flux + diffusive flux) + source = 0.  Which quantity is conserved
decides how fast a shock travels (Lax, Hyperbolic Systems of Conservation Laws and the Mathematical Theory of Shock
Waves, SIAM, 1973), so the derivatives are taken as they were written, and an equation is multiplied only by a weight:
a function of the place, such as r^2 in a sphere.

Data are expressions that hold no field. All derivatives here are `Diff`s, as `terms.py` explains.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import sympy
from sympy import Expr, S

from pdsl.compiler.conservation.reduction import FirstOrderSystem, Restated
from pdsl.compiler.conservation.tabulation import Tabulator
from pdsl.compiler.conservation.terms import (
    DerivativeTerm,
    derivative_terms,
    fields_in,
    jumps_along,
    value_of,
    varies_along,
    with_data_apart,
    with_slopes_of_data,
    without_diffs,
)
from pdsl.compiler.enclosure.zeros import bounds_over, coordinate_box, sign_over
from pdsl.compiler.orders import Unsupported
from pdsl.compiler.products import multiplied_out
from pdsl.language.statement import TIME, Relation
from pdsl.language.symbols import Diff, Series, jet_variables, partial, symbol


class NotConservative(Unsupported):
    """A system has a product of a field and a derivative, so that it does not say how fast a shock travels."""


@dataclass(frozen=True)
class BalanceLaw:
    """One equation, times its weight. The tuples have an entry for each axis of space.

    The source is the sum of `sources` and of each of `slopes`, which are the terms with a derivative of data, such as a
    bed's. A source stands with the axis whose flux it balances, or else with the first. The density increases with
    the equation's own `unknown`.
    """

    density: Expr
    convective: tuple[Expr, ...]
    diffusive: tuple[Expr, ...]
    sources: tuple[Expr, ...]
    slopes: tuple[DerivativeTerm, ...]
    weight: Expr
    relation: Relation
    unknown: str = ""
    written: Expr = S.Zero  # the equation in the unknowns

    @property
    def has_source(self) -> bool:
        return bool(self.slopes) or any(source != 0 for source in self.sources)

    def whole_source(self, space: Sequence[str], axis: int) -> Expr:
        """The source that stands with an axis, with its `slopes` carried out."""
        along = symbol(space[axis])
        own = (term.factor * partial(term.operand, along) for term in self.slopes if term.coordinate == along.name)
        return sympy.Add(self.sources[axis], *own)

    def negated(self) -> "BalanceLaw":
        names = ("convective", "diffusive", "sources")
        parts: dict[str, Any] = {name: tuple(-part for part in getattr(self, name)) for name in names}
        slopes = tuple(replace(term, factor=-term.factor) for term in self.slopes)
        return replace(self, density=-self.density, slopes=slopes, weight=-self.weight, **parts)


class LawReader:
    """Turns the equations of one system into balance laws.

    `readings` gathers a sentence on each term that it has read as the derivative of its antiderivative.
    """

    def __init__(self, tabulator: Tabulator, system: FirstOrderSystem) -> None:
        self.tabulator = tabulator
        self.statement = tabulator.statement
        self.space = self.statement.space
        self.readings: list[str] = []
        self._last_weight: Expr = S.One
        self.is_scalar = len(system.unknowns) == 1
        # For each equation, the fields that it differentiates in time.
        self._evolved = [
            (own.relation, fields_in(sympy.Tuple(*(d for d in own.residual.atoms(Diff) if d.args[1].name == TIME))))
            for own in system.equations
        ]

    def law(self, equation: Restated) -> BalanceLaw:
        """The equation as a balance law, with the weight that leaves the fewest terms outside its derivatives."""
        cite = equation.relation.origin.cite()
        if (split := derivative_terms(equation.residual)) is None:
            raise Unsupported(f"{cite} is not linear in its outermost derivatives, as a balance law is")
        terms, rest = split
        diffusive = [term for term in terms if self._is_diffusive(term)]
        if any(term.coordinate == TIME and self._is_diffusive(term) for term in terms) or any(
            inner.args[1].name == TIME or inner.args[0].has(Diff)
            for term in diffusive
            for inner in with_slopes_of_data(self.statement, term.operand).atoms(Diff)
        ):
            raise Unsupported(f"{cite} has a derivative in both time and space, or one beyond the second")
        if diffusive and jet_variables(divisor := diffusive[0].factor):
            # No shock forms where there is diffusion, so the equation may be divided by a function of the fields.
            divisor = divisor.as_independent(*map(value_of, fields_in(divisor)), as_Add=False)[1]
            terms = [replace(term, factor=term.factor / divisor) for term in terms]
            rest /= divisor
        failure = Unsupported(f"{cite} cannot be written as a balance law")
        best: tuple[tuple[int, bool, bool], BalanceLaw, list[str]] | None = None
        for weight in self._weights(terms):
            readings: list[str] = []
            try:
                law = self._weighted(terms, rest, weight, equation.relation, readings)
            except Unsupported as reason:
                failure = reason if weight == 1 else failure
                continue
            left = sum(len(sympy.Add.make_args(source)) for source in law.sources if source != 0)
            # Of two that leave as many, the weight of the laws before keeps velocities consistent with their density.
            # A bed's slope is balanced exactly only without one.
            cost = (left, bool(law.slopes) and weight != 1, weight != self._last_weight)
            if best is None or cost < best[0]:
                best = (cost, law, readings)
            if not left:
                break
        if best is None:
            raise failure
        self.readings += dict.fromkeys(best[2])
        self._last_weight = best[1].weight if self._last_weight == 1 else self._last_weight
        return replace(best[1], written=equation.residual)

    def _is_diffusive(self, term: DerivativeTerm) -> bool:
        """Whether the term is a derivative of something that holds a derivative of a field."""
        return any(jet_variables(inner) for inner in term.operand.atoms(Diff))

    def _weights(self, terms: Sequence[DerivativeTerm]) -> Iterator[Expr]:
        """One, and each function of the place that might cancel a flux's factor and that keeps one sign."""
        statement = self.statement
        yield S.One
        found = []
        for term in terms:
            if term.coordinate != TIME and jet_variables(term.operand):
                factors = sympy.Mul.make_args(sympy.factor_terms(term.factor))
                own = [f for f in factors if varies_along(f, self.space) and not jet_variables(f)]
                found.append(1 / sympy.Mul(*(factor for factor in own if not varies_along(factor, [TIME]))))
        radii = [symbol(name) for name in self.space if statement.domain[name][0] >= 0]
        found += [radius**power for radius in radii for power in (1, 2)]
        for weight in dict.fromkeys(found):
            if weight == 1 or weight.has(Series):
                continue
            box = coordinate_box(statement)
            with np.errstate(all="ignore"):
                is_radial = weight.as_base_exp()[0] in radii
                if np.all(bounds_over(statement, weight, box).bounded) and (
                    is_radial or sign_over(statement, weight, box)
                ):
                    yield weight

    def _weighted(
        self, terms: Sequence[DerivativeTerm], rest: Expr, weight: Expr, relation: Relation, readings: list[str]
    ) -> BalanceLaw:
        """The law of the equation times this weight. Factors move inside derivatives, and leave sources behind."""
        statement = self.statement
        totals = dict.fromkeys((TIME, *self.space), S.Zero)
        sources = dict.fromkeys((TIME, *self.space), S.Zero)
        slopes = []
        # The second derivatives go first, since what they leave behind may cancel first ones, as in u_rr + u_r/r.
        lower = weight * rest
        is_parabolic = any(map(self._is_diffusive, terms))
        for term in terms:
            if self._is_diffusive(term):
                inner = DerivativeTerm(
                    weight * term.factor, with_slopes_of_data(statement, term.operand), term.coordinate
                )
                total, left = self._moved_inside(inner, relation)
                totals[term.coordinate] += total
                lower += left
            else:
                lower += weight * term.factor * Diff(term.operand, symbol(term.coordinate))
        if (split := derivative_terms(with_slopes_of_data(statement, lower) if is_parabolic else lower)) is None:
            raise Unsupported(f"{relation.origin.cite()} has a factor that cannot be moved into its flux")
        for term in (part for whole in split[0] for part in with_data_apart(whole)):
            if not jet_variables(term.operand) and not jumps_along(statement, term.operand, [term.coordinate]):
                operand = with_slopes_of_data(statement, term.operand)
                if term.coordinate == TIME:
                    sources[TIME] += term.factor * partial(operand, symbol(TIME))
                else:
                    slopes.append(replace(term, operand=operand))
                continue
            term = replace(term, operand=with_slopes_of_data(statement, term.operand))
            is_product = jet_variables(term.factor)
            for part in self._as_antiderivatives(term, relation, is_parabolic, readings) if is_product else [term]:
                total, left = self._moved_inside(part, relation)
                totals[term.coordinate] += total
                sources[term.coordinate] += left
        if not jet_variables(totals[TIME]):
            raise Unsupported(f"{relation.origin.cite()} has no derivative in time")
        # Terms of the rest that cancel what an axis has left behind stand with that axis.
        remainder = split[1] + sources.pop(TIME)
        for name in self.space:
            if sources[name] != 0:
                remainder = multiplied_out(remainder)
                own = multiplied_out(sources[name])
                alike = {part.as_coeff_Mul()[1] for part in sympy.Add.make_args(own)}
                taken = sympy.Add(*(part for part in sympy.Add.make_args(remainder) if part.as_coeff_Mul()[1] in alike))
                sources[name] = own + taken
                remainder -= taken
        sources[self.space[0]] += remainder if weight == 1 else multiplied_out(remainder)
        convective = tuple(without_diffs(totals[name]) for name in self.space)
        diffusive = tuple(_diffusive_part(totals[name]) for name in self.space)
        return BalanceLaw(totals[TIME], convective, diffusive, (*sources.values(),), (*slopes,), weight, relation)

    def _moved_inside(self, term: DerivativeTerm, relation: Relation) -> tuple[Expr, Expr]:
        """By the product rule, what the term is the derivative of, and what is left over."""
        if jet_variables(term.factor) or jumps_along(self.statement, term.factor, [term.coordinate]):
            raise Unsupported(
                f"{relation.origin.cite()} multiplies a derivative along {term.coordinate} by something that may jump "
                "there, so it is not in conservation form"
            )
        return term.factor * term.operand, -partial(term.factor, symbol(term.coordinate)) * term.operand

    def _as_antiderivatives(
        self, term: DerivativeTerm, relation: Relation, is_parabolic: bool, readings: list[str]
    ) -> list[DerivativeTerm]:
        """The term a(u)*u_x as the derivative of the antiderivative of a. Raises Unsupported where that is a guess.

        In a system it is none if another equation conserves u, as for the depth in the pressure's term g*h*h_x. The
        term then has no say in what this equation conserves.
        """
        cite = relation.origin.cite()
        names = fields_in(term.factor * term.operand + term.operand)
        if not jet_variables(term.operand):
            raise NotConservative(
                f"{cite} multiplies a function of the fields by the derivative of something that jumps along "
                f"{term.coordinate}, so it is not in conservation form, and does not say what passes that place. Give "
                "the jump a width"
            )
        is_settled = term.coordinate != TIME and any(own is not relation and it == names for own, it in self._evolved)
        if not (self.is_scalar or is_parabolic or is_settled) or len(names) > 1:
            raise NotConservative(
                f"{cite} multiplies a derivative along {term.coordinate} by a function of the fields, so the system "
                "is not in conservation form, and does not say how fast a shock travels. Write each equation for a "
                "conserved quantity, as in diff(h*u, t) + diff(h*u^2 + g*h^2/2, x) = 0"
            )
        (name,) = names
        outside, inside = term.factor.as_independent(value_of(name), as_Add=False)
        pairs = self.tabulator.antiderivatives(inside * partial(term.operand, value_of(name)), name)
        if pairs is None or varies_along(term.operand, [term.coordinate]):
            raise Unsupported(
                f"{cite} multiplies a derivative along {term.coordinate} by a function of both {name} and the "
                "coordinates, so it is not in conservation form"
            )
        if not is_parabolic:
            readings.append(
                f"In {cite}, a function of {name} multiplies a derivative along {term.coordinate}. The term is read as "
                "the derivative of an antiderivative, which decides how fast a shock travels."
            )
        if varies_along(inside, [term.coordinate]):
            return [DerivativeTerm(outside * factor, own, term.coordinate) for factor, own in pairs]
        return [DerivativeTerm(outside, sympy.Add(*(factor * own for factor, own in pairs)), term.coordinate)]


def _diffusive_part(flux: Expr) -> Expr:
    """The part of a flux that vanishes with the derivatives in it."""
    if (split := derivative_terms(flux)) is None:
        return flux - without_diffs(flux)
    return sympy.Add(*(term.factor * Diff(term.operand, symbol(term.coordinate)) for term in split[0]))

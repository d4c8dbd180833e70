"""Numbers that depend on a whole field: its integrals, and its values at points. Forms hold them as plain symbols.

A jet variable is the symbol for a field or one of its derivatives, such as u or u_xx. Its `at` lists the coordinates
at which it is pinned, as in u(0, t). A relation is an equation or a condition, held as `residual = 0`. It holds at
its `fixed` coordinates, and its `written` form keeps the derivatives of fluxes as `Diff` nodes. A `where` is 1 on
the points that count, and 0 elsewhere. The weight is the volume element of the coordinate system.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import sympy
from sympy import Expr, S

from pdsl.compiler.orders import Unsupported
from pdsl.compiler.weak.algebra import jets_in
from pdsl.compiler.weak.divergence import space_order
from pdsl.language.statement import TIME, Relation, Statement
from pdsl.language.symbols import (
    Diff,
    Integral,
    JetVariable,
    SpaceIntegral,
    expand_derivatives,
    nonlocal_terms,
    symbol,
)

FUNCTIONAL = "functional#"  # begins the name of each one's symbol


@dataclass(frozen=True)
class IntegralFunctional:
    """Over the volume, or over the surface that `surface` or `fixed` names. The integrand includes the weight."""

    integrand: Expr
    where: Expr
    surface: str | None
    fixed: tuple[tuple[str, float], ...] = ()


Functional = IntegralFunctional | JetVariable  # the latter is `at` a number along every coordinate of space


def stretches(statement: Statement) -> list[Expr]:
    """The length of a unit step along each coordinate of space."""
    is_polar = statement.system == "cylindrical"
    return [symbol("r") if is_polar and name in ("theta", "θ") else S.One for name in statement.space]


class FunctionalCollector:
    """Replaces functionals by symbols, which it lists in `symbols`."""

    def __init__(self, statement: Statement) -> None:
        self._statement = statement
        self.symbols: dict[Functional, Expr] = {}

    def localised(self, relation: Relation) -> Relation:
        """Returns the relation with a symbol for each integral and each point value of a field. Raises Unsupported."""
        statement = self._statement
        is_at_a_point = len(statement.space) > 1 and set(statement.space) <= set(relation.fixed)
        written = relation.written
        if not (is_at_a_point or nonlocal_terms(written) or any(jet.at for jet in jets_in(written))):
            return relation
        if is_at_a_point:
            written = expand_derivatives(written, statement.fields)
        rates = [term for term in written.atoms(Diff) if term.args[1].name == TIME]
        written = written.xreplace({term: expand_derivatives(term, statement.fields) for term in rates})
        integrals = {term: self._integral(relation, term) for term in nonlocal_terms(written)}
        written = written.xreplace({term: self._symbol(found) for term, found in integrals.items()})
        elsewhere = [jet for jet in jets_in(written) if jet.at or (is_at_a_point and self._has_space(jet))]
        written = written.xreplace({jet.symbol: self._symbol(self._point(relation, jet)) for jet in elsewhere})
        return replace(relation, written=written, residual=expand_derivatives(written, statement.fields))

    def _has_space(self, jet: JetVariable) -> bool:
        return bool(set(self._statement.fields[jet.field]) - {TIME})

    def _symbol(self, functional: Functional) -> Expr:
        return self.symbols.setdefault(functional, symbol(f"{FUNCTIONAL}{len(self.symbols)}"))

    def _point(self, relation: Relation, jet: JetVariable) -> JetVariable:
        """Returns the jet variable pinned at its point of space. Raises Unsupported if its place is not such a
        point.
        """
        place: Mapping[str, float | str] = {**relation.fixed, **dict(jet.at)}
        if TIME in place or not set(self._statement.space) <= set(place):
            raise Unsupported(f"{relation.origin.cite()} links {jet.field} along one line or plane to another")
        return replace(jet, at=tuple(sorted(place.items())))

    def _integral(self, relation: Relation, term: Expr) -> IntegralFunctional:
        """Returns the functional for an integral over the volume or a surface. Raises Unsupported for any other."""
        statement = self._statement
        if isinstance(term, SpaceIntegral):
            integrand = expand_derivatives(term.integrand, statement.fields) * statement.volume_element
            found: IntegralFunctional | None = IntegralFunctional(integrand, term.where, term.surface)
        else:
            found = self._iterated(relation, term)
        if found is None or nonlocal_terms(found.integrand) or any(jet.at for jet in jets_in(found.integrand)):
            raise Unsupported(
                f"{relation.origin.cite()} holds a convolution, or an integral that is not over all of space, "
                "a part or a surface"
            )
        if space_order(found.integrand) > 1:
            raise Unsupported(f"{relation.origin.cite()} integrates a second derivative")
        return found

    def _iterated(self, relation: Relation, term: Expr) -> IntegralFunctional | None:
        """Returns nested one-dimensional integrals as a functional, or None if they do not make one.

        They must run between the bounds of all coordinates of space, or of all but one that is fixed.

        An `Integral` has an integrand, a dummy variable such as x#1 for x, and two limits. A field under it is `at`
        that variable.
        """
        statement = self._statement
        bound: dict[str, Expr] = {}
        parameters = {symbol(name): sympy.Float(value) for name, value in statement.parameters.items()}
        while term.func == Integral:
            term, variable, *limits = term.args
            name = variable.name.partition("#")[0]
            ends = [limit.xreplace(parameters) for limit in limits]
            if name not in statement.space or not all(end.is_number for end in ends):
                return None
            if tuple(map(float, ends)) != statement.domain[name]:
                return None
            bound[name] = variable
        jets = jets_in(term)
        places = {(name, at) for jet in jets for name, at in jet.at if isinstance(at, float)}
        fixed = places | {item for item in relation.fixed.items() if item[0] not in bound}
        if len(fixed) > 1 or {*bound, *dict(fixed)} != set(statement.space):
            return None
        if any(set(bound) - set(dict(jet.at)) for jet in jets if self._has_space(jet)):
            return None  # a field that follows the point of evaluation
        if term.has(*map(symbol, bound)):
            return None
        renamed = {variable: symbol(name) for name, variable in bound.items()}
        renamed |= {jet.symbol: replace(jet, at=()).symbol for jet in jets}
        stretch = dict(zip(statement.space, stretches(statement)))
        factor = sympy.Mul(*(stretch[name] for name, _ in fixed))  # which the measure of a surface divides by
        return IntegralFunctional(factor * term.xreplace(renamed), S.One, None, tuple(fixed))

"""An expression of fields on torch, with its derivative by every value that it reads from them.

With those partials, the Jacobian by any network's weights follows from the chain rule, without autograd.

A jet variable is the symbol of a field or of one of its derivatives, and a jet is their values at some points. A row is
one point at which the expression is evaluated. A field is pinned where it is read at a fixed coordinate, as in u(0, t).
A group is the jet variables that read one field at one place. On a surface, `sides` holds each row's normal and the
point just across. A divisor is a subexpression whose zero may be a pole.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from sympy import Dummy, Expr
from torch import Tensor

from pdsl.compiler.discontinuities.breaks import breaks, is_jump
from pdsl.compiler.enclosure.subterms import denominator, signed, subterms
from pdsl.compiler.integrals import local_jet_variables, with_true_normals
from pdsl.compiler.residuals.surfaces import side_symbols, stepped_aside
from pdsl.compiler.surface_rules import space_rule
from pdsl.fields.base import Floats
from pdsl.fields.formula import Order
from pdsl.fields.network import order_of
from pdsl.kernel.evaluator import Kernel
from pdsl.language.calculus import bound_coordinates
from pdsl.language.statement import Statement
from pdsl.language.symbols import If, JetVariable, SpaceIntegral, jet_variables, nonlocal_terms, partial, symbol
from pdsl.numerics.polynomials import gauss

Reader = Callable[[str, Tensor, Sequence[Order]], Tensor]  # a field's name, points and derivatives to its jet
Parameters = Mapping[str, Tensor] | None  # values that stand in for the statement's own

# Between these two shares of a step from the zero of a divisor, a pole grows far more than `_POLE_GROWTH` times.
_GAPS = (1e-4, 1e-9)
_POLE_GROWTH = 10
_PANELS = 3  # of an integral
_WANDER = 0.1  # of the longer side of an integral's first cut: how far its second cut strays from the middle
_SCRAMBLE = 1e3  # a wavenumber at which that stray is as good as random from one row to the next


class JetSample(NamedTuple):
    """Derivatives of one field at some points, and the expression's partials by them: both are (orders, points).

    Under integrals there are several points to a row, one after another.
    """

    field: str
    points: Tensor
    orders: tuple[Order, ...]
    values: Tensor
    partials: Tensor
    pinned: bool  # read at a fixed place, and not at the row's own

    def times(self, rows: Tensor) -> "JetSample":
        """The sample for the expression times a number per row. A slope that is not finite, as of sqrt at 0, is 0."""
        repeats = self.points.shape[0] // rows.shape[0]
        partials = self.partials * (rows.repeat_interleave(repeats) if repeats > 1 else rows)
        return self._replace(partials=partials.nan_to_num(0.0, 0.0, 0.0))


class Pointwise:
    """Evaluates an expression whose only nonlocal terms are integrals. `variables` name the columns of its points.

    It is `linear` in the fields or not, `uniform` if a given state has the same partials at every point, and `kinked`
    if it switches with the fields without jumping. `order` is that of its highest derivative.
    """

    def __init__(self, statement: Statement, expression: Expr, variables: tuple[str, ...]) -> None:
        """Compiles the expression with its partials, and a quadrature for each of its integrals.

        `_orders` and `_pinned` have, for each group, the derivatives that it reads and whether it is pinned.
        """
        self._statement = statement
        self._variables = variables
        structure = _analysed(expression)
        self._groups = structure.groups
        self._integrals = [
            (_SpaceQuadrature if isinstance(term, SpaceIntegral) else _PanelQuadrature)(statement, term, variables)
            for term in structure.integrals
        ]
        self._reads_sides = any(item.name in structure.names for item in side_symbols(statement))
        places = [*map(symbol, variables), *(side_symbols(statement) if self._reads_sides else ())]
        inputs = [*places, *structure.read]
        self._kernel = Kernel(statement, [expression, *structure.partials], inputs)
        divisors = () if self._integrals else _divisors(expression)
        self._divisors = Kernel(statement, divisors, inputs) if divisors else None
        self._orders = [
            tuple(order_of(jet.derivative, statement.fields[source.field]) for jet in group)
            for source, group in self._groups.items()
        ]
        self._pinned = [any(not isinstance(place, str) for _, place in source.at) for source in self._groups]
        self.linear: bool = structure.linear and all(part.integrand.linear for part in self._integrals)
        self.uniform = not self._integrals and not any(item.has(*places) for item in structure.partials)
        # A jump does not count: its mean slope is a spike that would swamp Newton's step.
        self.kinked = not (structure.linear or self._integrals) and _only_kinks(statement, expression)
        self.order = max((len(jet.derivative) for jet in jet_variables(expression)), default=0)

    def __call__(
        self, read: Reader, points: Tensor, nodes: int, parameters: Parameters = None, sides: Tensor | None = None
    ) -> tuple[Tensor, list[JetSample]]:
        """The values, which carry no gradient, and what was read for them.

        Integrals take `nodes` to a panel. On a surface, `sides` has the values of `side_symbols` for each point.
        """
        fields = [source.field for source in self._groups]
        places = [self._place(source, points, sides) for source in self._groups]
        jets = list(map(read, fields, places, self._orders))
        integrals = [integral(read, points, nodes, parameters) for integral in self._integrals]
        inputs = [*self._columns(points, sides), *(row for jet in jets for row in jet.detach().unbind())]
        inputs += [values for values, _ in integrals]
        outputs = _stacked(self._kernel.on_torch(*inputs, parameters=parameters), points)
        values, *by_jets, by_integrals = outputs.split_with_sizes([1, *map(len, self._orders), len(integrals)])
        samples = list(map(JetSample, fields, places, self._orders, jets, by_jets, self._pinned))
        for slope, (_, inner) in zip(by_integrals, integrals):
            samples += [sample.times(slope) for sample in inner]
        return values[0], samples

    def secants(
        self, points: Tensor, sides: Tensor | None, samples: list[JetSample], steps: Sequence[Tensor]
    ) -> list[JetSample]:
        """The samples with their partials replaced by central differences, which average the slope across a kink.

        `steps` has, for each sample, the step in each of its derivatives.
        """
        state = torch.cat([sample.values for sample in samples])
        sizes = torch.cat(list(steps))
        moved = state[:, None] + torch.cat([sizes.diag(), -sizes.diag()], 1)[..., None]
        above, below = self._kernel.on_torch(*self._columns(points, sides), *moved.unbind())[0].chunk(2)
        slopes = ((above - below) / (2 * sizes[:, None])).split([len(sample.orders) for sample in samples])
        return [s._replace(partials=slope.where(slope.isfinite(), s.partials)) for s, slope in zip(samples, slopes)]

    def crosses_pole(
        self, points: Tensor, sides: Tensor | None, before: list[JetSample], after: list[JetSample]
    ) -> bool:
        """Whether at some point the straight way from one state to another passes where the expression is infinite."""
        divisors = self._divisors
        if divisors is None:
            return False
        from scipy.optimize.elementwise import find_root

        places = torch.stack(self._columns(points, sides)).cpu().numpy()
        start, end = (torch.cat([sample.values for sample in state]).cpu().numpy() for state in (before, after))

        def along(kernel: Kernel, shares: Floats | float, rows: Any = slice(None)) -> Floats:
            """A kernel's outputs at those shares of the way, for some rows."""
            state = start[:, rows] + shares * (end - start)[:, rows]
            return np.array(np.broadcast_arrays(*kernel(*places[:, rows], *state), state[0])[:-1])

        for index, changes_sign in enumerate(along(divisors, 0.0) * along(divisors, 1.0) < 0):
            if len(rows := np.flatnonzero(changes_sign)):

                def divisor(shares: Floats, rows: Floats, index: int = index) -> Floats:
                    return along(divisors, shares, rows.astype(int))[index]

                zeros = find_root(divisor, (0.0, 1.0), args=(rows,)).x
                # The zero of a divisor is no pole in sin(u)/u, or in a branch that is not taken.
                far, near = (np.abs(along(self._kernel, zeros * (1 - gap), rows)[0]) for gap in _GAPS)
                if (near > _POLE_GROWTH * far).any():
                    return True
        return False

    def _columns(self, points: Tensor, sides: Tensor | None) -> list[Tensor]:
        """The kernels' first inputs, which say where each row lies."""
        return [*points.unbind(1), *(sides.unbind(1) if self._reads_sides and sides is not None else ())]

    def _place(self, source: JetVariable, points: Tensor, sides: Tensor | None) -> Tensor:
        """The points at which a group reads its field: the rows' own, unless it is pinned or across the surface."""
        if source.outer and sides is not None:
            space = self._statement.space
            points = points.clone()
            points[:, [*map(self._variables.index, space)]] = sides[:, len(space) :]
        columns = [dict(source.at).get(name, name) for name in self._statement.fields[source.field]]
        if columns == list(self._variables):
            return points
        place = points.new_empty(len(points), len(columns))
        for axis, column in enumerate(columns):
            place[:, axis] = points[:, self._variables.index(column)] if isinstance(column, str) else column
        return place


class _PanelQuadrature:
    """An integral along one coordinate, by Gauss quadrature on three panels.

    One cut is at the row's own coordinate, where kernels peak or kink. The other moves from row to row, so that an
    error of quadrature shows as a residual that no smooth field can remove.
    """

    def __init__(self, statement: Statement, term: Expr, variables: tuple[str, ...]) -> None:
        """Compiles the integrand of the integral `term`, its limits, and the place of its first cut.

        `variables` name the columns of the rows' points. The integrand has the variable of integration as one more.
        """
        integrand, bound, lower, upper = term.args
        self.integrand = Pointwise(statement, integrand, (*variables, bound.name))
        along = min(bound_coordinates(term), default=None)
        own = symbol(along) if along else (lower + upper) / 2
        self._limits = Kernel(statement, [lower, upper, own], [*map(symbol, variables)])

    def __call__(
        self, read: Reader, points: Tensor, nodes: int, parameters: Parameters
    ) -> tuple[Tensor, list[JetSample]]:
        """The integral for each row, and what its integrand read, with the quadrature weights in the partials."""
        lower, upper, own = _stacked(self._limits.on_torch(*points.T, parameters=parameters), points)
        # The two cuts, as shares of the interval. The second lies near the middle of the first's longer side.
        first = torch.nan_to_num((own - lower) / (upper - lower), 0.5).clamp(0, 1)
        middle = 0.5 + _WANDER * torch.sin(_SCRAMBLE * first + _SCRAMBLE * points.sum(1))
        second = torch.where(first < 0.5, first + middle * (1 - first), middle * first)
        shares = torch.stack([0 * first, first.minimum(second), first.maximum(second), 0 * first + 1], 1)
        cuts = lower[:, None] + (upper - lower)[:, None] * shares
        places, weights = _unit_gauss(nodes, points.device)
        widths = cuts.diff(dim=1)[..., None]
        bound = (cuts[:, :-1, None] + widths * places).reshape(-1, 1)
        inner = torch.cat([points.repeat_interleave(_PANELS * nodes, 0), bound], 1)
        values, samples = self.integrand(read, inner, nodes, parameters)
        measure = (widths * weights).ravel()
        return (measure * values).view(len(points), -1).sum(1), [sample.times(measure) for sample in samples]


class _SpaceQuadrature:
    """An integral over the domain's space, a part of it or a surface, by one fixed rule of the domain."""

    def __init__(self, statement: Statement, term: SpaceIntegral, variables: tuple[str, ...]) -> None:
        """Makes the rule for the integral `term`, with cells that end at the data's jumps, and compiles the integrand.

        `variables` name the columns of the rows' points.
        """
        edges = {name: np.array(places) for name, places in breaks(statement).items() if name in statement.space}
        rule = space_rule(statement, term, edges, coarse=True)
        self._weights = rule.weights
        self._positions, self._sides = stepped_aside(statement, rule.positions, rule.normals)
        self._space = [variables.index(name) for name in statement.space]
        integrand = with_true_normals(statement, term.integrand * statement.volume_element)
        # The rule keeps to a `where` of space alone. One that holds time or a field is left to the integrand.
        if not {atom.name for atom in term.where.free_symbols} <= {*statement.space, *statement.parameters}:
            integrand *= term.where
        self.integrand = Pointwise(statement, integrand, variables)

    def __call__(
        self, read: Reader, points: Tensor, nodes: int, parameters: Parameters
    ) -> tuple[Tensor, list[JetSample]]:
        """The integral for each row, and what its integrand read, with the quadrature weights in the partials."""
        rows = len(points)
        inner = points.repeat_interleave(len(self._weights), 0)
        inner[:, self._space] = points.new_tensor(self._positions).repeat(rows, 1)
        values, samples = self.integrand(read, inner, nodes, parameters, points.new_tensor(self._sides).repeat(rows, 1))
        measure = points.new_tensor(self._weights).repeat(rows)
        return (measure * values).view(rows, -1).sum(1), [sample.times(measure) for sample in samples]


class _ExpressionStructure(NamedTuple):
    """What an expression reads, and its derivatives by that."""

    # The jet variables that one jet of a field serves, by the variable for the field's value at the same place.
    groups: Mapping[JetVariable, list[JetVariable]]
    integrals: list[Expr]
    read: tuple[Expr, ...]  # the jet variables, group by group, and then the integrals
    partials: list[Expr]  # by each of those
    linear: bool  # outside its integrals
    names: frozenset[str]  # of the symbols outside its integrals


@lru_cache(maxsize=512)
def _analysed(expression: Expr) -> _ExpressionStructure:
    """The symbolic work on an expression, which the windows of a march share."""
    groups: dict[JetVariable, list[JetVariable]] = {}
    for jet in local_jet_variables(expression):
        groups.setdefault(JetVariable(jet.field, (), jet.at, jet.outer), []).append(jet)
    integrals = nonlocal_terms(expression)
    read = (*(jet.symbol for group in groups.values() for jet in group), *integrals)
    partials = [partial(expression, item) for item in read]
    names = frozenset(atom.name for atom in expression.xreplace({term: Dummy() for term in integrals}).free_symbols)
    return _ExpressionStructure(groups, integrals, read, partials, not any(map(jet_variables, partials)), names)


@lru_cache(maxsize=512)
def _divisors(expression: Expr) -> list[Expr]:
    """What depends on the fields, and makes an operation infinite by vanishing."""
    found = (denominator(subterm.term) for subterm in subterms(expression))
    return list(dict.fromkeys(signed(divisor) for divisor in found if divisor is not None and jet_variables(divisor)))


def _only_kinks(statement: Statement, expression: Expr) -> bool:
    """Whether the expression switches with the fields, and does so without a jump."""
    moving = [term for term in expression.atoms(If) if jet_variables(term.args[0])]
    return bool(moving) and not any(is_jump(statement, term) for term in moving)


@cache
def _unit_gauss(count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The points and weights of a Gauss rule on [0, 1]."""
    places, weights = gauss(count)
    return torch.tensor((places + 1) / 2, device=device), torch.tensor(weights / 2, device=device)


def _stacked(outputs: Sequence[Tensor | float], points: Tensor) -> Tensor:
    """A kernel's outputs, some of which may be plain numbers, as (outputs, points)."""
    rows = points.new_empty(len(outputs), points.shape[0])
    for index, values in enumerate(outputs):
        rows[index] = values
    return rows

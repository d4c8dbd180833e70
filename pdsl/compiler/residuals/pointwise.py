"""An expression of fields on torch, with its derivative by every value that it reads from them."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from sympy import Expr
from torch import Tensor

from pdsl.compiler.discontinuities.breaks import is_jump
from pdsl.compiler.enclosure.subterms import denominator, signed, subterms
from pdsl.compiler.integrals import local_jet_variables
from pdsl.compiler.kernel import Kernel
from pdsl.fields.base import Floats
from pdsl.fields.formula import Order
from pdsl.fields.network import order_of
from pdsl.language.statement import Statement
from pdsl.language.symbols import If, JetVariable, jet_variables, nonlocal_terms, partial, symbol

At = tuple[tuple[str, float | str], ...]  # as in a `JetVariable`
Reader = Callable[[str, Tensor, Sequence[Order]], Tensor]  # a field's name, points and derivatives to its jet

_GAPS = (1e-4, 1e-9)  # of a step, from the zero of a divisor: between them a pole grows far more than tenfold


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
        """For the expression multiplied by a number per row. A slope that is not finite, as of sqrt at 0, is 0."""
        repeats = self.points.shape[0] // rows.shape[0]
        partials = self.partials * (rows.repeat_interleave(repeats) if repeats > 1 else rows)
        return self._replace(partials=partials.nan_to_num(0.0, 0.0, 0.0))


class Pointwise:
    """Evaluates an expression whose only nonlocal terms are integrals. `variables` name the columns of its points."""

    def __init__(self, statement: Statement, expression: Expr, variables: tuple[str, ...]) -> None:
        self._statement, self._variables = statement, variables
        self._groups, terms, read, partials, linear, self.uniform = _analysed(expression, variables)
        self._integrals = [_PanelQuadrature(statement, term, variables) for term in terms]
        self._kernel = Kernel(statement, [expression, *partials], [*map(symbol, variables), *read])
        self.linear: bool = linear and all(part.integrand.linear for part in self._integrals)
        # A jump does not count: its mean slope is a spike that would swamp Newton's step.
        self.kinked = not (linear or terms) and _only_kinks(statement, expression)
        inputs, divisors = [*map(symbol, variables), *read], _divisors(expression)
        self._divisors = Kernel(statement, divisors, inputs) if divisors and not terms else None
        self._orders = [
            tuple(order_of(jet.derivative, statement.fields[field]) for jet in group)
            for (field, _), group in self._groups.items()
        ]
        self.order = max((len(jet.derivative) for jet in jet_variables(expression)), default=0)
        self._pinned = [any(not isinstance(place, str) for _, place in at) for _, at in self._groups]

    def __call__(
        self, read: Reader, points: Tensor, nodes: int, parameters: Mapping[str, Tensor] | None = None
    ) -> tuple[Tensor, list[JetSample]]:
        """The values, which carry no gradient, and what was read for them. Integrals take `nodes` to a panel."""
        places = [self._place(points, *key) for key in self._groups]
        fields = [field for field, _ in self._groups]
        jets = list(map(read, fields, places, self._orders))
        integrals = [integral(read, points, nodes, parameters) for integral in self._integrals]
        inputs = [*points.unbind(1), *(row for jet in jets for row in jet.detach().unbind())]
        outputs = _rows(self._kernel.on_torch(*inputs, *(v for v, _ in integrals), parameters=parameters), points)
        values, *by_jets, by_integrals = outputs.split_with_sizes([1, *map(len, self._orders), len(integrals)])
        readings = list(map(JetSample, fields, places, self._orders, jets, by_jets, self._pinned))
        readings += [reading.times(by_integrals[i]) for i, (_, inner) in enumerate(integrals) for reading in inner]
        return values[0], readings

    def secants(self, points: Tensor, readings: list[JetSample], steps: Sequence[Tensor]) -> list[JetSample]:
        """The readings with central differences for partials. `steps` has a number for each derivative of each."""
        state, sizes = torch.cat([reading.values for reading in readings]), torch.cat(list(steps))
        moved = state[:, None] + torch.cat([sizes.diag(), -sizes.diag()], 1)[..., None]
        above, below = self._kernel.on_torch(*points.unbind(1), *moved.unbind())[0].chunk(2)
        slopes = ((above - below) / (2 * sizes[:, None])).split([len(reading.orders) for reading in readings])
        return [r._replace(partials=slope.where(slope.isfinite(), r.partials)) for r, slope in zip(readings, slopes)]

    def crosses_pole(self, points: Tensor, before: list[JetSample], after: list[JetSample]) -> bool:
        """Whether at some point the straight way from one state to another passes where the expression is infinite."""
        if self._divisors is None:
            return False
        from scipy.optimize.elementwise import find_root

        places = points.T.cpu().numpy()
        start, end = (torch.cat([reading.values for reading in state]).cpu().numpy() for state in (before, after))

        def along(kernel: Kernel, shares: Floats | float, rows: Any = slice(None)) -> Floats:
            state = start[:, rows] + shares * (end - start)[:, rows]
            return np.array(np.broadcast_arrays(*kernel(*places[:, rows], *state), state[0])[:-1])

        for index, changes in enumerate(along(self._divisors, 0.0) * along(self._divisors, 1.0) < 0):
            if len(rows := np.flatnonzero(changes)):
                zeros = find_root(
                    lambda shares, rows, index=index: along(self._divisors, shares, rows.astype(int))[index],
                    (0.0, 1.0),
                    args=(rows,),
                ).x
                # The zero of a divisor is no pole in sin(u)/u, or in a branch that is not taken.
                far, near = (np.abs(along(self._kernel, zeros * (1 - gap), rows)[0]) for gap in _GAPS)
                if (near > 10 * far).any():
                    return True
        return False

    def _place(self, points: Tensor, field: str, at: At) -> Tensor:
        sources = [dict(at).get(name, name) for name in self._statement.fields[field]]
        if sources == list(self._variables):
            return points
        place = points.new_empty(len(points), len(sources))
        for axis, source in enumerate(sources):
            place[:, axis] = points[:, self._variables.index(source)] if isinstance(source, str) else source
        return place


class _PanelQuadrature:
    """Gauss quadrature on three panels.

    One cut is at the row's own coordinate, where kernels peak or kink. The other moves from row to row, so that an
    error of quadrature shows as a residual that no smooth field can remove.
    """

    def __init__(self, statement: Statement, term: Expr, variables: tuple[str, ...]) -> None:
        integrand, bound, lower, upper = term.args
        self.integrand = Pointwise(statement, integrand, (*variables, bound.name))
        along = next((name for jet in jet_variables(integrand) for name, at in jet.at if at == bound.name), None)
        own = symbol(along) if along else (lower + upper) / 2
        self._limits = Kernel(statement, [lower, upper, own], [*map(symbol, variables)])

    def __call__(
        self, read: Reader, points: Tensor, nodes: int, parameters: Mapping[str, Tensor] | None
    ) -> tuple[Tensor, list[JetSample]]:
        lower, upper, own = _rows(self._limits.on_torch(*points.T, parameters=parameters), points)
        first = torch.nan_to_num((own - lower) / (upper - lower), 0.5).clamp(0, 1)
        wander = 0.5 + 0.1 * torch.sin(1e3 * first + 1e3 * points.sum(1))
        second = torch.where(first < 0.5, first + wander * (1 - first), wander * first)
        shares = torch.stack([0 * first, first.minimum(second), first.maximum(second), 0 * first + 1], 1)
        cuts = lower[:, None] + (upper - lower)[:, None] * shares
        places, weights = _gauss(nodes, points.device)
        widths = cuts.diff(dim=1)[..., None]
        inner = (cuts[:, :-1, None] + widths * places).reshape(-1, 1)
        values, readings = self.integrand(
            read, torch.cat([points.repeat_interleave(3 * nodes, 0), inner], 1), nodes, parameters
        )
        measure = (widths * weights).ravel()
        return (measure * values).view(len(points), -1).sum(1), [reading.times(measure) for reading in readings]


class _ExpressionStructure(NamedTuple):
    groups: Mapping[tuple[str, At], list[JetVariable]]  # of jet variables that one jet of a field serves
    integrals: list[Expr]
    read: tuple[Expr, ...]
    partials: list[Expr]  # by each of those
    linear: bool  # outside its integrals
    uniform: bool  # a given state has the same partials at every point


@lru_cache(maxsize=512)
def _analysed(expression: Expr, variables: tuple[str, ...]) -> _ExpressionStructure:
    groups, integrals = dict[tuple[str, At], list[JetVariable]](), nonlocal_terms(expression)
    for jet in local_jet_variables(expression):
        groups.setdefault((jet.field, jet.at), []).append(jet)
    read = (*(jet.symbol for group in groups.values() for jet in group), *integrals)
    partials = [partial(expression, item) for item in read]
    uniform = not integrals and not any(item.has(*map(symbol, variables)) for item in partials)
    return _ExpressionStructure(groups, integrals, read, partials, not any(map(jet_variables, partials)), uniform)


@lru_cache(maxsize=512)
def _divisors(expression: Expr) -> list[Expr]:
    """What depends on the fields, and makes an operation infinite by vanishing."""
    found = (denominator(subterm.term) for subterm in subterms(expression))
    return list(dict.fromkeys(signed(divisor) for divisor in found if divisor is not None and jet_variables(divisor)))


def _only_kinks(statement: Statement, expression: Expr) -> bool:
    """Whether it switches with the fields, and does so without a jump."""
    moving = [term for term in expression.atoms(If) if jet_variables(term.args[0])]
    return bool(moving) and not any(is_jump(statement, term) for term in moving)


@cache
def _gauss(count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    places, weights = np.polynomial.legendre.leggauss(count)
    return torch.tensor((places + 1) / 2, device=device), torch.tensor(weights / 2, device=device)


def _rows(outputs: Sequence[Tensor | float], points: Tensor) -> Tensor:
    rows = points.new_empty(len(outputs), points.shape[0])
    for index, values in enumerate(outputs):
        rows[index] = values
    return rows

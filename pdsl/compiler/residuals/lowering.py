"""A statement as one vector of weighted residuals, with its Jacobian by the weights of any network."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from pdsl.compiler.integrals import as_plain_integrals
from pdsl.compiler.residuals.pointwise import Pointwise, Reader, Reading
from pdsl.compiler.residuals.sampling import Boxes, Sampler
from pdsl.compiler.scales import Scale, field_scales
from pdsl.fields.formula import Order
from pdsl.fields.network import Term
from pdsl.language.statement import TIME, Relation, Statement

_WAVENUMBER = 10.0  # of a typical error, per length of the domain
_FREQUENCY = 2.0  # the same in time, along which errors build up
_STIFFEST = 1e4  # times the gain of the time derivatives
_OVERRATED = 100.0  # times a row's gain at the present fields
_ENTRIES_AT_ONCE = 2**22


class Function(Protocol):
    """What stands for a field: see `Network.jet`."""

    def jet(self, points: Tensor, orders: Sequence[Order]) -> Tensor: ...


Functions = Mapping[str, Function]
Parameters = Mapping[str, Tensor] | None


@dataclass(frozen=True)
class Rows:
    """One relation at its points. `shares` are quadrature weights; the residual is multiplied by `weights`."""

    relation: Relation
    expression: Pointwise
    points: Tensor
    shares: Tensor
    weights: Tensor


@dataclass(frozen=True)
class Linearisation:
    """The weighted residual, and for each relation its number of rows and what it read from the fields."""

    residual: Tensor
    parts: list[tuple[int, list[Reading]]]

    def by_relation(self) -> Sequence[Tensor]:
        return self.residual.split([count for count, _ in self.parts])

    def columns(self, terms: Sequence[tuple[str, Term]]) -> Tensor:
        """The Jacobian by the weights of terms, each with the name of its field. They need not be in the fields yet."""
        widths = [len(term.network.weights) for _, term in terms]
        matrix = self.residual.new_zeros(len(self.residual), sum(widths))
        for (count, readings), rows in zip(self.parts, matrix.split([count for count, _ in self.parts])):
            for (name, term), block in zip(terms, rows.split(widths, 1)):
                for reading in readings:
                    if reading.field == name and block.numel():
                        _add_columns(block, term, reading, len(reading.points) // count)
        return matrix


def _add_columns(block: Tensor, term: Term, reading: Reading, repeats: int) -> None:
    step = max(1, _ENTRIES_AT_ONCE // (repeats * block.shape[1]))
    pieces = zip(block.split(step), reading.points.split(step * repeats), reading.partials.split(step * repeats, 1))
    for rows, points, partials in pieces:
        columns = term.jacobian(points, reading.orders, partials)
        rows += columns if repeats == 1 else columns.view(len(rows), repeats, -1).sum(1)


@dataclass(frozen=True)
class Batch:
    """Collocation points for every relation. The squared norm of the residual is the loss."""

    parts: list[Rows]
    nodes: int  # of quadrature in each panel of an integral

    @cached_property
    def points(self) -> Tensor:
        return torch.cat([part.points for part in self.parts])

    def linearise(self, fields: Functions, parameters: Parameters = None) -> Linearisation:
        def read(name: str, points: Tensor, orders: Sequence[Order]) -> Tensor:
            return fields[name].jet(points, orders)

        residuals, parts = [], []
        for part in self.parts:
            values, readings = part.expression(read, part.points, self.nodes, parameters)
            residuals.append(values * part.weights)
            parts.append((len(values), [reading.times(part.weights) for reading in readings]))
        return Linearisation(torch.cat(residuals), parts)

    def residual(self, fields: Functions, parameters: Parameters = None) -> Tensor:
        """The weighted residual, which autograd can differentiate once, by the fields' weights and by `parameters`."""
        linear = self.linearise(fields, parameters)
        changes = []
        for count, readings in linear.parts:
            change = linear.residual.new_zeros(count)
            # The symbolic partials carry the gradient: autograd gives NaN through the unused branch of an `if`.
            for reading in (reading for reading in readings if reading.values.requires_grad):
                moved = reading.partials.detach() * (reading.values - reading.values.detach())
                change = change + moved.sum(0).view(count, -1).sum(1)
            changes.append(change)
        return linear.residual + torch.cat(changes)

    def chunks(self, rows: int) -> Iterator["Batch"]:
        """The same rows in the same order, in batches of at most that many."""
        gathered: list[Rows] = []
        for part in self.parts:
            for points, shares, weights in zip(*(t.split(rows) for t in (part.points, part.shares, part.weights))):
                if sum(len(other.points) for other in gathered) + len(points) > rows:
                    yield Batch(gathered, self.nodes)
                    gathered = []
                gathered.append(replace(part, points=points, shares=shares, weights=weights))
        yield Batch(gathered, self.nodes)


class Residuals:
    """Compiles a statement's equations and conditions.

    Each row is divided by what an error of one `Scale.size` in its fields would change it by, so the residual has no
    units and no relation needs a weight. With `weighted` false the loss is the plain sum of mean squares.
    """

    def __init__(
        self,
        statement: Statement,
        scales: Mapping[str, Scale] | None = None,
        device: str = "cpu",
        weighted: bool = True,
    ) -> None:
        self.statement, self.scales, self.device = statement, scales or field_scales(statement), device
        self._weighted = weighted
        self.samplers = [Sampler(statement, relation) for relation in statement.relations]
        self._expressions = [
            Pointwise(statement, as_plain_integrals(statement, relation.residual), statement.coordinates)
            for relation in statement.relations
        ]
        self.linear = all(expression.linear for expression in self._expressions)

    def sample(
        self,
        counts: int | Sequence[int],
        random: np.random.Generator,
        boxes: Boxes | None = None,
        spacing: str = "adaptive",
        nodes: int = 16,
        fields: Functions | None = None,
    ) -> Batch:
        """Fresh points: a count for each relation, or one for the equations, of which each condition gets a part.

        With the present `fields`, rows gain weight where typical states would overrate their terms.
        """
        if isinstance(counts, int):
            full = len(self.statement.domain)
            counts = [counts if sampler.dimensions == full else 16 + counts // 8 for sampler in self.samplers]
        parts = []
        for relation, sampler, expression, count in zip(
            self.statement.relations, self.samplers, self._expressions, counts, strict=True
        ):
            points, shares = (torch.tensor(a, device=self.device) for a in sampler.draw(count, random, boxes, spacing))
            if len(points):
                gains = self._gains(expression, points, fields) if self._weighted else 1.0
                parts.append(Rows(relation, expression, points, shares, shares.sqrt() / gains))
        return Batch(parts, nodes)

    def _gains(self, expression: Pointwise, points: Tensor, fields: Functions | None) -> Tensor:
        """Taken at typical states, and never raised by the solution, so that a fit cannot shrink its own weights."""
        gains = []
        for sign in (1.0,) if expression.linear else (0.5, -0.5):

            def typical(name: str, points: Tensor, orders: Sequence[Order], sign: float = sign) -> Tensor:
                levels = [sign * self._size(name, o, 0.1) + self.scales[name].offset * (not any(o)) for o in orders]
                return points.new_tensor(levels)[:, None].expand(-1, len(points))

            gains.append(self._gain(expression, points, typical))
        gain = torch.stack(gains).nanmean(0)
        if fields and not expression.linear:  # an exponential may be astronomical at a typical state
            present = self._gain(expression, points, lambda name, *where: fields[name].jet(*where))
            gain = torch.where(present > 0, gain.fmin(_OVERRATED * present), gain)
        usual = torch.where(gain > 0, gain, torch.nan).nanmedian().nan_to_num(1.0)
        return torch.where(gain.isnan(), usual, gain.maximum(1e-3 * usual))

    def _gain(self, expression: Pointwise, points: Tensor, read: Reader) -> Tensor:
        total, in_time = points.new_zeros(2, len(points))
        readings = expression(read, points, 4)[1]
        # A trial function's boundary values cancel part of its network, so they add nothing to its gain.
        local = {reading.field for reading in readings if not reading.pinned}
        for reading in (reading for reading in readings if not (reading.pinned and reading.field in local)):
            sizes = points.new_tensor([self._size(reading.field, order) for order in reading.orders])
            parts = (sizes[:, None] * reading.partials.abs()).view(len(sizes), len(points), -1).sum(2)
            own = self.statement.fields[reading.field]
            total += parts.sum(0)
            in_time += sum(part for part, order in zip(parts, reading.orders) if dict(zip(own, order)).get(TIME))
        # Fast terms that cancel must not hide the slow change that they leave.
        total = torch.where(in_time > 0, total.minimum(_STIFFEST * in_time), total)
        return total.nan_to_num(torch.nan, torch.nan)

    def _size(self, field: str, order: Order, share: float = 1.0) -> float:
        rates = [
            (_FREQUENCY if name == TIME else _WAVENUMBER) / self.statement.length(name)
            for name in self.statement.fields[field]
        ]
        return self.scales[field].size * prod((share * rate) ** count for rate, count in zip(rates, order))

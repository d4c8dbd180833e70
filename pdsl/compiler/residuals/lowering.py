"""A statement as one vector of weighted residuals, with its Jacobian by the weights of any network."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from pdsl.compiler.integrals import as_plain_integrals
from pdsl.compiler.lengthscales.grading import grading_of
from pdsl.compiler.lengthscales.layers import Layer
from pdsl.compiler.residuals.pointwise import JetSample, Pointwise, Reader
from pdsl.compiler.residuals.sampling import Sampler, SamplingBoxes
from pdsl.compiler.scales import Scale, field_scales
from pdsl.fields.formula import Order
from pdsl.fields.network import Term
from pdsl.language.statement import TIME, Relation, Statement

_WAVENUMBER = 10.0  # of a typical error, per length of the domain
_FREQUENCY = 2.0  # the same in time, along which errors build up
_STIFFEST = 1e4  # times the gain of the time derivatives
_OVERRATED = 100.0  # times a row's gain at the present fields
_ENTRIES_AT_ONCE = 2**22


class FieldFunction(Protocol):
    """What stands for a field: see `Network.jet`."""

    def jet(self, points: Tensor, orders: Sequence[Order]) -> Tensor: ...


FieldFunctions = Mapping[str, FieldFunction]
Parameters = Mapping[str, Tensor] | None
Evaluation = tuple[Tensor, list[JetSample]]  # of a `Pointwise`
RowWeighting = Callable[[Relation, Tensor], Tensor | float]  # a further weight for a relation's rows, from their points


@dataclass(frozen=True)
class CollocationRows:
    """One relation at its points. `shares` are quadrature weights; the residual is multiplied by `weights`."""

    relation: Relation
    expression: Pointwise
    points: Tensor
    shares: Tensor
    weights: Tensor


@dataclass(frozen=True)
class LinearisedResidual:
    """The weighted residual, and for each relation its number of rows and what it read from the fields."""

    residual: Tensor
    parts: list[tuple[int, list[JetSample]]]

    def by_relation(self) -> Sequence[Tensor]:
        return self.residual.split([count for count, _ in self.parts])

    def columns(self, terms: Sequence[tuple[str, Term]], tick: Callable[[], None] = lambda: None) -> Tensor:
        """The Jacobian by the weights of terms, each with the name of its field. They need not be in the fields yet."""
        widths, counts = [term.network.weights.shape[0] for _, term in terms], [count for count, _ in self.parts]
        matrix = self.residual.new_zeros(sum(counts), sum(widths))
        for (name, term), block, width in zip(terms, matrix.split_with_sizes(widths, 1), widths):
            for (count, readings), rows in zip(self.parts, block.split_with_sizes(counts)):
                for reading in readings:
                    if reading.field == name and count * width:
                        _add_columns(rows, term, reading, tick)
        return matrix

    @staticmethod
    def of(parts: Sequence[CollocationRows], evaluations: Iterable[Evaluation]) -> "LinearisedResidual":
        residuals, read = [], []
        for part, (values, readings) in zip(parts, evaluations):
            residuals.append(values * part.weights)
            read.append((values.shape[0], [reading.times(part.weights) for reading in readings]))
        return LinearisedResidual(torch.cat(residuals), read)


def _add_columns(block: Tensor, term: Term, reading: JetSample, tick: Callable[[], None]) -> None:
    count, width = block.shape
    repeats = reading.points.shape[0] // count
    step = max(1, _ENTRIES_AT_ONCE // (repeats * width))
    for start in range(0, count, step):
        tick()
        some = slice(start * repeats, (start + step) * repeats)
        columns = term.jacobian(reading.points[some], reading.orders, reading.partials[:, some])
        block[start : start + step].add_(columns if repeats == 1 else columns.view(-1, repeats, width).sum(1))


@dataclass(frozen=True)
class CollocationBatch:
    """Collocation points for every relation. The squared norm of the residual is the loss."""

    parts: list[CollocationRows]
    nodes: int  # of quadrature in each panel of an integral

    @cached_property
    def points(self) -> Tensor:
        return torch.cat([part.points for part in self.parts])

    def linearise(self, fields: FieldFunctions, parameters: Parameters = None) -> LinearisedResidual:
        read = _reader(fields)
        evaluations = (part.expression(read, part.points, self.nodes, parameters) for part in self.parts)
        return LinearisedResidual.of(self.parts, evaluations)

    def residual(self, fields: FieldFunctions, parameters: Parameters = None) -> Tensor:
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

    def crosses_pole(self, before: LinearisedResidual, after: LinearisedResidual) -> bool:
        """Whether a step between two states passes a pole, beyond which lie solutions that mean nothing."""
        return any(
            part.expression.crosses_pole(part.points, first, last)
            for part, (_, first), (_, last) in zip(self.parts, before.parts, after.parts)
        )

    def chunks(self, rows: int) -> Iterator["CollocationBatch"]:
        """The same rows in the same order, in batches of at most that many."""
        gathered: list[CollocationRows] = []
        for part in self.parts:
            for points, shares, weights in zip(*(t.split(rows) for t in (part.points, part.shares, part.weights))):
                if sum(len(other.points) for other in gathered) + len(points) > rows:
                    yield CollocationBatch(gathered, self.nodes)
                    gathered = []
                gathered.append(replace(part, points=points, shares=shares, weights=weights))
        yield CollocationBatch(gathered, self.nodes)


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
        layers: Sequence[Layer] = (),
    ) -> None:
        self.statement, self.scales, self.device = statement, scales or field_scales(statement), device
        self._weighted, self._layers, self._grading = weighted, layers, grading_of(statement)
        self.samplers = [Sampler(statement, relation) for relation in statement.relations]
        self._expressions = [
            Pointwise(statement, as_plain_integrals(statement, relation.residual), statement.coordinates)
            for relation in statement.relations
        ]
        self.linear = all(expression.linear for expression in self._expressions)
        self.kinked = any(expression.kinked for expression in self._expressions)
        self._uniform_gains: dict[Pointwise, Tensor] = {}
        self._sizes: dict[tuple[str, tuple[Order, ...]], Tensor] = {}

    def sample(
        self,
        counts: int | Sequence[int],
        random: np.random.Generator,
        boxes: SamplingBoxes | None = None,
        spacing: str = "adaptive",
        nodes: int = 16,
    ) -> CollocationBatch:
        """Fresh points: a count for each relation, or one for the equations, of which each condition gets a part."""
        if isinstance(counts, int):
            full = len(self.statement.domain)
            counts = [counts if sampler.dimensions == full else 16 + counts // 8 for sampler in self.samplers]
        parts = self._drawn(counts, random, boxes, spacing)
        return CollocationBatch([self._weighed(part) for part in parts], nodes)

    def probe(
        self,
        fields: FieldFunctions,
        counts: Sequence[int],
        random: np.random.Generator,
        boxes: SamplingBoxes,
        nodes: int,
        easing: RowWeighting,
    ) -> tuple[CollocationBatch, LinearisedResidual]:
        """Fresh points, and the fields' residual there. Rows gain weight where typical states overrate their terms."""
        parts, evaluations, read = [], [], _reader(fields)
        for part in self._drawn(counts, random, boxes, "adaptive"):
            evaluations.append(part.expression(read, part.points, nodes))
            parts.append(self._weighed(part, evaluations[-1][1], easing(part.relation, part.points)))
        return CollocationBatch(parts, nodes), LinearisedResidual.of(parts, evaluations)

    def blurred(self, batch: CollocationBatch, fields: FieldFunctions, reach: float) -> LinearisedResidual:
        """With the mean slopes of kinked terms over errors of that size."""
        evaluations = []
        for part in batch.parts:
            values, readings = part.expression(_reader(fields), part.points, batch.nodes)
            if part.expression.kinked:
                steps = [reach * self._sizes_of(reading)[0] for reading in readings]
                readings = part.expression.secants(part.points, readings, steps)
            evaluations.append((values, readings))
        return LinearisedResidual.of(batch.parts, evaluations)

    def _drawn(
        self, counts: Sequence[int], random: np.random.Generator, boxes: SamplingBoxes | None, spacing: str
    ) -> Iterator[CollocationRows]:
        """Weighted for quadrature alone."""
        for relation, sampler, expression, count in zip(
            self.statement.relations, self.samplers, self._expressions, counts, strict=True
        ):
            drawn = sampler.draw(count, random, boxes, spacing, self._layers)
            points, shares = (torch.tensor(part, device=self.device) for part in drawn)
            if points.numel():
                yield CollocationRows(relation, expression, points, shares, shares.sqrt())

    def _weighed(
        self, part: CollocationRows, present: Sequence[JetSample] = (), easing: Tensor | float = 1.0
    ) -> CollocationRows:
        """Gains are taken at typical states, and never raised by the solution, so a fit cannot shrink its weights."""
        if not self._weighted:
            return part
        expression, stretch = part.expression, None
        if self._grading:
            stretch = part.points.new_tensor(self._grading.stretch(part.points.cpu().numpy()))
            part = replace(part, weights=self._graded_shares(part, stretch).sqrt())
        if not expression.uniform or self._grading:
            gain = self._typical_gain(expression, part.points, stretch)
        elif expression in self._uniform_gains:
            gain = self._uniform_gains[expression]
        else:
            gain = self._uniform_gains[expression] = self._typical_gain(expression, part.points[:1], None)
        if present and not expression.linear:  # an exponential may be astronomical at a typical state
            now = self._gain(present, part.points, stretch)
            gain = torch.where(now > 0, gain.fmin(_OVERRATED * now), gain)
        far = gain if stretch is None else gain / stretch.amax(1) ** expression.order
        usual = torch.where(gain > 0, far, torch.nan).nanmedian().nan_to_num(1.0)
        gain = torch.where(gain.isnan(), usual, gain.maximum(1e-3 * usual))
        return replace(part, weights=part.weights * easing / gain)

    def _graded_shares(self, part: CollocationRows, stretch: Tensor) -> Tensor:
        """The measure in which every doubling of the distance from a small part of the boundary counts alike."""
        free = [axis for axis, name in enumerate(self.statement.domain) if name in part.relation.free]
        shares = part.shares * stretch[:, free].prod(1)
        if not part.relation.surface:
            return shares
        shares = shares / stretch.amax(1)
        return shares / shares.sum()

    def _typical_gain(self, expression: Pointwise, points: Tensor, stretch: Tensor | None) -> Tensor:
        gains = []
        for sign in (1.0,) if expression.linear else (0.5, -0.5):

            def typical(name: str, points: Tensor, orders: Sequence[Order], sign: float = sign) -> Tensor:
                levels = [sign * self._size(name, o, 0.1) + self.scales[name].offset * (not any(o)) for o in orders]
                return points.new_tensor(levels)[:, None].expand(-1, points.shape[0])

            gains.append(self._gain(expression(typical, points, 4)[1], points, stretch))
        return torch.stack(gains).nanmean(0)

    def _gain(self, readings: Sequence[JetSample], points: Tensor, stretch: Tensor | None) -> Tensor:
        count = points.shape[0]
        gains = points.new_zeros(2, count)
        # A trial function's boundary values cancel part of its network, so they add nothing to its gain.
        local = {reading.field for reading in readings if not reading.pinned}
        for reading in (reading for reading in readings if not (reading.pinned and reading.field in local)):
            partials = reading.partials.abs()
            if stretch is not None and not reading.pinned and partials.shape[1] == count:
                axes = [*map(self.statement.coordinates.index, self.statement.fields[reading.field])]
                partials = partials * (stretch[:, axes] ** stretch.new_tensor(reading.orders)[:, None]).prod(2)
            gains += (self._sizes_of(reading) @ partials).view(2, count, -1).sum(2)
        total, in_time = gains.unbind()
        if stretch is not None:
            in_time = in_time * stretch.amax(1) ** 2  # near a small part diffusion is quick, and no slow change hides
        # Fast terms that cancel must not hide the slow change that they leave.
        total = torch.where(in_time > 0, total.minimum(_STIFFEST * in_time), total)
        return total.nan_to_num(torch.nan, torch.nan)

    def _sizes_of(self, reading: JetSample) -> Tensor:
        """A row with a typical error's size in each derivative that is read, and one with only those in time."""
        if (key := (reading.field, reading.orders)) not in self._sizes:
            own, sizes = self.statement.fields[reading.field], [self._size(reading.field, o) for o in reading.orders]
            timed = [size * bool(dict(zip(own, order)).get(TIME)) for size, order in zip(sizes, reading.orders)]
            self._sizes[key] = reading.partials.new_tensor([sizes, timed])
        return self._sizes[key]

    def _size(self, field: str, order: Order, share: float = 1.0) -> float:
        rates = [
            (_FREQUENCY if name == TIME else _WAVENUMBER) / self.statement.length(name)
            for name in self.statement.fields[field]
        ]
        return self.scales[field].size * prod((share * rate) ** count for rate, count in zip(rates, order))


def _reader(fields: FieldFunctions) -> Reader:
    return lambda name, points, orders: fields[name].jet(points, orders)

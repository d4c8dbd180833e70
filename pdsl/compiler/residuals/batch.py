"""Collocation points for every relation, and the weighted residual and its Jacobian on them.

A relation is an equation or a condition, and each of its points gives one row of the residual. A field's jet is its
values and derivatives at some points, as (derivatives, points). A `JetSample` holds a jet that a residual read, with
the residual's partial derivatives by it. A `Term` is one of the networks, each times an optional factor, that sum to a
field. `tick` is called often, so that the caller can abort.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol, Self

import numpy as np
import torch
from torch import Tensor

from pdsl.compiler.residuals.pointwise import JetSample, Parameters, Pointwise, Reader
from pdsl.fields.base import Floats
from pdsl.fields.formula import Order
from pdsl.fields.network import Term
from pdsl.language.statement import Relation
from pdsl.numerics.arrays import slices

_ENTRIES_AT_ONCE = 2**22  # of a Jacobian, which bounds the memory that integrals multiply


class FieldFunction(Protocol):
    """What stands for a field: see `Network.jet`."""

    def jet(self, points: Tensor, orders: Sequence[Order]) -> Tensor: ...


FieldFunctions = Mapping[str, FieldFunction]
Evaluation = tuple[Tensor, list[JetSample]]  # a residual's values, and what it read from the fields


def reader(fields: FieldFunctions) -> Reader:
    """The fields as one function from a name, points and derivatives to that field's jet."""
    return lambda name, points, orders: fields[name].jet(points, orders)


@dataclass(frozen=True)
class CollocationRows:
    """One relation at its points. `shares` are quadrature weights; the residual is multiplied by `weights`.

    On an interface or the surface of a mesh, `sides` has each point's normal and its counterpart across the surface.
    """

    relation: Relation
    expression: Pointwise
    points: Tensor
    shares: Tensor
    weights: Tensor
    sides: Tensor | None = None

    def evaluated(self, read: Reader, nodes: int, parameters: Parameters = None) -> Evaluation:
        """The residual before it is weighted. Its integrals take `nodes` points to a panel."""
        return self.expression(read, self.points, nodes, parameters, self.sides)

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, rows: slice | Tensor) -> Self:
        """The same relation at some of its points."""
        sides = None if self.sides is None else self.sides[rows]
        return replace(
            self, points=self.points[rows], shares=self.shares[rows], weights=self.weights[rows], sides=sides
        )


@dataclass(frozen=True)
class LinearisedResidual:
    """The weighted residual, and for each relation its number of rows and what it read from the fields."""

    residual: Tensor
    parts: list[tuple[int, list[JetSample]]]

    @classmethod
    def of(cls, parts: Sequence[CollocationRows], evaluations: Iterable[Evaluation]) -> Self:
        """Multiplies each relation's evaluation by the weights of its rows, and joins them."""
        residuals = []
        read = []
        for part, (values, samples) in zip(parts, evaluations):
            residuals.append(values * part.weights)
            read.append((len(values), [sample.times(part.weights) for sample in samples]))
        return cls(torch.cat(residuals), read)

    @cached_property
    def norm(self) -> float:
        """The size of the residual, which is about the relative error that it stands for."""
        return float(self.squares.sum() ** 0.5)

    @cached_property
    def squares(self) -> Floats:
        """The square of each row, on the host."""
        return self.residual.detach().square().cpu().numpy()

    @property
    def worst(self) -> int:
        """The number of the relation with the largest residual, or of the first that has no finite one."""
        sums = [self.squares[rows].sum() for rows in slices(count for count, _ in self.parts)]
        return int(np.nan_to_num(sums, nan=np.inf, posinf=np.inf).argmax())

    def by_relation(self) -> Sequence[Tensor]:
        """The residual, split into the rows of each relation."""
        return self.residual.split([count for count, _ in self.parts])

    def columns(self, terms: Sequence[tuple[str, Term]], tick: Callable[[], None] = lambda: None) -> Tensor:
        """The Jacobian by the weights of terms, each with the name of its field. They need not be in the fields yet."""
        widths = [len(term.network.weights) for _, term in terms]
        counts = [count for count, _ in self.parts]
        matrix = self.residual.new_zeros(sum(counts), sum(widths))
        for (name, term), block, width in zip(terms, matrix.split_with_sizes(widths, 1), widths):
            for (count, samples), rows in zip(self.parts, block.split_with_sizes(counts)):
                for sample in samples:
                    if sample.field == name and count * width:
                        _add_columns(rows, term, sample, tick)
        return matrix


def _add_columns(block: Tensor, term: Term, sample: JetSample, tick: Callable[[], None]) -> None:
    """Adds to a block of the Jacobian what a term's weights do through one sample of its field, by the chain rule."""
    count, width = block.shape
    repeats = len(sample.points) // count  # an integral reads many points for each row
    step = max(1, _ENTRIES_AT_ONCE // (repeats * width))
    for start in range(0, count, step):
        tick()
        some = slice(start * repeats, (start + step) * repeats)
        columns = term.jacobian(sample.points[some], sample.orders, sample.partials[:, some])
        block[start : start + step].add_(columns if repeats == 1 else columns.view(-1, repeats, width).sum(1))


@dataclass(frozen=True)
class CollocationBatch:
    """Collocation points for every relation. The squared norm of the residual is the loss."""

    parts: list[CollocationRows]
    nodes: int  # of quadrature in each panel of an integral

    @cached_property
    def points(self) -> Tensor:
        """The point of each row of the residual."""
        return torch.cat([part.points for part in self.parts])

    @cached_property
    def _on_host(self) -> Floats:
        return torch.cat([self.points, torch.cat([part.shares for part in self.parts])[:, None]], 1).cpu().numpy()

    @property
    def places(self) -> Floats:
        """The same points, on the host."""
        return self._on_host[:, :-1]

    @property
    def shares(self) -> Floats:
        """The quadrature weight of each row, on the host."""
        return self._on_host[:, -1]

    def linearise(self, fields: FieldFunctions, parameters: Parameters = None) -> LinearisedResidual:
        """The fields' weighted residual, from which its Jacobian by any network's weights can be had."""
        read = reader(fields)
        return LinearisedResidual.of(self.parts, (part.evaluated(read, self.nodes, parameters) for part in self.parts))

    def residual(self, fields: FieldFunctions, parameters: Parameters = None) -> Tensor:
        """The weighted residual, which autograd can differentiate once, by the fields' weights and by `parameters`."""
        linear = self.linearise(fields, parameters)
        changes = []
        for count, samples in linear.parts:
            change = linear.residual.new_zeros(count)
            # The symbolic partials carry the gradient: autograd gives NaN through the unused branch of an `if`.
            for sample in (sample for sample in samples if sample.values.requires_grad):
                moved = sample.partials.detach() * (sample.values - sample.values.detach())
                change = change + moved.sum(0).view(count, -1).sum(1)
            changes.append(change)
        return linear.residual + torch.cat(changes)

    def crosses_pole(self, before: LinearisedResidual, after: LinearisedResidual) -> bool:
        """Whether a step between two states passes a pole, beyond which lie solutions that mean nothing."""
        return any(
            part.expression.crosses_pole(part.points, part.sides, first, last)
            for part, (_, first), (_, last) in zip(self.parts, before.parts, after.parts)
        )

    def chunks(self, rows: int) -> Iterator["CollocationBatch"]:
        """The same rows in the same order, in batches of at most that many."""
        gathered: list[CollocationRows] = []
        for part in self.parts:
            for start in range(0, len(part), rows):
                piece = part[start : start + rows]
                if sum(map(len, gathered)) + len(piece) > rows:
                    yield CollocationBatch(gathered, self.nodes)
                    gathered = []
                gathered.append(piece)
        yield CollocationBatch(gathered, self.nodes)

"""A model's residual on fixed collocation points, as a function of its weights alone.

Training evaluates it hundreds of times, so all that does not depend on the weights is computed once, and each network
runs once for the points of all relations. A relation is an equation or a condition, and has a row of the residual at
each of its points. A sample is the derivatives, or jet, of one field that a relation reads at one set of points.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from pdsl.compiler.residuals.batch import CollocationBatch, CollocationRows, LinearisedResidual
from pdsl.compiler.residuals.pointwise import JetSample
from pdsl.fields.network import Sampled, Term, closure
from pdsl.numerics.arrays import slices
from pdsl.numerics.cuda_graphs import graphed
from pdsl.solvers.neural.model import Model

_JACOBIAN_AT_ONCE = 2**23  # entries, which is 64 MB
_JACOBIAN_ON_A_DEVICE = 2**27  # 1 GB, which keeps a GPU busy
_LEAST_ROWS_AT_ONCE = 256  # fewer would waste the speed of matrix products


class Objective:
    """The `LeastSquares` problem of a model on a batch, in pieces whose Jacobians take a bounded memory."""

    def __init__(self, model: Model, batch: CollocationBatch) -> None:
        self.model = model
        self.batch = batch

    def residual(self, weights: Tensor) -> Tensor:
        return torch.cat([residual(weights)[0] for residual, _ in self._pieces])

    def chunks(self, weights: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields consecutive rows of the residual and of its Jacobian."""
        for _, linearised in self._pieces:
            residual, jacobian = linearised(weights)
            yield residual, jacobian

    def loss(self, weights: Tensor) -> Tensor:
        """The squared norm of the residual, which autograd can differentiate."""
        return self.batch.residual(self.model.with_weights(weights).fields).square().sum()

    @property
    def is_whole(self) -> bool:
        """Whether the Jacobian comes in one chunk."""
        return len(self._pieces) == 1

    @cached_property
    def _pieces(self) -> list[list[Callable[[Tensor], Sequence[Tensor]]]]:
        """For each piece, what gives its residual and what gives its Jacobian too."""
        weights = self.model.weights
        entries = _JACOBIAN_AT_ONCE if weights.is_cpu else _JACOBIAN_ON_A_DEVICE
        batches = self.batch.chunks(max(_LEAST_ROWS_AT_ONCE, entries // len(weights)))
        pieces = [_FixedRows(self.model, batch) for batch in batches]
        if len(pieces) > 1:  # graphs would hold all their Jacobians at once
            return [[piece.residual, piece.linearised] for piece in pieces]
        return [[graphed(function, weights.device) for function in (pieces[0].residual, pieces[0].linearised)]]


class _FieldSamples:
    """All samples of one field, as one jet at all their points. `rows` is the row that each point adds to."""

    def __init__(self, samples: Sequence[JetSample], rows: Sequence[Tensor]) -> None:
        self.orders = closure(tuple(order for sample in samples for order in sample.orders))
        self.points = torch.cat([sample.points for sample in samples])
        self.rows = torch.cat(list(rows))
        self.places = slices(len(sample.points) for sample in samples)
        self._channels = [[*map(self.orders.index, sample.orders)] for sample in samples]
        self.partials = self.points.new_zeros(len(self.orders), len(self.points))  # those of the linear relations

    def read(self, jet: Tensor, number: int) -> Tensor:
        """One sample's part of a jet at all points."""
        return torch.stack([jet[channel, self.places[number]] for channel in self._channels[number]])

    def write(self, partials: Tensor, number: int, own: Tensor) -> None:
        """Puts one sample's partials among those at all points."""
        for channel, row in zip(self._channels[number], own):
            partials[channel, self.places[number]] = row


class _SampledTerm(NamedTuple):
    """A term at the points of its field that it covers, which are all of them if `covered` is None."""

    field: str
    columns: slice  # of its weights, among the model's
    covered: Tensor | None
    evaluate: Sampled


class _NonlinearRows(NamedTuple):
    """A relation that must be evaluated anew for any weights. Each sample has the jet of the model's base alone."""

    part: CollocationRows
    rows: slice
    samples: list[tuple[JetSample, int]]  # each with its number among those of its field


class _FixedRows:
    """The rows of one batch. Those of a linear relation are a constant plus fixed multiples of the networks' jets."""

    def __init__(self, model: Model, batch: CollocationBatch) -> None:
        """Evaluates the relations once with the model's base alone, to learn what they read."""
        base = batch.linearise(model.base)
        self._constant = base.residual
        self._nodes = batch.nodes
        self._width = len(model.weights)
        self._nonlinear: list[_NonlinearRows] = []
        self._fields = self._gathered(batch, base, {name for name, _ in model.terms})
        self._terms = [
            self._sampled(name, term, columns)
            for (name, term), columns in zip(model.terms, model.columns)
            if name in self._fields
        ]
        self._terms = [term for term in self._terms if term.covered is None or len(term.covered)]
        # Each row reads its own point and no other, so that no rows need to be summed.
        self._is_aligned = all(
            [(sample.field, len(sample.points)) for sample in samples if sample.field == name] == [(name, count)]
            for count, samples in base.parts
            for name in self._fields
        )

    def _gathered(
        self, batch: CollocationBatch, base: LinearisedResidual, trained: set[str]
    ) -> dict[str, _FieldSamples]:
        """The samples of each field that is `trained`. The nonlinear relations are noted on the way."""
        found: dict[str, list[tuple[JetSample, Tensor, bool]]] = {}
        counts = [count for count, _ in base.parts]
        for part, (count, samples), rows in zip(batch.parts, base.parts, slices(counts)):
            numbered = []
            for sample in samples:
                numbered.append((sample, len(found.get(sample.field, ()))))
                if sample.field in trained:
                    read = len(sample.points)  # an integral reads many points for each row
                    own = torch.arange(read, device=sample.points.device) // (read // count) + rows.start
                    found.setdefault(sample.field, []).append((sample, own, part.expression.linear))
            if not part.expression.linear:
                self._nonlinear.append(_NonlinearRows(part, rows, numbered))
        fields = {}
        for name, items in found.items():
            fields[name] = field = _FieldSamples([item[0] for item in items], [item[1] for item in items])
            for number, (sample, _, is_linear) in enumerate(items):
                if is_linear:
                    field.write(field.partials, number, sample.partials)
        return fields

    def _sampled(self, name: str, term: Term, columns: slice) -> _SampledTerm:
        field = self._fields[name]
        covered = term.covers(field.points).nonzero()[:, 0] if term.cell or term.subdomain else None
        points = field.points if covered is None else field.points[covered]
        return _SampledTerm(name, columns, covered, term.sampled(points, field.orders))

    def residual(self, weights: Tensor) -> list[Tensor]:
        """The residual alone, in a list."""
        jets, _ = self._jets(weights)
        return [self._combined(jets, None)]

    def linearised(self, weights: Tensor) -> list[Tensor]:
        """The residual and its Jacobian."""
        jets, jacobians = self._jets(weights)
        partials = {name: field.partials.clone() for name, field in self._fields.items()}
        residual = self._combined(jets, partials)
        blocks = [
            jacobian(partials[term.field] if term.covered is None else partials[term.field][:, term.covered])
            for term, jacobian in zip(self._terms, jacobians)
        ]
        if self._is_aligned and len(blocks) == 1 and blocks[0].shape == (len(residual), self._width):
            return [residual, blocks[0]]
        matrix = residual.new_zeros(len(residual), self._width)
        for term, block in zip(self._terms, blocks):
            rows = self._fields[term.field].rows
            if self._is_aligned and term.covered is None:
                matrix[:, term.columns].add_(block)
            else:
                matrix[:, term.columns].index_add_(0, rows if term.covered is None else rows[term.covered], block)
        return [residual, matrix]

    def _jets(self, weights: Tensor) -> tuple[dict[str, Tensor], list[Callable[[Tensor], Tensor]]]:
        """The sum of each field's terms at its points, and what gives each term's Jacobian."""
        jets = {name: torch.zeros_like(field.partials) for name, field in self._fields.items()}
        jacobians = []
        for term in self._terms:
            jet, jacobian = term.evaluate(weights[term.columns])
            jacobians.append(jacobian)
            if term.covered is None:
                jets[term.field].add_(jet)
            else:
                jets[term.field].index_add_(1, term.covered, jet)
        return jets, jacobians

    def _combined(self, jets: dict[str, Tensor], partials: dict[str, Tensor] | None) -> Tensor:
        """The residual for these jets of the terms. The nonlinear relations' own are written into any `partials`."""
        residual = self._constant.clone()
        for name, field in self._fields.items():
            added = (field.partials * jets[name]).sum(0)
            if self._is_aligned:
                residual.add_(added)
            else:
                residual.index_add_(0, field.rows, added)
        for part, rows, samples in self._nonlinear:
            read = iter(
                sample.values + self._fields[sample.field].read(jets[sample.field], number)
                if sample.field in jets
                else sample.values
                for sample, number in samples
            )
            values, fresh = part.evaluated(lambda *_, read=read: next(read), self._nodes)
            residual[rows] = values * part.weights
            for sample, (_, number) in zip(fresh, samples):
                if partials and sample.field in partials:
                    own = sample.times(part.weights).partials
                    self._fields[sample.field].write(partials[sample.field], number, own)
        return residual

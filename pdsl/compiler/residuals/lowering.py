"""A statement as one vector of weighted residuals at collocation points: the loss of a physics-informed network.

Raissi, Perdikaris and Karniadakis, Physics-informed neural networks, J. Comput. Phys. 378 (2019).

A relation is an equation or a condition, and each of its points gives one row. A batch is such rows for all relations.
`Scale.size` is a field's typical variation. `boxes` are parts of the domain that get more points, and `nodes` is the
number of Gauss points in each panel of an integral. `easing` is a further weight, which lowers rows near a singular
corner. A term is kinked if it switches with the fields without a jump, as abs(u) does.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from pdsl.compiler.integrals import as_plain_integrals
from pdsl.compiler.lengthscales.layers import Layer
from pdsl.compiler.residuals.batch import (
    CollocationBatch,
    CollocationRows,
    FieldFunctions,
    LinearisedResidual,
    reader,
)
from pdsl.compiler.residuals.pointwise import Pointwise
from pdsl.compiler.residuals.row_scaling import RowScaling
from pdsl.compiler.residuals.sampling import Sampler, SamplingBoxes
from pdsl.compiler.residuals.surfaces import has_sides, on_both_sides
from pdsl.compiler.scales import Scale, field_scales
from pdsl.fields.base import Floats
from pdsl.language.statement import Relation, Statement

RowWeighting = Callable[[Relation, Tensor], Tensor | float]  # a further weight for a relation's rows, from their points

NODES = 16  # to a panel of an integral, unless the caller knows better


def points_for_a_condition(inner: int) -> int:
    """How many points a condition gets beside that many for an equation: a face has far fewer than its domain."""
    return 16 + inner // 8


class Residuals:
    """Compiles a statement's equations and conditions.

    Each row is divided by what an error of one `Scale.size` in its fields would change it by, so the residual has no
    units and no relation needs a weight. With `weighted` false the loss is the plain sum of mean squares. Thin `layers`
    get points of their own.
    """

    def __init__(
        self,
        statement: Statement,
        scales: Mapping[str, Scale] | None = None,
        device: str = "cpu",
        weighted: bool = True,
        layers: Sequence[Layer] = (),
    ) -> None:
        """Compiles each relation's residual, and makes a sampler for its points.

        `scales` are by field, and are estimated from the statement if not given. `device` is the torch device of the
        points. `linear` says whether all relations are linear in the fields, and `kinked` whether any has a kinked
        term.
        """
        self.statement = statement
        self.scales = scales or field_scales(statement)
        self.device = device
        self._weighted = weighted
        self._layers = layers
        self._scaling = RowScaling(statement, self.scales)
        self.samplers = [Sampler(statement, relation) for relation in statement.relations]
        self._expressions = [
            Pointwise(statement, as_plain_integrals(statement, relation.residual), statement.coordinates)
            for relation in statement.relations
        ]
        self.linear = all(expression.linear for expression in self._expressions)
        self.kinked = any(expression.kinked for expression in self._expressions)

    def sample(
        self,
        counts: int | Sequence[int],
        random: np.random.Generator,
        boxes: SamplingBoxes | None = None,
        spacing: str = "adaptive",
        nodes: int = NODES,
        weighted: bool = True,
    ) -> CollocationBatch:
        """Fresh points: a count for each relation, or one for the equations, of which each condition gets a part.

        With `weighted` false, these rows alone have the plain loss.
        """
        if isinstance(counts, int):
            full = len(self.statement.domain)
            counts = [counts if s.dimensions == full else points_for_a_condition(counts) for s in self.samplers]
        parts = list(self._drawn(counts, random, boxes, spacing))
        if weighted and self._weighted:
            parts = [self._scaling.scaled(part) for part in parts]
        return CollocationBatch(parts, nodes)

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
        return self._weighed(fields, self._drawn(counts, random, boxes, "adaptive"), nodes, easing)

    def on_rules(
        self, fields: FieldFunctions, rules: Sequence[tuple[Floats, Floats]]
    ) -> tuple[CollocationBatch, LinearisedResidual]:
        """As `probe`, on given points: for each relation, those of a quadrature rule with its weights."""
        parts = []
        for relation, expression, (places, weights) in zip(self.statement.relations, self._expressions, rules):
            shares = self._placed(weights)
            parts.append(CollocationRows(relation, expression, self._placed(places), shares, shares.sqrt()))
        return self._weighed(fields, parts, NODES, lambda *_: 1.0)

    def _weighed(
        self, fields: FieldFunctions, drawn: Iterable[CollocationRows], nodes: int, easing: RowWeighting
    ) -> tuple[CollocationBatch, LinearisedResidual]:
        """The rows with their weights for these fields, and the residual there."""
        parts = []
        evaluations = []
        for part in drawn:
            values, samples = part.evaluated(reader(fields), nodes)
            if self._weighted:
                part = self._scaling.scaled(part, samples, easing(part.relation, part.points))
            parts.append(part)
            evaluations.append((values, samples))
        return CollocationBatch(parts, nodes), LinearisedResidual.of(parts, evaluations)

    def blurred(self, batch: CollocationBatch, fields: FieldFunctions, reach: float) -> LinearisedResidual:
        """The residual, linearised with the mean slopes of its kinked terms over relative errors of size `reach`."""
        evaluations = []
        for part in batch.parts:
            values, samples = part.evaluated(reader(fields), batch.nodes)
            if part.expression.kinked:
                steps = [reach * self._scaling.error_sizes(sample)[0] for sample in samples]
                samples = part.expression.secants(part.points, part.sides, samples, steps)
            evaluations.append((values, samples))
        return LinearisedResidual.of(batch.parts, evaluations)

    def _drawn(
        self, counts: Sequence[int], random: np.random.Generator, boxes: SamplingBoxes | None, spacing: str
    ) -> Iterator[CollocationRows]:
        """Yields fresh rows for each relation that holds anywhere, weighted for quadrature alone."""
        relations = self.statement.relations
        for relation, sampler, expression, count in zip(
            relations, self.samplers, self._expressions, counts, strict=True
        ):
            places, weights = sampler.draw(count, random, boxes, spacing, self._layers)
            if not places.size:
                continue
            sides = None
            if relation.surface and has_sides(self.statement, relation.surface):
                places, beside = on_both_sides(self.statement, relation.surface, places)
                sides = self._placed(beside)
            points = self._placed(places)
            shares = self._placed(weights)
            yield CollocationRows(relation, expression, points, shares, shares.sqrt(), sides)

    def _placed(self, values: Floats) -> Tensor:
        """A copy on the device, for which the host does not wait."""
        return torch.from_numpy(np.array(values)).to(self.device, non_blocking=True)

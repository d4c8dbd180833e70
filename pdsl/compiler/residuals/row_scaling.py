"""Equilibration of the rows of a residual, in place of loss weights that a user would have to tune.

A row's gain is what a typical error changes it by: an error of one `Scale.size` in each field, which varies over a
part of the domain. Divided by its gain, a residual has no units, and is about the relative error that it stands for.

A row is one relation at one collocation point, and its share is its quadrature weight. A field's `Scale` has its
typical level, `offset`, and variation, `size`. A `JetSample` holds the derivatives of a field that the rows read, with
the rows' partial derivatives by them; it is `pinned` if read at a fixed place. Near a small part of the boundary,
`stretch`, as (points, coordinates), says how many times faster than elsewhere a field may vary.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod

import torch
from torch import Tensor

from pdsl.compiler.lengthscales.grading import grading_of
from pdsl.compiler.residuals.batch import CollocationRows
from pdsl.compiler.residuals.pointwise import JetSample, Pointwise
from pdsl.compiler.scales import Scale
from pdsl.fields.formula import Order
from pdsl.language.statement import TIME, Statement

_WAVENUMBER = 10.0  # of a typical error, per length of the domain
_FREQUENCY = 2.0  # the same in time, along which errors build up
_SMOOTHER = 0.1  # times those: how fast a typical state varies, as against its error
_TYPICAL_STATES = (0.5, -0.5)  # in sizes from the offset: where a nonlinear row's gain is taken
_TYPICAL_NODES = 4  # to a panel of an integral, which is enough for a magnitude
# Bounds on a row's gain.
_STIFFEST = 1e4  # times the gain of its time derivatives, so that fast terms that cancel do not hide slow change
_OVERRATED = 100.0  # times its gain at the present fields: an exponential may be astronomical at a typical state
_LEAST = 1e-3  # times its relation's usual gain, so that a coefficient that vanishes gives no row a huge weight


class RowScaling:
    """Gives the rows of one statement their weights."""

    def __init__(self, statement: Statement, scales: Mapping[str, Scale]) -> None:
        """Keeps the scales. `_grading` gives the stretch, and is false if no part of the boundary is small."""
        self._statement = statement
        self._scales = scales
        self._grading = grading_of(statement)
        self._uniform_gains: dict[Pointwise, Tensor] = {}
        self._sizes: dict[tuple[str, tuple[Order, ...]], Tensor] = {}

    def scaled(
        self, part: CollocationRows, present: Sequence[JetSample] = (), easing: Tensor | float = 1.0
    ) -> CollocationRows:
        """The rows with their weights divided by their gains, and multiplied by `easing`.

        `present` is what they read from the fields as those are now. That can lower a gain and never raise it, so a fit
        cannot shrink its own weights.
        """
        expression = part.expression
        stretch = None  # how many times faster than elsewhere a field may vary at each point, along each coordinate
        if self._grading:
            stretch = part.points.new_tensor(self._grading.stretch(part.points.cpu().numpy()))
            part = replace(part, weights=self._graded_shares(part, stretch).sqrt())
        if not expression.uniform or self._grading:
            gain = self._typical_gain(part, stretch)
        elif expression in self._uniform_gains:
            gain = self._uniform_gains[expression]
        else:
            gain = self._uniform_gains[expression] = self._typical_gain(part[:1], None)
        if present and not expression.linear:
            now = self._gain(present, part.points, stretch)
            gain = torch.where(now > 0, gain.fmin(_OVERRATED * now), gain)
        far = gain if stretch is None else gain / stretch.amax(1) ** expression.order
        usual = torch.where(gain > 0, far, torch.nan).nanmedian().nan_to_num(1.0)
        gain = torch.where(gain.isnan(), usual, gain.maximum(_LEAST * usual))
        return replace(part, weights=part.weights * easing / gain)

    def error_sizes(self, sample: JetSample) -> Tensor:
        """Two rows: a typical error's size in each derivative of the sample, and the same for only those in time."""
        key = sample.field, sample.orders
        if key not in self._sizes:
            own = self._statement.fields[sample.field]
            sizes = [self._size(sample.field, order) for order in sample.orders]
            timed = [size * bool(dict(zip(own, order)).get(TIME)) for size, order in zip(sizes, sample.orders)]
            self._sizes[key] = sample.partials.new_tensor([sizes, timed])
        return self._sizes[key]

    def _graded_shares(self, part: CollocationRows, stretch: Tensor) -> Tensor:
        """Quadrature weights in which each doubling of the distance from a small boundary part counts alike."""
        free = [axis for axis, name in enumerate(self._statement.domain) if name in part.relation.free]
        shares = part.shares * stretch[:, free].prod(1)
        if not part.relation.surface:
            return shares
        shares = shares / stretch.amax(1)
        return shares / shares.sum()

    def _typical_gain(self, part: CollocationRows, stretch: Tensor | None) -> Tensor:
        """Each row's gain, averaged over fields that lie to either side of their offsets."""
        gains = []
        for shift in (1.0,) if part.expression.linear else _TYPICAL_STATES:

            def typical(name: str, points: Tensor, orders: Sequence[Order], shift: float = shift) -> Tensor:
                """Stands in for a field: a typical value of each derivative at all points, as (orders, points)."""
                offset = self._scales[name].offset
                levels = [shift * self._size(name, order, _SMOOTHER) + offset * (not any(order)) for order in orders]
                return points.new_tensor(levels)[:, None].expand(-1, len(points))

            _, samples = part.evaluated(typical, _TYPICAL_NODES)
            gains.append(self._gain(samples, part.points, stretch))
        return torch.stack(gains).nanmean(0)

    def _gain(self, samples: Sequence[JetSample], points: Tensor, stretch: Tensor | None) -> Tensor:
        """For each row, the sum of its partials' magnitudes times a typical error's sizes. NaN if that is infinite."""
        count = len(points)
        gains = points.new_zeros(2, count)
        # A trial function's boundary values cancel part of its network, so they add nothing to its gain.
        local = {sample.field for sample in samples if not sample.pinned}
        for sample in (sample for sample in samples if not (sample.pinned and sample.field in local)):
            partials = sample.partials.abs()
            if stretch is not None and not sample.pinned and partials.shape[1] == count:
                axes = [*map(self._statement.coordinates.index, self._statement.fields[sample.field])]
                partials = partials * (stretch[:, axes] ** stretch.new_tensor(sample.orders)[:, None]).prod(2)
            gains += (self.error_sizes(sample) @ partials).view(2, count, -1).sum(2)
        total, in_time = gains.unbind()
        if stretch is not None:
            in_time = in_time * stretch.amax(1) ** 2  # near a small part diffusion is quick, and no slow change hides
        total = torch.where(in_time > 0, total.minimum(_STIFFEST * in_time), total)
        return total.nan_to_num(torch.nan, torch.nan)

    def _size(self, field: str, order: Order, share: float = 1.0) -> float:
        """The size of one derivative of a typical error, or of a function that varies by that `share` as fast."""
        rates = [
            (_FREQUENCY if name == TIME else _WAVENUMBER) / self._statement.length(name)
            for name in self._statement.fields[field]
        ]
        return self._scales[field].size * prod((share * rate) ** count for rate, count in zip(rates, order))

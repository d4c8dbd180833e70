"""Where the Gaussian units of a tensor-product basis sit along one axis, and the orthonormal basis that they span.

A unit is exp(-(s (x - centre))²), and s is its sharpness. A gap is the width of the cell between two knots. A panel is
an interval of the composite Gauss rule, and joints are the places where the data switch. The cutoff is the relative
singular value below which a combination of units is dropped.

The mixing layer is the fixed matrix that combines the units into the orthonormal basis.
"""

from dataclasses import dataclass, replace
from math import ceil
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.interpolate import PchipInterpolator
from torch import Tensor

from pdsl.compiler.discontinuities.breaks import breaks
from pdsl.compiler.evolution.quadrature import PanelRule
from pdsl.compiler.lengthscales.features import feature_edges
from pdsl.fields.base import Floats
from pdsl.fields.tensor_product import AxisBasis
from pdsl.language.statement import Statement

_SHARPEST = 0.5  # per spacing: evenly spaced units this wide hold smooth functions to rounding
# A unit of sharpness s holds the finest ripple with a strength of exp(-(pi/2s)^2). This is a little over pi/2.
_RIPPLE = 1.65
_OVERHANG = 10  # units beyond each end; the mixing layer drops what they add too little to
# Three points to a unit integrate products of two units and a smooth coefficient.
_CELLS_IN_A_PANEL = 4
_NODES_IN_A_PANEL = 12
_NEAR_ENOUGH = 0.75  # of a gap: a feature that wants no narrower one than this is resolved
# How fast gaps may widen with distance, at two decades of the cutoff. A steeper grading adds more than that error.
_GRADING_DECADES = (-10, -7)
_GRADINGS = (0.05, 0.15)
_SMOOTHING = (0.25, 0.5, 0.25)
_SMOOTHING_SWEEPS = 3  # they take the kinks out of the grading
_LEAST_DENSITY = 0.98  # of the old one: a cell that was not marked keeps nearly its width


@dataclass(frozen=True)
class KnotVector:
    """There is a unit at each of `knots`, which run from one end to the other. Panels also end at `joints`."""

    knots: Floats
    periodic: bool
    joints: tuple[float, ...]

    @classmethod
    def first(cls, statement: Statement, name: str, cells: int, cutoff: float) -> Self:
        """Even knots, with more at narrow features of the data, which the quadrature points must not miss."""
        even = np.linspace(*statement.domain[name], cells + 1)
        spacing = cls(even, name in statement.periodic, breaks(statement)[name])
        edges = feature_edges(statement)[name]
        while True:
            wanted = np.full(len(spacing.gaps), np.inf)
            for ends in (edges[:-1], (edges[:-1] + edges[1:]) / 2, edges[1:]):
                np.minimum.at(wanted, spacing.cells_of(ends), np.diff(edges) / 2)
            if (wanted >= spacing.gaps * _NEAR_ENOUGH).all():
                return spacing
            spacing = spacing.narrowed(np.clip(wanted / spacing.gaps, 0.5, 1), cutoff)  # by half at most each time

    @property
    def gaps(self) -> Floats:
        """The width of each cell between two knots."""
        return np.diff(self.knots)

    def cells_of(self, points: Floats) -> NDArray[np.intp]:
        """The number of the cell that holds each point."""
        return np.searchsorted(self.knots[1:-1], points)

    def scaled(self, density: float) -> Self:
        """Knots with that many times as many cells, and the same grading."""
        count = len(self.gaps)
        return self._resampled(np.arange(count + 1.0), ceil(density * count))

    def narrowed(self, factors: Floats, cutoff: float) -> Self:
        """Knots with each gap multiplied by at most its factor, and graded, since Gaussians need a smooth spacing."""
        middles = self.knots[:-1] + self.gaps / 2
        distances = np.abs(middles[:, None] - middles)
        if self.periodic:
            distances = np.minimum(distances, self._length - distances)
        grading = np.interp(np.log10(cutoff), _GRADING_DECADES, _GRADINGS)
        logarithms = np.log((self.gaps * factors + grading * distances).min(1))  # of the gaps that are wanted
        for _ in range(_SMOOTHING_SWEEPS):
            padded = np.pad(logarithms, 1, "wrap" if self.periodic else "edge")
            logarithms = np.convolve(padded, _SMOOTHING, "valid")
        counts = np.append(0, np.cumsum(np.maximum(self.gaps / np.exp(logarithms), _LEAST_DENSITY)))
        return self._resampled(counts, max(ceil(counts[-1]), len(counts)))

    def rule(self) -> PanelRule:
        """A quadrature rule whose panels follow the knots."""
        edges = self.scaled(1 / _CELLS_IN_A_PANEL).knots
        return PanelRule(np.union1d(edges, self.joints), _NODES_IN_A_PANEL)

    def basis(self, rule: PanelRule, cutoff: float, like: Tensor) -> AxisBasis:
        """The units, mixed by an SVD to be orthonormal at the rule's points. Directions below `cutoff` are left out.

        The tensors get the type and the device of `like`.
        """
        if self.periodic:
            centres = self.knots[:-1]
            widths = (self.gaps + np.roll(self.gaps, 1)) / 2
        else:
            gaps = np.pad(self.gaps, _OVERHANG, "edge")
            centres = self.knots[0] - _OVERHANG * gaps[0] + np.append(0, np.cumsum(gaps))
            widths = np.gradient(centres)
        # Wider units mind an uneven spacing less. At this width the finest ripple is just above the cutoff.
        sharpness = min(_SHARPEST, _RIPPLE / np.sqrt(-np.log(cutoff)))
        tensor = like.new_tensor
        period = self._length if self.periodic else 0.0
        units = AxisBasis(tensor(centres), tensor(sharpness / widths), period, tensor(np.diag(widths**-0.5)))
        outputs = units.outputs(tensor(rule.points)) * tensor(rule.weights / self._length).sqrt()[:, None]
        _, strengths, directions = torch.linalg.svd(outputs, full_matrices=False)
        kept = strengths > cutoff * strengths[0]
        return replace(units, mixing=units.mixing @ directions[kept].T / strengths[kept])

    @property
    def _length(self) -> float:
        return float(self.knots[-1] - self.knots[0])

    def _resampled(self, counts: Floats, cells: int) -> Self:
        """So many cells by equidistribution. `counts` says how many, in proportion, lie before each present knot."""
        knots = PchipInterpolator(counts, self.knots)(np.linspace(0, counts[-1], cells + 1))
        knots[-1] = self.knots[-1]
        return replace(self, knots=knots)

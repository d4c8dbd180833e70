"""Where a lattice's units sit along one axis."""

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
_OVERHANG = 10  # units beyond each end; the mixing layer drops what they add too little to
_CELLS_IN_A_PANEL = 4
_NODES_IN_A_PANEL = 12


@dataclass(frozen=True)
class KnotVector:
    """There is a unit at each of `knots`, which run from one end to the other. Panels also end at `joints`."""

    knots: Floats
    periodic: bool
    joints: tuple[float, ...]

    @classmethod
    def first(cls, statement: Statement, name: str, cells: int, cutoff: float) -> Self:
        """Even, but for narrow features of the data, which the points must not miss."""
        spacing = cls(
            np.linspace(*statement.domain[name], cells + 1), name in statement.periodic, breaks(statement)[name]
        )
        edges = feature_edges(statement)[name]
        while True:
            wanted = np.full(len(spacing.gaps), np.inf)
            for ends in (edges[:-1], (edges[:-1] + edges[1:]) / 2, edges[1:]):
                np.minimum.at(wanted, spacing.cells_of(ends), np.diff(edges) / 2)
            if (wanted >= spacing.gaps * 0.75).all():
                return spacing
            spacing = spacing.narrowed(np.clip(wanted / spacing.gaps, 0.5, 1), cutoff)

    @property
    def gaps(self) -> Floats:
        return np.diff(self.knots)

    def cells_of(self, points: Floats) -> NDArray[np.intp]:
        return np.searchsorted(self.knots[1:-1], points)

    def scaled(self, density: float) -> Self:
        """With that many times as many cells, and the same grading."""
        count = len(self.gaps)
        return self._resampled(np.arange(count + 1.0), ceil(density * count))

    def narrowed(self, factors: Floats, cutoff: float) -> Self:
        """With each gap multiplied by at most its factor. Gaussians follow only a spacing that varies smoothly."""
        middles, length = self.knots[:-1] + self.gaps / 2, self.knots[-1] - self.knots[0]
        distances = np.abs(middles[:, None] - middles)
        distances = np.minimum(distances, length - distances) if self.periodic else distances
        grading = np.interp(np.log10(cutoff), [-10, -7], [0.05, 0.15])  # a steeper one would add more than `cutoff`
        wanted = np.log((self.gaps * factors + grading * distances).min(1))
        for _ in range(3):
            wanted = np.convolve(np.pad(wanted, 1, "wrap" if self.periodic else "edge"), [0.25, 0.5, 0.25], "valid")
        counts = np.append(0, np.cumsum(np.maximum(self.gaps / np.exp(wanted), 0.98)))
        return self._resampled(counts, max(ceil(counts[-1]), len(counts)))

    def rule(self) -> PanelRule:
        edges = self.scaled(1 / _CELLS_IN_A_PANEL).knots
        return PanelRule(np.union1d(edges, self.joints), _NODES_IN_A_PANEL)

    def branch(self, rule: PanelRule, cutoff: float, like: Tensor) -> AxisBasis:
        """Its outputs are orthonormal at the rule's points. Directions weaker than `cutoff` are left out."""
        gaps, length = self.gaps, self.knots[-1] - self.knots[0]
        if self.periodic:
            centres, widths = self.knots[:-1], (gaps + np.roll(gaps, 1)) / 2
        else:
            gaps = np.pad(gaps, _OVERHANG, "edge")
            centres = self.knots[0] - _OVERHANG * gaps[0] + np.append(0, np.cumsum(gaps))
            widths = np.gradient(centres)
        # Wider units mind an uneven spacing less. At this width the finest ripple is just above the cutoff.
        sharpness = min(_SHARPEST, 1.65 / np.sqrt(-np.log(cutoff)))
        arrays = map(like.new_tensor, (centres, sharpness / widths, np.diag(widths**-0.5)))
        units = AxisBasis(next(arrays), next(arrays), float(length * self.periodic), next(arrays))
        outputs = units.outputs(like.new_tensor(rule.points)) * like.new_tensor(rule.weights / length).sqrt()[:, None]
        _, strengths, directions = torch.linalg.svd(outputs, full_matrices=False)
        kept = strengths > cutoff * strengths[0]
        return replace(units, mixing=units.mixing @ directions[kept].T / strengths[kept])

    def _resampled(self, counts: Floats, cells: int) -> Self:
        knots = PchipInterpolator(counts, self.knots)(np.linspace(0, counts[-1], cells + 1))
        knots[-1] = self.knots[-1]
        return replace(self, knots=knots)

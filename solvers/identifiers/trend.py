"""A linear autoregression from a window to the next. The forward network learns only what it misses.

A window is a few consecutive frames (time samples), as (batch, frames, *grid, fields), and a site is a grid point. At
each site, the level is the window's mean over time and the slope its least-squares rate of change. Local means are
Gaussian means over nearby sites, and the detail is the level less its local mean.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from pdsl.numerics.stencils import along
from pdsl.solvers.identifiers.derivatives import blurred

_TERMS = 6  # a constant; the local means of level and slope; the level's detail; the slope; the last frame's offset
_NEIGHBOURHOOD = 2.0  # sites, over which those means are taken
_RIDGE = 1e-9  # on the scaled normal matrix, since clean windows make the terms nearly dependent
_ABSENT = 1e-24  # of the largest term's square: a smaller term is rounding, and is not scaled up


class LinearTrend(nn.Module):
    """At each place, each frame to come is a sum of the window's level, its slope and their local means.

    It is fitted by least squares, in double precision, so that a slow drift is not lost beside the level.
    """

    coefficients: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        """`shape` is that of one window: (frames, *grid, fields). The coefficients are zero until `fit`."""
        super().__init__()
        self.register_buffer("coefficients", torch.zeros(_TERMS, *shape, dtype=torch.float64))

    def _terms(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """The level, and the terms as (batch, terms, *grid, fields)."""
        ramp = torch.linspace(-1, 1, frames.shape[1], dtype=frames.dtype, device=frames.device)
        level = frames.mean(1, keepdim=True)
        slope = along(ramp[None] / ramp.square().sum(), frames, 1)
        smooth = blurred(torch.cat([level, slope], 1), range(2, frames.ndim - 1), _NEIGHBOURHOOD)
        return level, torch.cat(
            [torch.ones_like(level), smooth, level - smooth[:, :1], slope, frames[:, -1:] - level], 1
        )

    def fit(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Fits the coefficients at each site by ridge regression, from batches of windows paired with those that
        follow.
        """
        normal = torch.zeros((), dtype=torch.float64)
        right = torch.zeros((), dtype=torch.float64)
        for frames, future in pairs:
            level, terms = self._terms(frames)
            normal = normal + torch.einsum("bi...,bj...->...ij", terms, terms)
            right = right + torch.einsum("bi...,bt...->...it", terms, future - level)
        sizes = normal.diagonal(0, -2, -1)
        scales = (sizes + _ABSENT * sizes.amax(-1, keepdim=True)).rsqrt()[..., None]
        damped = normal * scales * scales.mT + _RIDGE * torch.eye(_TERMS).to(normal)
        self.coefficients = (torch.linalg.solve(damped, right * scales) * scales).movedim((-2, -1), (0, 1)).contiguous()

    def forward(self, frames: Tensor) -> Tensor:
        """The window that follows each of a batch."""
        level, terms = self._terms(frames)
        for term, coefficient in zip(terms.unbind(1), self.coefficients):
            level = torch.addcmul(level, term[:, None], coefficient)
        return level

"""A linear path from a window to the next, beside the forward network, which then learns only what is left."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from pdsl.numerics.stencils import along
from pdsl.solvers.identifiers.derivatives import blurred

_TERMS = 6


class LinearTrend(nn.Module):
    """At each place, each frame to come is a sum of the window's level, its slope and their local means.

    It is fitted by least squares, in double precision, so that a slow drift is not lost beside the level.
    """

    coefficients: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("coefficients", torch.zeros(_TERMS, *shape, dtype=torch.float64))

    def _terms(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """The level, and the terms as (batch, terms, *grid, fields)."""
        ramp = torch.linspace(-1, 1, frames.shape[1], dtype=frames.dtype, device=frames.device)
        level, slope = frames.mean(1, keepdim=True), along(ramp[None] / ramp.square().sum(), frames, 1)
        smooth = blurred(torch.cat([level, slope], 1), range(2, frames.ndim - 1), 2.0)
        return level, torch.cat(
            [torch.ones_like(level), smooth, level - smooth[:, :1], slope, frames[:, -1:] - level], 1
        )

    def fit(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        """From batches of windows, each with the window that follows."""
        normal, right = torch.zeros((), dtype=torch.float64), torch.zeros((), dtype=torch.float64)
        for frames, future in pairs:
            level, terms = self._terms(frames)
            normal = normal + torch.einsum("bi...,bj...->...ij", terms, terms)
            right = right + torch.einsum("bi...,bt...->...it", terms, future - level)
        sizes = normal.diagonal(0, -2, -1)
        scales = (sizes + 1e-24 * sizes.amax(-1, keepdim=True)).rsqrt()[..., None]
        damped = normal * scales * scales.mT + 1e-9 * torch.eye(_TERMS).to(normal)
        self.coefficients = (torch.linalg.solve(damped, right * scales) * scales).movedim((-2, -1), (0, 1)).contiguous()

    def forward(self, frames: Tensor) -> Tensor:
        level, terms = self._terms(frames)
        for term, coefficient in zip(terms.unbind(1), self.coefficients):
            level = torch.addcmul(level, term[:, None], coefficient)
        return level

"""A radial basis function network on a ring: equal Gaussian units, evenly spaced, whose weights vary in time.

On a lattice, Gaussians that are a few spacings wide converge like a Fourier series, down to an error that falls
exponentially with their width: Maz'ya and Schmidt, On approximate approximations using Gaussian kernels, IMA J. Numer.
Anal. 16 (1996). Yet only a few of them are active at any point, so a Jacobian is banded.

`points` are (points, 2), with a column for the periodic coordinate and one for time. An `Order` names a derivative by
its count of differentiations in each. A cell is the stretch between two neighbouring centres.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import pi
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.polynomial import legendre
from torch import Tensor

from pdsl.fields.base import Floats
from pdsl.fields.formula import Order
from pdsl.fields.network import Network
from pdsl.numerics.arrays import like, on_host

_WIDTH = 1.95  # spacings: the units then sum to a constant up to rounding, and wider ones are worse conditioned
REACH = 12  # spacings, beyond which a unit is below rounding and is left out


@dataclass(frozen=True, eq=False)
class GaussianLattice(Network):
    """The sum over units of a polynomial in time, times exp(-((x - centre) / width)^2).

    `table` has a row for each unit, with the Legendre coefficients of its polynomial over the times of `span`. The
    units fill the period `ring`, and `clock` is the number of the coordinate that is time.
    """

    kind: ClassVar[str] = "lattice"
    weights: Tensor
    units: int
    ring: tuple[float, float]
    span: tuple[float, float]
    clock: int

    @property
    def table(self) -> Tensor:
        return self.weights.view(self.units, -1)

    @property
    def degree(self) -> int:
        return self.table.shape[1] - 1

    def jet(self, points: Tensor, orders: Sequence[Order]) -> Tensor:
        """The network's derivatives of these orders, as (orders, points)."""
        active, in_space, in_time = self._factors(points, orders)
        near = self.table[active]
        polynomials = {count: (near @ values[:, :, None])[:, :, 0] for count, values in in_time.items()}
        return torch.stack([(in_space[o[1 - self.clock]] * polynomials[o[self.clock]]).sum(1) for o in orders])

    def jacobian(self, points: Tensor, orders: Sequence[Order], coefficients: Tensor) -> Tensor:
        """The derivative by the weights of `(coefficients * jet).sum(0)`, as (points, weights)."""
        active, band = self.band(points, orders, coefficients)
        whole = band.new_zeros(len(points), *self.table.shape)
        return whole.scatter_add_(1, active[:, :, None].expand_as(band), band).flatten(1)

    def band(self, points: Tensor, orders: Sequence[Order], coefficients: Tensor) -> tuple[Tensor, Tensor]:
        """The units that are active at each point, and their part of the `jacobian`, as (points, those, degrees)."""
        active, in_space, in_time = self._factors(points, orders)
        spatial = {count: torch.zeros_like(in_space[0]) for count in in_time}
        for order, coefficient in zip(orders, coefficients):
            spatial[order[self.clock]].addcmul_(in_space[order[1 - self.clock]], coefficient[:, None])
        return active, torch.stack([*spatial.values()], 2) @ torch.stack([*in_time.values()], 1)

    def with_weights(self, weights: Tensor) -> Self:
        return replace(self, weights=weights)

    def with_units(self, units: int) -> Self:
        """Nearly the same function on a lattice of more units, by way of its Fourier series."""
        series = np.fft.rfft(on_host(self.table), axis=0, norm="forward")[: self.units // 2]
        damping = (pi * _WIDTH * np.arange(len(series))[:, None]) ** 2  # of a wave, by units of this count squared
        table = np.fft.irfft(series * np.exp(damping / units**2 - damping / self.units**2), units, 0, "forward")
        return replace(self, weights=like(table.ravel(), self.weights), units=units)

    def over(self, span: tuple[float, float], degree: int) -> Self:
        """The network with polynomials of that degree over other times. Beyond its own, it holds its last state."""
        nodes, _ = legendre.leggauss(degree + 1)
        times = np.interp(np.interp(nodes, (-1, 1), span), self.span, (-1, 1))
        change = np.linalg.solve(legendre.legvander(nodes, degree), legendre.legvander(times, self.degree))
        return replace(self, weights=(self.table @ like(change.T, self.weights)).flatten(), span=span)

    def saved(self) -> tuple[dict[str, Any], list[Tensor]]:
        return {"ring": list(self.ring), "span": list(self.span), "clock": self.clock}, [self.table]

    @classmethod
    def restored(cls, settings: Mapping[str, Any], arrays: Sequence[Tensor]) -> Self:
        (table,) = arrays
        return cls(table.flatten(), len(table), tuple(settings["ring"]), tuple(settings["span"]), settings["clock"])

    def _factors(self, points: Tensor, orders: Sequence[Order]) -> tuple[Tensor, list[Tensor], dict[int, Tensor]]:
        """The units that are active at each point, their derivatives in space, and those of the polynomials in time."""
        spacing = (self.ring[1] - self.ring[0]) / self.units
        places = (points[:, 1 - self.clock, None] - self.ring[0]) / spacing
        centres = places.floor() + torch.arange(1 - REACH, 1 + REACH, device=points.device)
        gaps = (places - centres) / _WIDTH
        rate = 1 / (_WIDTH * spacing)
        in_space = [gaps.square().neg_().exp_()]
        for count in range(max(order[1 - self.clock] for order in orders)):  # the recurrence of Hermite's functions
            below = count * rate * in_space[-2] if count else 0
            in_space.append((gaps * in_space[-1]).add_(below).mul_(-2 * rate))
        half = (self.span[1] - self.span[0]) / 2
        times = ((points[:, self.clock] - self.span[0]) / half - 1).clamp(-1, 1)  # other windows' points are masked
        values = _legendre_values(times, self.degree)
        counts = sorted({order[self.clock] for order in orders})
        in_time = {count: values @ like(_derivative(self.degree, count) / half**count, values) for count in counts}
        return centres.long() % self.units, in_space, in_time


def _legendre_values(x: Tensor, degree: int) -> Tensor:
    """The Legendre polynomials up to that degree, as (points, degrees), by Bonnet's recurrence."""
    values = [torch.ones_like(x), x]
    for n in range(1, degree):
        values.append(torch.addcmul(-n / (n + 1) * values[-2], x, values[-1], value=(2 * n + 1) / (n + 1)))
    return torch.stack(values[: degree + 1], 1)


def _derivative(degree: int, count: int) -> Floats:
    """The matrix whose columns are the Legendre coefficients of that derivative of each Legendre polynomial."""
    columns = legendre.legder(np.eye(degree + 1), count)
    return np.pad(columns, ((0, degree + 1 - len(columns)), (0, 0)))

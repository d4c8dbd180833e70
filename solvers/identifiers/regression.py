"""Equation-error regression: the unknowns that best balance the equations on a window's own values.

The least squares are iteratively reweighted, with Cauchy's weights: Holland and Welsch, Communications in Statistics,
Theory and Methods 6 (1977).

A window is a few consecutive frames (time samples) of the fields on a grid, and a site is a grid point in one frame.
Shares are a network's estimates of the unknowns, scaled so that each range is [-1, 1]; `Unknown.band` is the range's
middle and half-width. The draws are the random functions that it was trained on, whose smoothness gives the prior. A
reading is one row of the least-squares problem, and an `UnknownTerm` is an unknown or a derivative of it.
"""

from collections.abc import Mapping, Sequence
from functools import reduce
from math import prod

import numpy as np
import torch
from torch import Tensor

from pdsl.fields.base import Floats
from pdsl.numerics.arrays import slices
from pdsl.numerics.cosines import Expansion, Span
from pdsl.numerics.gauss_newton import solve_normal_equations
from pdsl.numerics.stencils import along
from pdsl.solvers.batches.draws import relative_lengths, to_band
from pdsl.solvers.identifiers.equation_residual import EquationResidual, UnknownTerm
from pdsl.solvers.identifiers.out_of_distribution import unknown_values

_TERMS = {1: 40, 2: 20, 3: 7}  # along each argument, by their number: at most 400 in all
_STRETCH = 1.25  # the cosines' interval is longer than the domain, so that they do not force a flat slope at its ends
_PRIOR_LENGTH = 0.9  # of that of the draws, since squeezing them into their range makes them a little rougher
_PRIOR_SMOOTHNESS = 6.0  # Matérn's: near to the draws' Gaussian, with heavier tails for that roughness
_VAGUE_VARIANCE = 100.0  # of a constant's prior, in squared half ranges
_INDEPENDENT = 4  # the network's errors along each argument count as so many independent ones
_CAUCHY_SCALE = 3  # times the median residual: about two deviations of normal noise
_LEAST_SHARE = 1e-3  # of the lower bound, for an unknown whose logarithm is taken


class Regression:
    """Gauss-Newton for the unknowns of each window, on the residual of the equations.

    It weighs three things: the equations at each site, the network's answer, and the smoothness of the draws.

    A function is its mean plus cosines, whose pairs separate by axis, so that the normal matrix is cheap.
    """

    def __init__(self, residual: EquationResidual, like: Tensor, iterations: int = 3) -> None:
        """Tabulates each unknown's cosines and their prior deviations. `like` gives the tensors' type and device.

        `residual` evaluates the equations and their slopes on a window, and `iterations` counts the Gauss-Newton steps.
        A `Span` is the cosines along one axis. A constant is a series of one term, with a vague prior.
        """
        self.residual = residual
        self.design = residual.design
        self.iterations = iterations
        statement = self.design.statement
        grid = self.design.layout.grid
        self._spans: dict[str, dict[str, Span]] = {}
        self._deviations: dict[str, Tensor] = {}
        for name in residual.unknowns:
            unknown = statement.unknowns[name]
            counts = [min(_TERMS[len(unknown.of)], len(grid[axis]) // 2 + 1) for axis in unknown.of]
            spans = [Span(*statement.domain[axis], n, stretch=_STRETCH) for axis, n in zip(unknown.of, counts)]
            lengths = [_PRIOR_LENGTH * length for length in relative_lengths(unknown, statement.domain)]
            variances = (
                Expansion.zero(spans).variances(lengths, _PRIOR_SMOOTHNESS) if spans else np.array([_VAGUE_VARIANCE])
            )
            self._spans[name] = dict(zip(unknown.of, spans))
            self._deviations[name] = like.new_tensor(variances**0.5)
        self._columns = dict(zip(self._deviations, slices(map(len, self._deviations.values()))))
        self._bases = {
            variable: [like.new_tensor(self._basis(variable, axis)) for axis in grid]
            for variable in (*residual.variables, *map(UnknownTerm, residual.unknowns))
        }

    def _basis(self, variable: UnknownTerm, axis: str) -> Floats:
        """An unknown's cosines along one axis, differentiated as the term is, as (points, terms)."""
        spans = self._spans[variable.name]
        points = self.design.layout.grid[axis]
        if axis not in spans:
            return np.ones((len(points), 1))
        return spans[axis].basis(points, dict(zip(spans, variable.orders)).get(axis, 0))

    def _series(self, name: str, coefficients: Tensor) -> Tensor:
        """One unknown's sum of cosines on the grid, from the coefficients of all unknowns."""
        spans = self._spans[name]
        values = coefficients[:, self._columns[name]].reshape(len(coefficients), *(s.count for s in spans.values()))
        bases = dict(zip(self.design.layout.grid, self._bases[UnknownTerm(name)]))
        for position, axis in enumerate(spans, 1):
            values = along(bases[axis], values, position)
        return values

    def __call__(
        self, frames: Tensor, starts: Tensor | None, shares: Floats, errors: Floats, smoothing: int, trust: float
    ) -> Floats:
        """Returns better `shares`, as (windows, outputs). The given ones count as known to within `errors`.

        `starts` are the windows' first times, and `smoothing` numbers the filter for derivatives. A site's residual has
        `trust` times the weight of an independent observation.
        """
        design = self.design
        residual = self.residual
        unknowns = self.design.statement.unknowns
        given = {name: frames.new_tensor(v) for name, v in unknown_values(design, residual.unknowns, shares).items()}
        means = {}
        deviations = {}
        parts = []
        for name, guess in given.items():
            level = guess.reshape(len(frames), -1).mean(1)
            size = unknowns[name].band[1] * (level if unknowns[name].logarithmic else torch.ones_like(level))
            means[name], widened = (v.reshape(-1, *[1] * (guess.ndim - 1)) for v in (level, size))
            deviations[name] = frames.new_tensor(design.part(errors, name)) * widened
            parts.append(size[:, None] * self._deviations[name])
        scales = torch.cat(parts, 1)
        measured = residual.measured(frames, smoothing)
        values = given
        unit = torch.eye(scales.shape[1]).to(scales)  # the prior, in coefficients that are scaled by it
        for _ in range(self.iterations):
            normal = scales.new_zeros(*scales.shape, scales.shape[1])
            right = torch.zeros_like(scales)
            # Linearised about the last values, the equations are readings of the series themselves.
            linearised = residual(measured, smoothing, values, starts)
            wanted = -linearised.residuals
            for variable, slope in linearised.slopes.items():
                wanted = (
                    wanted + slope * residual.variable(variable, values[variable.name] - means[variable.name])[:, None]
                )
            self._add(normal, right, linearised.slopes, wanted, trust * _robust_weights(linearised.residuals))
            for name, guess in given.items():  # the network's answer is a reading too
                wanted, deviation = (
                    residual.on_sites(name, part)[:, None].expand(-1, -1, -1, *design.layout.frame[:-1])
                    for part in (guess - means[name], deviations[name])
                )
                weights = _INDEPENDENT ** len(unknowns[name].of) / deviation[0].numel() / deviation.square()
                self._add(normal, right, {UnknownTerm(name): torch.ones_like(deviation)}, wanted, weights)
            normal = normal * scales[:, :, None] * scales[:, None]
            places = solve_normal_equations(normal + unit, (right * scales)[:, :, None])
            values = {name: means[name] + self._series(name, scales * places[:, :, 0]) for name in given}
        result = shares.copy()
        for name, found in values.items():
            found = found.clamp(min=_LEAST_SHARE * unknowns[name].lower) if unknowns[name].logarithmic else found
            result[:, design.columns[name]] = to_band(unknowns[name], found).reshape(len(frames), -1).cpu().numpy()
        return result

    def _add(
        self, normal: Tensor, right: Tensor, slopes: Mapping[UnknownTerm, Tensor], wanted: Tensor, weights: Tensor
    ) -> None:
        """Adds weighted readings to the normal equations, `normal` and `right`, in place.

        Each says that the sum of each slope times its term's series is `wanted`. The arrays of readings are (windows,
        equations, frames, *grid).
        """
        for one, slope in slopes.items():
            rows = self._columns[one.name]
            weighted = weights * slope
            right[:, rows] += contracted((weighted * wanted).sum((1, 2)), self._bases[one]).reshape(len(right), -1)
            for other, second in slopes.items():
                block = weighted_gram((weighted * second).sum((1, 2)), self._bases[one], self._bases[other])
                normal[:, rows, self._columns[other.name]] += block


def _robust_weights(residuals: Tensor) -> Tensor:
    """Cauchy's weights, scaled by each window's median residual, since differences fail at corners and thin layers."""
    sizes = residuals.flatten(1).abs()
    counted = sizes.where(sizes > 0, torch.nan)  # those outside the shape are zero
    typical = counted.nanquantile(0.5, 1).nan_to_num(0).reshape(-1, *[1] * (residuals.ndim - 1))
    return _CAUCHY_SCALE / (_CAUCHY_SCALE**2 * typical**2 + residuals**2 + 1e-24)


def contracted(values: Tensor, factors: Sequence[Tensor]) -> Tensor:
    """Sums each axis of the grid against its factor, whose other axes then come last."""
    return reduce(lambda result, factor: torch.tensordot(result, factor, ([1], [0])), factors, values)


def weighted_gram(weights: Tensor, left: Sequence[Tensor], right: Sequence[Tensor]) -> Tensor:
    """The inner products of two bases under weights of (batch, *grid), as (batch, left functions, right functions).

    Each basis is a product over the axes, and is given as a matrix of (points, terms) for each.
    """
    block = contracted(weights, [a[:, :, None] * b[:, None] for a, b in zip(left, right)])
    block = block.permute(0, *range(1, block.ndim, 2), *range(2, block.ndim, 2))
    return block.reshape(len(block), prod(basis.shape[1] for basis in left), -1)

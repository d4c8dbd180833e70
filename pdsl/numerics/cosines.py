"""Smooth functions on a box as sums of cosines, with the Gaussian priors that say how smooth they are.

This is the reduced-rank Gaussian process of Solin and Särkkä, Statistics and Computing 30 (2020): each eigenfunction of
the Laplacian on a larger box gets the variance that the prior's spectral density has at its frequency.

Fits use them to represent unknown functions. A `Span` is the basis along one argument, and an `Expansion` a function in
the product of such bases. `orders` gives the order of the derivative along each argument.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf, prod
from typing import Any

import numpy as np

from pdsl.numerics.arrays import like
from pdsl.numerics.polynomials import Floats

Array = Any


@dataclass(frozen=True)
class Span:
    """One argument's interval, and its number of terms.

    Unless it is periodic, the cosines belong to an interval `stretch` times as long, so that they impose nothing
    at its ends.
    """

    lower: float
    upper: float
    count: int
    periodic: bool = False
    stretch: float = 2.0

    @property
    def detail(self) -> float:
        """The number of half waves that the finest term has within the interval."""
        return self.count / (1 if self.periodic else self.stretch)

    @cached_property
    def waves(self) -> tuple[Array, Array]:
        """Each term's frequency and phase in cos(frequency * s + phase), where s runs from 0 to 1 in the interval."""
        index = np.arange(self.count, dtype=np.float64)
        if self.periodic:  # a constant, and then a cosine and a sine of each frequency
            is_sine = (index > 0) & (index % 2 == 0)
            return 2 * np.pi * ((index + 1) // 2), -np.pi / 2 * is_sine
        frequencies = np.pi / self.stretch * index
        return frequencies, frequencies * (self.stretch - 1) / 2

    def basis(self, points: Array, order: int = 0) -> Array:
        """The derivative of this order of every term at the points, along a new last axis."""
        frequencies = self.waves[0] / (self.upper - self.lower)
        phases = self.waves[1] + order * np.pi / 2
        points = points if hasattr(points, "cos") else np.asarray(points, float)
        angles = (points[..., None] - self.lower) * like(frequencies, points) + like(phases, points)
        return (np.cos(angles) if isinstance(angles, np.ndarray) else angles.cos()) * like(frequencies**order, points)


@dataclass(frozen=True, eq=False)
class Expansion:
    """A tensor-product cosine series.

    `coefficients` has an axis for each span. If a batch axis leads those, it leads the arguments too.
    """

    spans: tuple[Span, ...]
    coefficients: Array

    @classmethod
    def zero(cls, spans: Sequence[Span]) -> "Expansion":
        """The function that is zero, on these spans."""
        return cls(tuple(spans), np.zeros([span.count for span in spans]))

    @property
    def size(self) -> int:
        """The number of coefficients of one function."""
        return prod(span.count for span in self.spans)

    def with_coefficients(self, flat: Floats) -> "Expansion":
        """The same basis with other coefficients, given flat along their last axis."""
        return replace(self, coefficients=flat.reshape(*flat.shape[:-1], *(span.count for span in self.spans)))

    def __call__(self, orders: Sequence[int], *arguments: Array) -> Array:
        """The series' derivative of these orders, at points given as one numpy or torch array for each argument."""
        depth = max(getattr(argument, "ndim", 0) for argument in arguments)
        bases = [span.basis(argument, order) for span, argument, order in zip(self.spans, arguments, orders)]
        values = self.coefficients if hasattr(self.coefficients, "cos") else like(self.coefficients, bases[0])
        batch = values.shape[: values.ndim - len(self.spans)]
        values = values.reshape(*batch, *[1] * (depth - len(batch)), -1)
        for basis in bases:  # sums over one axis of the coefficients at a time
            values = (basis[..., None, :] @ values.reshape(*values.shape[:-1], basis.shape[-1], -1))[..., 0, :]
        return values[..., 0]

    def design(self, orders: Sequence[int], *arguments: Floats) -> Floats:
        """The design matrix: each basis function's derivative of these orders at the points, along a new last axis."""
        terms = np.ones(1)
        for span, argument, order in zip(self.spans, arguments, orders):
            terms = terms[..., :, None] * span.basis(argument, order)[..., None, :]
            terms = terms.reshape(*terms.shape[:-2], -1)
        return terms

    def variances(self, lengths: Sequence[float], smoothness: float = inf) -> Floats:
        """The prior variance of each coefficient, for a Matérn field whose variance in the middle of the box is one.

        `lengths` are the correlation lengths, as shares of the spans. An infinite `smoothness` gives the Gaussian
        kernel.
        """
        squares = sum(np.ix_(*[(span.waves[0] * length) ** 2 for span, length in zip(self.spans, lengths)]))
        if smoothness == inf:
            density = np.exp(-np.ravel(squares) / 2)
        else:
            density = (1 + np.ravel(squares) / (2 * smoothness)) ** -(smoothness + len(self.spans) / 2)
        # The constant term has twice the mean square of a cosine, so it gets half the weight.
        powers = np.ravel(prod(np.ix_(*[np.where(span.waves[0] > 0, 1.0, 0.5) for span in self.spans])))
        middle = self.design([0] * len(self.spans), *(np.array((span.lower + span.upper) / 2) for span in self.spans))
        return density * powers / (density * powers @ middle**2)

    def drawn(self, generator: np.random.Generator, lengths: Sequence[float], runs: int) -> "Expansion":
        """A batch of `runs` random functions from the prior with a Gaussian kernel of these correlation `lengths`."""
        return self.with_coefficients(generator.standard_normal((runs, self.size)) * np.sqrt(self.variances(lengths)))

"""Quasi-random points: the Kronecker sequence of the generalised golden ratio, shifted at random."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


def kronecker_points(count: int, dimensions: int, random: np.random.Generator) -> Floats:
    """Points of the unit cube. Any run of consecutive ones is spread evenly."""
    return (random.random(dimensions) + np.arange(count)[:, None] * _strides(dimensions)) % 1


@cache
def _strides(dimensions: int) -> Floats:
    ratio = 2.0
    for _ in range(50):  # converges to the root of ratio^(dimensions + 1) = ratio + 1
        ratio = (1 + ratio) ** (1 / (dimensions + 1))
    return ratio ** -np.arange(1.0, dimensions + 1)

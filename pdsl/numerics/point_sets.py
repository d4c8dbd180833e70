"""Evenly spread points of the unit cube: Kronecker's and Sobol's sequences, and the Latin hypercube.

For the sequences, see Niederreiter, Random Number Generation and Quasi-Monte Carlo Methods (SIAM, 1992). For the
hypercube, see McKay, Beckman and Conover, Technometrics 21 (1979).
Points of a statement's real domain come from `Domain.sample`.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_ITERATIONS = 50  # each gains at least a factor of three, so these reach rounding


def kronecker_points(count: int, dimensions: int, random: np.random.Generator | None = None) -> Floats:
    """Multiples of an irrational vector modulo 1, as (count, dimensions). Any run of them is spread evenly.

    With `random` they are shifted by a random vector, which makes a mean over them unbiased. Without, they are the same
    each time, and none is a round number, where data tend to have their edges and zeros.
    """
    strides = _strides(dimensions)
    start = 0.5 + strides if random is None else random.random(dimensions)
    return (start + np.arange(count)[:, None] * strides) % 1


def systematic_sample(odds: Floats, random: np.random.Generator) -> NDArray[np.bool_]:
    """Which items are kept, each with its odds of at most 1, such that any run of them keeps nearly its due number."""
    return np.diff(np.floor(random.random() + np.append(0, np.cumsum(odds)))) > 0


def sobol_points(count: int, dimensions: int) -> Floats:
    """Scrambled Sobol points, as (count, dimensions), which are the same each time.

    They are unrelated to Kronecker's, so they can test what was fitted on those.

    `count` should be a power of two.
    """
    from scipy.stats import qmc  # slow to import

    return qmc.Sobol(dimensions, seed=0).random(count)


def latin_hypercube(count: int, dimensions: int, random: np.random.Generator) -> Floats:
    """A random Latin hypercube, as (count, dimensions): each axis takes the middle of each of `count` strata once."""
    strata = np.tile(np.arange(count), (dimensions, 1))
    return (random.permuted(strata, axis=1).T + 0.5) / count


@cache
def _strides(dimensions: int) -> Floats:
    """The negative powers of the generalised golden ratio, which is the root of ratio^(dimensions + 1) = ratio + 1."""
    ratio = 2.0
    for _ in range(_ITERATIONS):
        ratio = (1 + ratio) ** (1 / (dimensions + 1))
    return ratio ** -np.arange(1.0, dimensions + 1)

"""Groups of unequal size, whose members are held end to end in one flat array."""

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.intp]


def enumerated(counts: Indices) -> tuple[Indices, Indices]:
    """For groups of these sizes: each member's group, and its rank in it."""
    group = np.repeat(np.arange(len(counts)), counts)
    return group, np.arange(len(group)) - (np.cumsum(counts) - counts)[group]

"""Which simulated runs have diverged, and which have come to rest.

A run is the solution for one draw of the unknowns, and `values` are (runs, frames, *places, fields). A frame is the
values at one output time, and a piece is some consecutive frames. A run has settled if its last piece hardly moves.
"""

from __future__ import annotations

import numpy as np

from pdsl.fields.base import Floats
from pdsl.solvers.batches.runs import blocks, by_blocks

_DIVERGED = 1e8  # times the usual run's size
_LEVELLED = 2  # a run that has grown by less than this factor in its last piece has levelled off
_PIECES = 10  # of a run, whose movements are compared
_SETTLED = 0.1  # of the greatest movement in a piece of a run
_FRAMES_OF_A_PIECE = 6  # that show its movement
_UNEVEN = 1.5  # the power by which they are spaced, so that no period falls on all of them


def movement(values: Floats, length: int) -> Floats:
    """How far each field strays within consecutive pieces of that many frames, as (runs, pieces, fields).

    The last piece ends with the run. A few frames of each piece show it well enough.
    """
    ends = np.arange(values.shape[1] - 1, length - 2, -length)[::-1]
    lags = np.linspace(0, (length - 1) ** (1 / _UNEVEN), _FRAMES_OF_A_PIECE) ** _UNEVEN
    picks = ends[:, None] - np.unique(lags + 0.5).astype(int)
    parts = [np.ptp(np.moveaxis(values[block], 1, 0)[picks.T], axis=0) for block in blocks(values)]
    swings = [part.reshape(*part.shape[:2], -1, part.shape[-1]).mean(2) for part in parts]
    return np.concatenate(swings, 1).swapaxes(0, 1)


def outcomes(values: Floats, has_gaps: bool) -> tuple[np.ndarray, np.ndarray]:
    """Which runs diverged, and which came to rest. With `has_gaps`, points outside a run's domain are NaN."""
    sizes, starting, late, settled = np.hstack(by_blocks(lambda some: _measures(some, has_gaps), values))
    finite = np.isfinite(sizes)
    if not finite.any():
        return ~finite, finite
    # A seed that grows and then levels off has not diverged, and shows how large a run may be.
    levelled = sizes[finite & (sizes < _LEVELLED * late)]
    usual = max(np.median(starting[finite]), np.median(levelled) if len(levelled) else 0.0)
    diverged = ~finite | (sizes > _DIVERGED * (usual or np.inf))
    return diverged, ~diverged & (settled > 0)


def _measures(values: Floats, has_gaps: bool) -> Floats:
    """For each run, as (4, runs): its size overall, at its start and before its last piece, and whether it settles."""
    if has_gaps:  # only a run that has failed is NaN throughout
        gaps = np.isnan(values)
        values = np.where(gaps & ~gaps.all(axis=tuple(range(1, values.ndim)), keepdims=True), 0.0, values)

    def size(frames: Floats) -> Floats:
        flat = frames.reshape(len(frames), -1)
        return np.asarray(np.maximum(flat.max(axis=1), -flat.min(axis=1)))

    count = values.shape[1]
    piece = max(count // _PIECES, 1)
    settled = np.zeros(len(values), bool)
    if count >= 2 * _PIECES:
        moved = movement(values, 1 + piece)
        settled = (moved[:, -1] <= _SETTLED * moved.max(axis=1)).all(axis=1)
    return np.array([size(values), size(values[:, :2]), size(values[:, max(count - 1 - piece, 0)]), settled])

"""Chooses the few collocation points, out of many, that hold a dense network in place.

A row's ridge leverage score says how much of the fit rests on it alone. Rows that are kept with odds in proportion to
it give nearly the same least-squares problem as all of them: Cohen, Musco and Musco, Input sparsity time low-rank
approximation via ridge leverage score sampling, SODA (2017). Scores are high wherever the network is steep, even while
its residual there is small, so the points stay with a front.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pdsl.compiler.residuals.batch import CollocationBatch
from pdsl.fields.base import Floats
from pdsl.numerics.arrays import like, on_host, slices
from pdsl.numerics.gram import add_lower_gram
from pdsl.numerics.point_sets import systematic_sample
from pdsl.solvers.neural.objective import Objective

_SKETCH = 32  # random directions, which give each score to about a quarter
_RIDGE = 0.01  # of the present damping, which may fall so far within a round
_LEAST_RIDGE = 1e-15  # less might leave the rounded Gram matrix indefinite
_BY_RESIDUAL = 0.2  # the share of the odds that follows the squared residual, which new features of the fit will need
_EVENLY = 0.1  # the share that is the same for all rows


class Importance(NamedTuple):
    """Each row's share of the points that the next steps should have, and the sum of the rows' leverage scores."""

    shares: Floats
    rank: float  # the effective number of weights


def importance(objective: Objective, damping: float, random: np.random.Generator) -> Importance:
    """The importance of the rows of the objective's batch, to steps with about that damping."""
    ridge = max(_RIDGE * damping, _LEAST_RIDGE)
    weights = objective.model.weights
    chunks = [*objective.chunks(weights)] if objective.is_whole else None
    if chunks and len(chunks[0][0]) < len(weights):  # then the rows' own Gram matrix is the smaller
        residual, jacobian = chunks[0]
        factor, shift = _factored([jacobian.T], ridge)
        identity = torch.eye(len(factor), dtype=factor.dtype, device=factor.device)
        inverse = torch.linalg.solve_triangular(factor, identity, upper=False)
        parts = [torch.stack([(1 - shift * inverse.square().sum(0)).clamp(min=0), residual.square()])]
    else:
        factor, _ = _factored((jacobian for _, jacobian in chunks or objective.chunks(weights)), ridge)
        directions = like(random.standard_normal((len(weights), _SKETCH)), weights)
        directions = torch.linalg.solve_triangular(factor.T, directions, upper=True)
        parts = [
            torch.stack([(jacobian @ directions).square().mean(1), residual.square()])
            for residual, jacobian in chunks or objective.chunks(weights)
        ]
    scores, blame = np.nan_to_num(on_host(torch.cat(parts, 1)), posinf=0.0)
    shares = (1 - _BY_RESIDUAL - _EVENLY) * scores / (scores.sum() or 1) + _EVENLY / len(scores)
    shares += _BY_RESIDUAL * blame / (blame.sum() or 1)
    return Importance(shares / shares.sum(), min(float(scores.sum()), len(weights)))


def _factored(blocks: Iterable[Tensor], ridge: float) -> tuple[Tensor, Tensor]:
    """The Cholesky factor of the blocks' summed Gram matrix plus a shift, and that shift: `ridge` of its trace."""
    gram = None
    for block in blocks:
        gram = block.new_zeros(block.shape[1], block.shape[1]) if gram is None else gram
        add_lower_gram(gram, block)
    assert gram is not None
    shift = ridge * gram.diagonal().sum()
    gram.diagonal().add_(shift)
    return torch.linalg.cholesky_ex(gram)[0], shift


def thinned(batch: CollocationBatch, shares: Floats, count: int, random: np.random.Generator) -> CollocationBatch:
    """About that many of the rows, by systematic sampling, with weights that leave the expected loss as it was."""
    if count >= len(shares):
        return batch
    # The largest shares are certain to be kept, and the others divide what is left of the count.
    falling = np.sort(shares)[::-1]
    rates = (count - np.arange(count)) / np.cumsum(falling[::-1])[::-1][:count]
    odds = np.minimum(1.0, shares * rates[np.argmax(rates * falling[:count] <= 1)])
    is_kept = systematic_sample(odds, random)
    parts = []
    for part, rows in zip(batch.parts, slices(map(len, batch.parts))):
        if len(kept := np.flatnonzero(is_kept[rows])):
            some = part[like(kept, part.points)]
            chances = like(odds[rows][kept], part.points)
            parts.append(replace(some, shares=some.shares / chances, weights=some.weights / chances.sqrt()))
    return CollocationBatch(parts, batch.nodes)

"""Adaptive composite Gauss quadrature of many integrals at once.

The last axis of every array here runs along the variable of integration. The axes before it number the integrals, and
have length 1 wherever those share their nodes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.polynomial import legendre
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Function = Callable[[Floats], Floats]

_NODES_IN_ALL = 4e6
_ACCURACY = 1e-14
_MOST_HALVINGS = 50


@dataclass(frozen=True)
class Effort:
    """What each of several nested integrals may spend."""

    nodes: int  # in a panel
    panels: int  # to begin with, at most
    least_panels: int
    halvings: int  # of panels, in all
    probes: int  # for kinks

    @staticmethod
    def for_nesting(depth: int, coarse: bool) -> "Effort":
        """The `coarse` effort has a rule of lower order, against which to judge the usual one."""
        share = _NODES_IN_ALL ** (1 / depth)
        nodes = int(np.clip(share, 3, 12))
        panels = int(np.clip(share / nodes, 1, 4096))
        least = max(1, min(panels // 2, 32 // depth**2))
        halvings = min(2 * panels, 1000) if depth <= 2 else panels // 3
        return Effort(2 * nodes // 3 if coarse else nodes, panels, least, halvings, probes=min(nodes * panels, 2048))


def initial_cuts(lower: Floats, upper: Floats, breaks: Floats, effort: Effort) -> Floats:
    """Panel ends from `lower` up to `upper`: at as many of the sorted `breaks` as the effort allows."""
    breaks = breaks[(breaks > lower.min()) & (breaks < upper.max())]
    breaks = breaks[:: -(-len(breaks) // effort.panels) or 1]
    count = max(1, effort.least_panels - len(breaks))
    return merged(lower + (upper - lower) * np.linspace(0, 1, count + 1), np.clip(breaks, lower, upper))


def merged(*cuts: Floats) -> Floats:
    leading = np.broadcast_shapes(*(part.shape[:-1] for part in cuts))
    return np.sort(np.concatenate([np.broadcast_to(part, (*leading, part.shape[-1])) for part in cuts], -1))


def steps(branch: Function, lower: Floats, upper: Floats, effort: Effort) -> Floats:
    """Where a piecewise constant function changes. Rows that have fewer such places are filled with `upper`."""
    probes = lower + (upper - lower) * np.linspace(0, 1, effort.probes + 1)
    probes, values = np.broadcast_arrays(probes, branch(probes))
    changes = values[..., 1:] != values[..., :-1]
    chosen = np.argsort(~changes, axis=-1, kind="stable")[..., : changes.sum(-1).max()]
    left, right, before, found = (
        np.take_along_axis(part, chosen, -1) for part in (probes[..., :-1], probes[..., 1:], values[..., :-1], changes)
    )
    for _ in range(_MOST_HALVINGS if chosen.size else 0):
        middle = (left + right) / 2
        unchanged = branch(middle) == before
        left, right = np.where(unchanged, middle, left), np.where(unchanged, right, middle)
    return np.where(found, right, upper)


def integrate(integrand: Function, cuts: Floats, effort: Effort) -> Floats:
    """The integral from the first cut to the last. Halves the panels on which any of the integrands is rough."""
    nodes, weights, last_modes = _rule(effort.nodes)
    left, right = cuts[..., :-1], cuts[..., 1:]
    total, settled_size, allowance = np.zeros(()), np.zeros(()), effort.halvings
    for remaining in reversed(range(_MOST_HALVINGS)):
        width = right - left
        places = left[..., None] + width[..., None] * nodes
        flat = places.reshape(*places.shape[:-2], -1)
        values = np.broadcast_arrays(integrand(flat), flat)[0]
        values = values.reshape(*values.shape[:-1], -1, len(nodes))
        parts, sizes, tails = (
            np.where(width > 0, width * part, 0.0)
            for part in (values @ weights, np.abs(values) @ weights, np.abs(values @ last_modes).sum(-1))
        )
        size = np.nan_to_num(settled_size + sizes.sum(-1), posinf=0.0)
        size = np.maximum(size, 0.01 * size.max())  # an integrand that is mere rounding noise is not to be resolved
        # The rule is exact to twice the degree that its nodes can show, so its relative error is the tail's, squared.
        errors = np.nan_to_num(tails * (tails / sizes) / size[..., None])
        worst = errors.reshape(-1, errors.shape[-1]).max(0)
        rough = np.argsort(-worst)[: min(int((worst > _ACCURACY).sum()), -(-allowance // 2) if remaining else 0)]
        total = total + np.delete(parts, rough, -1).sum(-1)
        if not rough.size:
            break
        settled_size = settled_size + np.delete(sizes, rough, -1).sum(-1)
        allowance -= len(rough)
        left, right = left[..., rough], right[..., rough]
        middle = (left + right) / 2
        left, right = np.concatenate([left, middle], -1), np.concatenate([middle, right], -1)
    return total


@cache
def _rule(count: int) -> tuple[Floats, Floats, Floats]:
    """Nodes and weights on [0, 1], and the map from values to their two highest Legendre coefficients."""
    nodes, weights = legendre.leggauss(count)
    modes = legendre.legvander(nodes, count - 1) * weights[:, None] * (np.arange(count) + 0.5)
    return (nodes + 1) / 2, weights / 2, modes[:, -2:]

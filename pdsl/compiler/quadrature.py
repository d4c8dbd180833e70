"""Adaptive composite Gauss quadrature of many integrals at once.

As in QUADPACK's QAGS (R. Piessens, E. de Doncker-Kapenga, C. W. Ueberhuber and D. K. Kahaner, QUADPACK, 1983),
rough panels are halved, and a singularity at a cut is extrapolated.
The last axis of every array here runs along the variable of integration. The axes before it number the integrals, and
have length 1 wherever those share their nodes.

A row is one of the integrals. A cut is a given place at which panels must end. A panel's tail is the size of its two
highest Legendre terms, its doubt is the error estimated from that, and it is rough while that error is too large. A
field's breaks are the edges of its cells.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.polynomial import legendre
from numpy.typing import NDArray

from pdsl.numerics.extrapolation import series_limit

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Function = Callable[[Floats], Floats]

_NODES_IN_ALL = 4e6  # shared by nested integrals: about a second of work
_NODES = (3, 12)  # in a panel, at least and at most: more would make halving dear
_MOST_PANELS = 4096  # to begin with: as many as the finest grid has cells
_LEAST_PANELS = 32  # for one integral, so that a feature of a few per cent of its interval is sampled
_HALVINGS = {1: 300_000, 2: 4000}  # by the depth of nesting: enough for any reasonable integrand
_ACCURACY = 1e-14  # of a panel, relative to the whole integral of the absolute value
_EXTRAPOLATED_ACCURACY = 1e-10  # extrapolation amplifies rounding, and a narrower panel would only do worse
_ACCEPTABLE = 1e-6  # an integral with a larger relative error has failed
_SMALLEST_SHARE = 0.01  # of the largest of the integrals, for the size of any other
_PATIENCE = 3  # halvings, after which a rough panel is suspected of a singularity or of noise
_MANY_PANELS = 16  # more rough ones than a few singularities explain
_NUDGE = 1e-9  # of a panel: too little for anything that could be resolved to change
_NOISE_MARGIN = 30  # the two highest Legendre terms of noise are seldom more than this times its size
_FINEST_ULPS = 256  # the outermost nodes of a narrower panel would fall on its ends
_DEEPEST = 200  # halvings towards zero, where floating point sets no limit: 60 decades
_DEEPEST_INEXACT = 40  # fewer for fields and further integrals, whose rounding would show
_EXTRAPOLATE_AT = (3, 6, 12, 24, 48, 96, 192)  # halvings; an attempt fails if the panel has other features too
_TERMS = 40  # of the series towards a singularity, which then reaches the resolution of floating point
_TERM_NODES = 16  # these integrate any power of the distance over one halving, to rounding
_COINCIDENT = 1e-12  # of the interval: cuts this close differ by rounding
_EXTRAPOLABLE_ULPS = 2**24  # a narrower panel beside a singularity has too few halvings left to extrapolate
_IRRATIONAL = 0.3819660112501051  # a share of an interval at which nothing special happens
_LEFT = 1  # bit flags for the ends of a panel
_RIGHT = 2


class Estimate(NamedTuple):
    """The results of `integrate`, with an entry for each integral."""

    value: Floats
    error: Floats
    divergent: Flags  # its error lies in panels that cannot be halved again
    unfinished: Flags  # the effort ran out before its error was acceptable


@dataclass(frozen=True)
class QuadratureEffort:
    """What each of several nested integrals may spend."""

    nodes: int  # in a panel
    panels: int  # to begin with, at most
    least_panels: int
    halvings: int  # of panels, in all
    complete: bool  # whether that is enough for any reasonable integrand, so that running out is a failure
    coarse: bool

    @staticmethod
    def for_nesting(depth: int, coarse: bool) -> "QuadratureEffort":
        """The effort for each of `depth` nested integrals, which together keep to `_NODES_IN_ALL`.

        The `coarse` effort has a rule of lower order, against which to judge the usual one.
        """
        share = _NODES_IN_ALL ** (1 / depth)
        nodes = int(np.clip(share, *_NODES))
        panels = int(np.clip(share / nodes, 1, _MOST_PANELS))
        least = max(1, min(panels // 2, _LEAST_PANELS // depth**2))
        halvings = _HALVINGS.get(depth, panels // 3)
        order = 2 * nodes // 3 if coarse else nodes
        return QuadratureEffort(order, panels, least, halvings, depth in _HALVINGS, coarse)


def initial_cuts(lower: Floats, upper: Floats, breaks: Floats, effort: QuadratureEffort) -> Floats:
    """Panel ends from `lower` up to `upper`: at the sorted `breaks`, and evenly between if those are few."""
    breaks = breaks[(breaks > lower.min()) & (breaks < upper.max())]
    if not effort.complete:  # the error of so few panels shows against the coarse effort
        breaks = breaks[:: -(-len(breaks) // effort.panels) or 1]
    count = max(1, effort.least_panels - len(breaks))
    return merged(lower + (upper - lower) * np.linspace(0, 1, count + 1), np.clip(breaks, lower, upper))


def joined(exact: Floats, others: Floats) -> Floats:
    """Both sets of cuts, with any of the `others` that all but meets an `exact` one moved onto it.

    An integrand may be singular at an exact cut, and a panel that ended just beside it could not be extrapolated.
    """
    cuts = merged(exact, others)
    reach = _COINCIDENT * (cuts[..., -1:] - cuts[..., :1])
    order = np.argsort(_side_by_side(exact, others), -1)
    is_exact = order < exact.shape[-1]
    below = np.maximum.accumulate(np.where(is_exact, cuts, -np.inf), -1)
    above = np.minimum.accumulate(np.where(is_exact, cuts, np.inf)[..., ::-1], -1)[..., ::-1]
    nearest = np.where(cuts - below <= above - cuts, below, above)
    reach = np.maximum(reach, _EXTRAPOLABLE_ULPS * np.spacing(np.abs(nearest)))
    return np.where(np.abs(nearest - cuts) <= reach, nearest, cuts)


def merged(*cuts: Floats) -> Floats:
    """Several sets of cuts as one, in increasing order."""
    return np.sort(_side_by_side(*cuts))


def _side_by_side(*cuts: Floats) -> Floats:
    """Joins arrays along their last axis, and broadcasts the others."""
    leading = np.broadcast_shapes(*(part.shape[:-1] for part in cuts))
    return np.concatenate([np.broadcast_to(part, (*leading, part.shape[-1])) for part in cuts], -1)


def integrate(
    integrand: Function, cuts: Floats, effort: QuadratureEffort, exact: bool, smooth: bool, floor: Floats
) -> Estimate:
    """The integral from the first cut to the last. Halves the panels on which any of the integrands is rough.

    An integrand that is known to be `smooth` between the cuts is never extrapolated, and cannot diverge.
    An `exact` one is a formula, which can be followed much closer to a singularity than a field or an integral can.
    `floor` is the uncertainty of its values, below which nothing is worth resolving.

    `cuts` are sorted along their last axis. `integrand` maps an array of places to the values there.
    """
    first = cuts[..., :1]
    last = cuts[..., -1:]
    left = cuts[..., :-1]
    right = cuts[..., 1:]
    ends = np.full(left.shape, _LEFT | _RIGHT)  # which ends of each panel are cuts, and so may be singular
    # An empty panel is evaluated too, so it is kept away from the cuts.
    harmless = first + _IRRATIONAL * (last - first)
    total = error = noise = settled_size = np.zeros(())
    allowance = effort.halvings
    singular = False
    terms = _TERMS if exact else _TERMS // 2
    extrapolate_at = _EXTRAPOLATE_AT if not smooth and (effort.complete or exact) else ()
    for depth in itertools.count():
        empty = right <= left
        left = np.where(empty, harmless, left)
        right = np.where(empty, harmless, right)
        parts, sizes, tails, doubts = _panels(integrand, left, right, effort.nodes)
        size = _size(settled_size + sizes.sum(-1))
        if left.shape == parts.shape and left.size > left.shape[-1]:  # rows with their own panels line up the worst
            order = np.argsort(-doubts, -1)
            left, right, ends, parts, sizes, tails, doubts = (
                np.take_along_axis(part, order, -1) for part in (left, right, ends, parts, sizes, tails, doubts)
            )
        rough = (doubts > _ACCURACY * size) & ~np.isnan(parts)
        if floor.any():
            noisy = rough & (tails <= floor * (right - left))
            noise = noise + np.where(noisy, doubts, 0.0).sum(-1)
            rough &= ~noisy
        if depth >= _PATIENCE and _in_any_row(rough).sum() > _MANY_PANELS:
            noisy = rough & (tails <= _NOISE_MARGIN * _noise(integrand, left, right, effort.nodes)) & np.isfinite(tails)
            noise = noise + np.where(noisy, doubts, 0.0).sum(-1)
            rough &= ~noisy
        if depth in extrapolate_at and (some := np.flatnonzero(_in_any_row(rough & (ends > 0)))).size:
            end, other_end = (np.where(ends == _LEFT, *pair)[..., some] for pair in ((left, right), (right, left)))
            limits = np.zeros(parts.shape)
            limit_doubts = np.full(parts.shape, np.inf)
            limits[..., some], limit_doubts[..., some] = _improper(integrand, end, other_end, terms)
            # In a panel that is narrow for its distance from the origin, the nodes are placed too coarsely for more.
            attainable = np.clip(4 * _finest(left, right) / (right - left), _EXTRAPOLATED_ACCURACY, _ACCEPTABLE)
            done = rough & (limit_doubts <= attainable * size)
            if done.any():  # they are emptied, since another row may have its panel of the same number halved
                total = total + np.where(done, limits, 0.0).sum(-1)
                error = error + np.where(done, limit_doubts, 0.0).sum(-1)
                parts = np.where(done, 0.0, parts)
                doubts = np.where(done, 0.0, doubts)
                left, right, ends = np.broadcast_arrays(left, np.where(done, left, right), ends)
                rough &= ~done
        divisible = (right - left > _finest(left, right)) & (depth < (_DEEPEST if exact else _DEEPEST_INEXACT))
        singular |= bool((rough & ~divisible).any())
        chosen = np.flatnonzero(_in_any_row(rough & divisible))
        allowance = min(allowance, int(_NODES_IN_ALL / (size.size * effort.nodes)))
        if 2 * len(chosen) > allowance:  # the worst go first, and some allowance is left for their halves
            worst = np.nan_to_num(doubts / size).reshape(-1, doubts.shape[-1]).max(0)
            chosen = chosen[np.argsort(-worst[chosen])[: -(-allowance // 2)]]
        total = total + np.delete(parts, chosen, -1).sum(-1)
        # The squared tail is a fair estimate only on a panel that is resolved.
        error = error + np.delete(np.where(rough, tails, doubts), chosen, -1).sum(-1)
        if not chosen.size:
            break
        settled_size = settled_size + np.delete(sizes, chosen, -1).sum(-1)
        allowance -= len(chosen)
        left = left[..., chosen]
        right = right[..., chosen]
        ends = ends[..., chosen]
        middle = (left + right) / 2
        left = np.concatenate([left, middle], -1)
        right = np.concatenate([middle, right], -1)
        ends = np.concatenate([ends & _LEFT, ends & _RIGHT], -1)
    failed = ~(error - noise <= _ACCEPTABLE * size[..., 0]) & ~np.isnan(total)
    return Estimate(total, error, failed & (singular and not smooth), failed & (allowance <= 0))


class _Panels(NamedTuple):
    """Arrays with an entry for each panel."""

    parts: Floats  # its integral
    sizes: Floats  # the integral of the absolute value
    tails: Floats  # the size of the two highest Legendre terms, times the width
    errors: Floats


def _panels(integrand: Function, left: Floats, right: Floats, count: int) -> _Panels:
    """Applies the Gauss rule of `count` nodes to each panel. Its error follows from the highest Legendre terms."""
    nodes, weights, last_modes = _rule(count)
    width = right - left
    values = _at_nodes(integrand, left, width, nodes)
    parts, sizes, tails = (
        np.where(width > 0, width * part, 0.0)
        for part in (values @ weights, np.abs(values) @ weights, np.abs(values @ last_modes).sum(-1))
    )
    # The rule is exact to twice the degree that its nodes can show, so its relative error is the tail's, squared.
    errors = np.where(sizes > 0, tails * (tails / sizes), 0.0)
    infinite = np.isinf(sizes)
    parts, tails, errors = (np.where(infinite, np.inf, part) for part in (parts, tails, errors))
    return _Panels(parts, sizes, tails, errors)


def _at_nodes(integrand: Function, left: Floats, width: Floats, nodes: Floats) -> Floats:
    """The integrand at these shares of each panel, in a new last axis."""
    places = left[..., None] + width[..., None] * nodes
    flat = places.reshape(*places.shape[:-2], -1)
    values = np.broadcast_arrays(integrand(flat), flat)[0]
    return values.reshape(*values.shape[:-1], -1, len(nodes))


def _size(sizes: Floats) -> Floats:
    """What each integral's error is relative to. One that is far smaller than the others may be mere rounding."""
    finite = np.nan_to_num(sizes, posinf=0.0)
    return np.maximum(finite, _SMALLEST_SHARE * finite.max())[..., None]


def _in_any_row(flags: Flags) -> Flags:
    """For each panel, whether it is flagged in any of the integrals."""
    return np.asarray(flags.reshape(-1, flags.shape[-1]).any(0))


def _finest(left: Floats, right: Floats) -> Floats:
    """The least width over which floating point can still place the nodes."""
    return _FINEST_ULPS * np.spacing(np.maximum(np.abs(left), np.abs(right)))


def _noise(integrand: Function, left: Floats, right: Floats, count: int) -> Floats:
    """The rounding in each panel's values, times its width: how much they change when the nodes are barely moved."""
    nodes, weights, _ = _rule(count)
    width = right - left
    change = _at_nodes(integrand, left, width, nodes + _NUDGE) - _at_nodes(integrand, left, width, nodes)
    return width * (np.abs(change) @ weights)


def _improper(integrand: Function, end: Floats, other_end: Floats, count: int) -> tuple[Floats, Floats]:
    """The integrals over panels that may be singular at one `end`, and their errors, which are inf if they diverge.

    Each is the sum of a series of `count` panels that halve towards that end.
    """
    cuts = end[..., None] + (other_end - end)[..., None] * 0.5 ** np.arange(count + 1)
    left = np.minimum(cuts[..., :-1], cuts[..., 1:])
    right = np.maximum(cuts[..., :-1], cuts[..., 1:])
    panels = _panels(integrand, left.reshape(*end.shape[:-1], -1), right.reshape(*end.shape[:-1], -1), _TERM_NODES)
    terms, sizes, errors = (
        part.reshape(*part.shape[:-1], -1, count) for part in (panels.parts, panels.sizes, panels.errors)
    )
    placing = _finest(left, right) / (right - left)  # above 1, the nodes are too coarsely placed
    limit, doubt = series_limit(np.where(placing <= 1, terms, np.nan))
    unresolved = np.where((placing <= 1) & (errors > sizes * placing**2), errors, 0.0).sum(-1)
    return limit, doubt + unresolved


@cache
def _rule(count: int) -> tuple[Floats, Floats, Floats]:
    """Nodes and weights on [0, 1], and the map from values to their two highest Legendre coefficients."""
    nodes, weights = legendre.leggauss(count)
    modes = legendre.legvander(nodes, count - 1) * weights[:, None] * (np.arange(count) + 0.5)
    return (nodes + 1) / 2, weights / 2, modes[:, -2:]

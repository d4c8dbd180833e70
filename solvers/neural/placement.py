"""Where Gaussian units go: the first few, candidates for more, and the boxes in which points must watch them.

Candidates are drawn as in an evolution strategy: each is a random mutation of a unit that is active where it is to go.
The rates below are empirical. They change how fast a fit grows, and not what it converges to.

A unit is one Gaussian, and its sharpness along an axis is one over its width, so that a flat unit has none. Its drift
is the velocity at which its centre moves, and the clock is the axis of time. A term is a sum of units, times an
optional singular factor, on a cell or a material (subdomain) of the domain. A level is a function of the coordinates
that vanishes in the middle of a thin layer.
"""

from dataclasses import replace
from math import inf
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from pdsl.compiler.residuals.sampling import SamplingBoxes
from pdsl.fields.base import Floats
from pdsl.fields.formula import Formula
from pdsl.fields.gaussians import Gaussians
from pdsl.fields.lifted import LiftedGaussians
from pdsl.fields.network import Cell, Subdomain, Term
from pdsl.language.statement import NEARNESS, TIME, Statement

# The first units. A sharpness is one over a width, and both it and a centre are in units of the box.
_FIRST_UNITS = 8  # for each coordinate
_FIRST_SPAN = (-0.2, 1.2)  # of their centres, which overhang the box, since half of a unit at a face is lost
_FIRST_SHARPNESS = (0.1, 1.5)  # nearly flat units, whose sums are like polynomials
_PERIODIC_SHARPER = 3  # since a chord is shorter than its arc, and wide periodic units are all alike
_ROW = np.linspace(*_FIRST_SPAN, _FIRST_UNITS)  # centres of the first units that depend on one coordinate
_SMOOTH_SPAN = (-0.1, 1.1)  # of the centres of units that are to hold slow modes
_ACROSS = (-0.7, 0, 0.7)  # widths from the middle of a layer: the centres of its units of each width

# Mutations of a candidate's widths.
_FLAT = 0.5  # added to a sharpness wherever a flat unit would otherwise count for nothing
_LEAST_SHARPNESS = 0.2  # added to a parent's, so that a flat one can have children that are not
_LEAST_LOG_ODDS = -30  # of a unit to be a parent, against the likeliest
_NARROWING = 0.1  # mean change in the logarithm of a candidate's sharpness
_MUTATION = 0.35  # its deviation, once for all coordinates and once for each
_IGNORING = 0.2  # for each coordinate: the highest odds that a candidate is made flat along one
_IGNORING_BIAS = 0.6  # the power of a uniform number that gives each candidate its share of those odds
_WIDE = 2  # a sharpness below which that may happen
_NEIGHBOURS = 3  # units that a candidate must overlap, in each orthant around it
_MOST_NEIGHBOURS = 6  # or one in so many of all units, if that is fewer
_BOLD = 0.2  # share of the candidates that may narrow faster, as a forming front needs
_BOLD_NEIGHBOURS = 3  # times fewer that those must overlap
_FULL_AXES = 3  # in more, a unit is taken to vary along only this many, and none is bold
_JITTER = 0.5  # widths, by which a candidate's centre strays from its point

# Mutations of its drift.
_VEERING = 0.5  # share of the candidates whose drift changes at random
_VEER = 0.5  # widths: the deviation of that change, over the unit's duration
_CARRIED = 0.3  # share of the candidates that move as the field does
_FASTEST = 10.0  # sides of the box in its duration; a field that seems to move faster only rises or falls

_WATCHED = (1, 2.5)  # widths: the range of the reach of a unit's box, beyond which the unit has faded
# Guards against a division by zero, or an empty range.
_FLATTEST = 1e-3
_SLOWEST = 1e-9
_SHORTEST = 1e-12
_TINY = 1e-300


def units_of(term: Term) -> Gaussians:
    """The term's network, which must be one of Gaussian units."""
    assert isinstance(term.network, Gaussians)
    return term.network


def level_of(term: Term) -> Formula | None:
    """The function that the term's units take as a further input, if there is one."""
    return term.network.level if isinstance(term.network, LiftedGaussians) else None


def is_plain(term: Term) -> bool:
    """Whether the term is a network of the coordinates alone, with no factor."""
    return term.factor is None and level_of(term) is None


class UnitPlacement:
    """Makes units for one term of a field. It works in the box that the term fills, scaled to the unit cube.

    With a `level`, the box has a last side for that function, from -1/2 to 1/2. Points that are passed in have a
    column for each of the statement's coordinates, of which `axes` are the field's.
    """

    def __init__(
        self,
        statement: Statement,
        field: str,
        cell: Cell,
        subdomain: Subdomain | None,
        device: str,
        level: Formula | None = None,
    ) -> None:
        """Finds the box: the field's domain, cut down to the `cell` and to the subdomain's bounding box, its `hull`.
        Both list their bounds as (axis, lower, upper). Units may drift only along axes of space that are not
        periodic.
        """
        own = statement.fields[field]
        self.field = field
        self._statement = statement
        self._subdomain = subdomain
        self._device = device
        self._level = level
        self.axes = [statement.coordinates.index(name) for name in own]
        lower, upper = np.array([statement.domain[name] for name in own], dtype=np.float64).reshape(-1, 2).T
        for axis, first, last in (*cell, *(subdomain.hull if subdomain else ())):
            lower[axis] = max(lower[axis], first)
            upper[axis] = min(upper[axis], last)
        self.box = tuple(zip(lower.tolist(), upper.tolist()))
        if level:
            lower, upper = np.append(lower, -0.5), np.append(upper, 0.5)
        self._lower = lower
        self._sides = upper - lower
        self._periodic = np.array([name in statement.periodic for name in own] + [False] * bool(level), dtype=bool)
        self._clock = own.index(TIME) if TIME in own else 0
        timed = TIME in own and TIME not in statement.periodic and not level
        self._drifting = timed & ~self._periodic & (np.arange(len(self._sides)) != self._clock)

    @classmethod
    def of(cls, statement: Statement, field: str, term: Term, device: str) -> Self:
        """The placement for a term that exists."""
        return cls(statement, field, term.cell, term.subdomain, device, level_of(term))

    def constant(self) -> Gaussians:
        """One flat unit."""
        return self._network(*np.zeros((2, 1, len(self._sides))))

    def initial(self, random: np.random.Generator) -> Gaussians:
        """A constant and a few wide units."""
        shape = (_FIRST_UNITS * len(self.axes), len(self.axes))
        sharpness = random.uniform(*_FIRST_SHARPNESS, shape) * np.where(self._periodic, _PERIODIC_SHARPER, 1)
        return self.constant().joined(self._network(random.uniform(*_FIRST_SPAN, shape), sharpness))

    def smooth(self, count: int, random: np.random.Generator) -> Gaussians:
        """A constant, and `count` units for each coordinate, which together hold any problem's slowest few modes."""
        shape = (count * len(self.axes), len(self.axes))
        sharpest = 2 + 4 / max(1, len(self.axes))  # so few units must be wider to cover more coordinates
        sharpness = random.uniform(1, sharpest, shape) * np.where(self._periodic, 2, 1)
        return self.constant().joined(self._network(random.uniform(*_SMOOTH_SPAN, shape), sharpness))

    def rows(self) -> Gaussians:
        """Units that depend on one coordinate each. Growth would take several rounds to find a sum of such parts."""
        along = np.eye(len(self.axes)).repeat(len(_ROW), 0)
        sharpness = _FIRST_SHARPNESS[1] * np.where(self._periodic, _PERIODIC_SHARPER, 1)
        return self._network(along * np.resize(_ROW, (len(along), 1)), along * sharpness)

    def toward(self, features: Floats) -> Gaussians:
        """Ever narrower units around each of these boxes, which growth would take many rounds to reach."""
        ends = ((features[:, self.axes] - self._lower[:, None]) / self._sides[:, None]).clip(0, 1)
        sides = np.ptp(ends, axis=2)
        centres = [np.empty((0, len(self.axes)))]
        sharpness = [np.empty((0, len(self.axes)))]
        for centre, side in zip(ends.mean(2)[sides.all(1)], sides[sides.all(1)]):
            count = int(-2 * np.log2(side.min(initial=1)))  # two for each halving of the width
            rungs = np.linspace(1, 0, count, endpoint=False)[:, None]
            centres.append(np.tile(centre, (count, 1)))
            sharpness.append((2 / side) ** rungs * (side < 1))
        return self._network(np.concatenate(centres), np.concatenate(sharpness))

    def across(self, width: float) -> Gaussians:
        """A constant, and ever narrower units of the level alone, down to a layer of that width where it vanishes."""
        widths = 0.5 ** np.arange(2 - np.log2(min(width, 0.5)))
        centres, sharpness = np.zeros((2, len(_ACROSS) * len(widths), len(self._sides)))
        centres[:, -1] = 0.5 + np.outer(widths, _ACROSS).ravel()
        sharpness[:, -1] = 1 / widths.repeat(len(_ACROSS))
        return self.constant().joined(self._network(centres, sharpness))

    def reaches(self, points: Floats) -> Floats:
        """1 for each point that lies in the box, and 0 for the others."""
        places = self._places(points)[:, : len(self.axes)]
        return np.where((np.abs(places - 0.5) <= 0.5 + NEARNESS).all(1), 1.0, 0.0)

    def holds(self, points: Floats) -> Floats:
        """1 for each point that lies in both the box and the term's subdomain, and 0 for the others."""
        if self._subdomain is None:
            return self.reaches(points)
        return self.reaches(points) * self._subdomain.contains(torch.tensor(points[:, self.axes])).numpy()

    def candidates(self, term: Term, points: Floats, random: np.random.Generator) -> Gaussians:
        """A unit near each point, shaped like one that is active there, with random changes to its widths and drift."""
        centres, sharpness, drifts = self._read(units_of(term))
        places = self._places(points)
        gaps = self._squared_gaps(places, centres, drifts[None])
        parents = _parents(gaps, sharpness, random)
        proposed = _mutated(sharpness[parents], random)
        drifts = drifts[parents]
        if self._drifting.any() and term.factor is None:  # a factor's singularity stays where it is
            drifts = self._steered(drifts, proposed, term, points, random)
            gaps = self._squared_gaps(places, centres, drifts[:, None])
        proposed = _overlapping(proposed, gaps, random)
        jitter = random.normal(0, _JITTER, places.shape) / np.maximum(proposed, 1)
        return self._network(places + jitter, proposed, drifts)

    def boxes(self, network: Gaussians, random: np.random.Generator) -> SamplingBoxes:
        """A box of a random reach around each unit, in the statement's coordinates, so that points follow the units."""
        centres, sharpness, drifts = self._read(network)
        reach = random.uniform(*_WATCHED, (len(centres), 1)) / np.maximum(sharpness, _FLATTEST)
        if drifts.any():  # a box covers only a piece of a slanting unit, at a random time of its life
            middle = centres[:, self._clock].clip(0, 1)
            whole = reach[:, self._clock]
            piece = np.minimum(whole, (reach / (np.abs(drifts) + _SLOWEST)).min(1))
            time = random.uniform((middle - whole + piece).clip(0, 1), (middle + whole - piece + _SHORTEST).clip(0, 1))
            centres = centres + drifts * (time - centres[:, self._clock])[:, None]
            centres[:, self._clock] = time
            reach[:, self._clock] = piece
        centres = np.where(self._periodic, centres % 1, centres.clip(0, 1))
        overhang = np.where(self._periodic & (reach < 0.5), inf, 0.0)  # `wrapped` takes it round
        bounds = np.array([*self._statement.domain.values()], dtype=np.float64)
        lower, upper = (np.tile(ends, (len(centres), 1)) for ends in bounds.T)
        own = slice(len(self.axes))
        lower[:, self.axes] = (self._lower + self._sides * np.maximum(centres - reach, -overhang))[:, own]
        upper[:, self.axes] = (self._lower + self._sides * np.minimum(centres + reach, 1 + overhang))[:, own]
        return SamplingBoxes(lower, upper)

    def moved_from(self, other: "UnitPlacement", term: Term) -> Term:
        """A term of the other box, with its units at the same relative places in this one, and no weights yet."""
        return replace(term, network=self._network(*other._read(units_of(term))))

    def sharpness(self, network: Gaussians) -> Floats:
        """Each unit's sharpness as seen from a fixed place, which a drifting unit passes in less than its duration."""
        _, sharpness, drifts = self._read(network)
        sharpness[:, self._clock] = np.hypot(sharpness[:, self._clock], np.linalg.norm(sharpness * drifts, axis=1))
        return sharpness

    def _steered(
        self, drifts: Floats, sharpness: Floats, term: Term, points: Floats, random: np.random.Generator
    ) -> Floats:
        """The drifts, with some changed at random, and some to the velocity of the term's contours at the points."""
        clock = [self._clock]
        free = self._drifting & (sharpness > 0)
        veering, carried = random.random((2, len(points), 1))
        deviation = _VEER * (sharpness[:, clock] + _FLAT) / (sharpness + _FLAT)
        drifts = drifts + (veering < _VEERING) * random.normal(0, deviation)
        gradient = [tuple(int(axis == other) for other in self.axes) for axis in self.axes]
        slopes = term.network.jet(torch.tensor(points[:, self.axes], device=self._device), gradient)
        slopes = slopes.T.cpu().numpy() * self._sides
        flow = -slopes[:, clock] * free * slopes / (np.square(free * slopes).sum(1, keepdims=True) + _TINY)
        return free * np.where((carried < _CARRIED) & (np.abs(flow) < _FASTEST).all(1, keepdims=True), flow, drifts)

    def _squared_gaps(self, places: Floats, centres: Floats, drifts: Floats) -> list[Floats]:
        """For each axis, the squared distance from each place to each centre as it drifts, as (places, centres)."""
        gaps = [place[:, None] - centre for place, centre in zip(places.T, centres.T)]
        gaps = [gap - drifts[..., i] * gaps[self._clock] if self._drifting[i] else gap for i, gap in enumerate(gaps)]
        return [np.square(gap - np.rint(gap) if periodic else gap) for gap, periodic in zip(gaps, self._periodic)]

    def _places(self, points: Floats) -> Floats:
        """The statement's points in the unit cube, with the level as a last column if there is one."""
        inputs = points[:, self.axes]
        if self._level:
            level = self._level.jet(torch.tensor(inputs), [(0,) * len(self.axes)])[0].numpy()
            inputs = np.column_stack([inputs, level])
        return (inputs - self._lower) / self._sides

    def _read(self, network: Gaussians) -> tuple[Floats, Floats, Floats]:
        """A network's centres, sharpness and drifts in the unit cube."""
        centres = network.centres.cpu().numpy()
        sharpness = network.sharpness.cpu().numpy()
        drifts = 0 * centres if network.drifts is None else network.drifts.cpu().numpy() / self._speeds
        return (centres - self._lower) / self._sides, sharpness * self._sides, drifts

    @property
    def _speeds(self) -> Floats:
        """Along each axis, the speed that crosses the box in its duration."""
        return self._sides / self._sides[self._clock]

    def _network(self, centres: Floats, sharpness: Floats, drifts: Floats | None = None) -> Gaussians:
        """The network, in the user's units and with zero weights, of units that are given in the unit cube."""
        arrays = self._lower + centres * self._sides, sharpness / self._sides, np.zeros(len(centres))
        places, rates, weights = (torch.tensor(array, device=self._device) for array in arrays)
        periods = tuple((self._sides * self._periodic).tolist())
        if self._level:
            return LiftedGaussians(places, rates, weights, periods, level=self._level)
        if drifts is None or not drifts.any():
            return Gaussians(places, rates, weights, periods)
        return Gaussians(places, rates, weights, periods, places.new_tensor(drifts * self._speeds), self._clock)


def _parents(gaps: list[Floats], sharpness: Floats, random: np.random.Generator) -> NDArray[np.intp]:
    """For each place, the number of a unit that is drawn by its density there, which favours narrow units nearby.

    `gaps` are the squared distances along each axis, as (places, units).
    """
    exponent = np.log(sharpness + _FLAT).sum(1) - sum(gap * own**2 for gap, own in zip(gaps, sharpness.T))
    odds = np.exp(np.maximum(exponent - exponent.max(1, keepdims=True), _LEAST_LOG_ODDS)).cumsum(1)
    return (odds < random.random((len(odds), 1)) * odds[:, -1:]).sum(1)


def _mutated(sharpness: Floats, random: np.random.Generator) -> Floats:
    """The parents' sharpness, as (candidates, axes), with random changes that narrow it on average."""
    count, dimensions = sharpness.shape
    change = random.normal(_NARROWING, _MUTATION, (count, 1)) + random.normal(0, _MUTATION, sharpness.shape)
    proposed = (sharpness + _LEAST_SHARPNESS) * np.exp(change)
    if dimensions > 1:
        # Units that ignore some coordinates find steady states, and sums of simple parts in many dimensions.
        ignoring = random.random((count, 1)) ** _IGNORING_BIAS * min(1.0, _IGNORING * dimensions)
        proposed[(random.random(sharpness.shape) < ignoring) & (proposed < _WIDE)] = 0
    return proposed


def _overlapping(proposed: Floats, gaps: list[Floats], random: np.random.Generator) -> Floats:
    """The candidates' sharpness, lowered until each overlaps enough of the old units, whose `gaps` are as above.

    A unit much narrower than the spacing of its neighbours helps at once, but leaves a rougher residual.
    """
    count, dimensions = proposed.shape
    active = (proposed > 0).sum(1)
    ranks = np.minimum(gaps[0].shape[1] // _MOST_NEIGHBOURS, _NEIGHBOURS * 2 ** np.minimum(active, _FULL_AXES))
    bold = np.flatnonzero(random.random(count) < (_BOLD if dimensions <= _FULL_AXES else 0))
    ranks[bold] //= _BOLD_NEIGHBOURS
    proposed = proposed.copy()
    proposed[bold, proposed[bold].argmax(1)] *= 2
    squares = sum(gap * own[:, None] ** 2 for gap, own in zip(gaps, proposed.T))
    reach = np.partition(squares, np.unique(ranks), 1)[np.arange(count), ranks]  # to the last neighbour, in widths
    # Distances grow with the number of axes, so from three up a larger one is allowed.
    return proposed / np.sqrt(np.maximum(reach / np.maximum(active - 2, 1), 1))[:, None]

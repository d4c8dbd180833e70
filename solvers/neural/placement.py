"""Where Gaussian units go: the first few, candidates for more, and the boxes in which points must watch them."""

from dataclasses import replace
from math import inf

import numpy as np
import torch

from pdsl.compiler.residuals.sampling import SamplingBoxes
from pdsl.fields.base import Floats
from pdsl.fields.formula import Formula
from pdsl.fields.gaussians import Gaussians
from pdsl.fields.lifted import LiftedGaussians
from pdsl.fields.network import Cell, Term
from pdsl.language.statement import TIME, Statement

_NEIGHBOURS = 3  # units that a candidate must overlap, in each orthant around it, or a sixth of all if that is fewer
_NARROWING = 0.1  # mean change in the logarithm of a candidate's sharpness
_BOLD = 0.2  # share of the candidates that may narrow faster, as a forming front needs
_MUTATION = 0.35  # its deviation, once for all coordinates and once for each
_VEER = 0.5  # widths: the deviation of a change to a candidate's drift, over its duration
_CARRIED = 0.3  # share of the candidates that move as the field does
_FASTEST = 10.0  # sides of the box in its duration; a field that seems to move faster only rises or falls
_ROW = np.linspace(-0.2, 1.2, 8)  # centres of the first units that depend on one coordinate


def units_of(term: Term) -> Gaussians:
    assert isinstance(term.network, Gaussians)
    return term.network


def level_of(term: Term) -> Formula | None:
    return term.network.level if isinstance(term.network, LiftedGaussians) else None


def is_plain(term: Term) -> bool:
    """Whether it is a network of the coordinates alone."""
    return term.factor is None and level_of(term) is None


class UnitPlacement:
    """The box that one term of a field fills. Its methods work in units of that box's sides.

    With a `level`, the box has a last side for that function, from -1/2 to 1/2.
    """

    def __init__(self, statement: Statement, field: str, cell: Cell, device: str, level: Formula | None = None) -> None:
        own = statement.fields[field]
        self._statement, self._device, self._level = statement, device, level
        self.axes = [statement.coordinates.index(name) for name in own]
        self._lower, upper = np.array([statement.domain[name] for name in own], dtype=np.float64).reshape(-1, 2).T
        for axis, first, last in cell:
            self._lower[axis], upper[axis] = max(self._lower[axis], first), min(upper[axis], last)
        if level:
            self._lower, upper = np.append(self._lower, -0.5), np.append(upper, 0.5)
        self._sides = upper - self._lower
        self._periodic = np.array([name in statement.periodic for name in own] + [False] * bool(level), dtype=bool)
        self._clock = own.index(TIME) if TIME in own else 0
        timed = TIME in own and TIME not in statement.periodic and not level
        self._drifting = timed & ~self._periodic & (np.arange(len(self._sides)) != self._clock)

    def constant(self) -> Gaussians:
        return self._network(*np.zeros((2, 1, len(self._sides))))

    def initial(self, random: np.random.Generator) -> Gaussians:
        """A constant and a few wide units."""
        shape = (8 * len(self.axes), len(self.axes))
        sharpness = random.uniform(0.1, 1.5, shape) * np.where(self._periodic, 3, 1)
        return self.constant().joined(self._network(random.uniform(-0.2, 1.2, shape), sharpness))

    def smooth(self, count: int, random: np.random.Generator) -> Gaussians:
        """So many wide units for each coordinate: together they hold the slowest few modes of any problem."""
        shape = (count * len(self.axes), len(self.axes))
        sharpness = random.uniform(1, 2 + 4 / max(1, len(self.axes)), shape) * np.where(self._periodic, 2, 1)
        return self.constant().joined(self._network(random.uniform(-0.1, 1.1, shape), sharpness))

    def rows(self) -> Gaussians:
        """Units that depend on one coordinate each. Growth would take several rounds to find a sum of such parts."""
        along = np.eye(len(self.axes)).repeat(len(_ROW), 0)
        return self._network(along * np.resize(_ROW, (len(along), 1)), along * np.where(self._periodic, 4.5, 1.5))

    def toward(self, features: Floats) -> Gaussians:
        """Ever narrower units around each of these boxes, which growth would take many rounds to reach."""
        ends = ((features[:, self.axes] - self._lower[:, None]) / self._sides[:, None]).clip(0, 1)
        sides = np.ptp(ends, axis=2)
        centres, sharpness = [np.empty((0, len(self.axes)))], [np.empty((0, len(self.axes)))]
        for centre, side in zip(ends.mean(2)[sides.all(1)], sides[sides.all(1)]):
            rungs = np.linspace(1, 0, int(-2 * np.log2(side.min(initial=1))), endpoint=False)[:, None]
            centres.append(np.tile(centre, (len(rungs), 1)))
            sharpness.append((2 / side) ** rungs * (side < 1))
        return self._network(np.concatenate(centres), np.concatenate(sharpness))

    def across(self, width: float) -> Gaussians:
        """A constant, and ever narrower units of the level alone, down to a layer of that width where it vanishes."""
        widths = 0.5 ** np.arange(2 - np.log2(min(width, 0.5)))
        centres, sharpness = np.zeros((2, 3 * len(widths), len(self._sides)))
        centres[:, -1], sharpness[:, -1] = 0.5 + np.outer(widths, [-0.7, 0, 0.7]).ravel(), 1 / widths.repeat(3)
        return self.constant().joined(self._network(centres, sharpness))

    def holds(self, points: Floats) -> Floats:
        """1 for each of the statement's points that lies in the box, and 0 for the others."""
        places = self._places(points)[:, : len(self.axes)]
        return np.where((np.abs(places - 0.5) <= 0.5 + 1e-9).all(1), 1.0, 0.0)

    def candidates(self, term: Term, points: Floats, random: np.random.Generator) -> Gaussians:
        """A unit near each point, shaped like one that is active there, with random changes to its widths and drift."""
        centres, sharpness, drifts = self._read(units_of(term))
        places = self._places(points)
        count, dimensions = places.shape
        gaps = self._squared_gaps(places, centres, drifts[None])
        exponent = np.log(sharpness + 0.5).sum(1) - sum(gap * a**2 for gap, a in zip(gaps, sharpness.T))
        odds = np.exp(np.maximum(exponent - exponent.max(1, keepdims=True), -30)).cumsum(1)
        parents = (odds < random.random((count, 1)) * odds[:, -1:]).sum(1)
        change = random.normal(_NARROWING, _MUTATION, (count, 1)) + random.normal(0, _MUTATION, places.shape)
        proposed = (sharpness[parents] + 0.2) * np.exp(change)
        if dimensions > 1:
            # Units that ignore some coordinates find steady states, and sums of simple parts in many dimensions.
            ignoring = random.random((count, 1)) ** 0.6 * min(1.0, 0.2 * dimensions)
            proposed[(random.random(places.shape) < ignoring) & (proposed < 2)] = 0
        drifts = drifts[parents]
        if self._drifting.any() and term.factor is None:  # a factor's singularity stays where it is
            drifts = self._steered(drifts, proposed, term, points, random)
            gaps = self._squared_gaps(places, centres, drifts[:, None])
        # A unit much narrower than the spacing of its neighbours helps at once, but leaves a rougher residual.
        active = (proposed > 0).sum(1)
        ranks = np.minimum(len(centres) // 6, _NEIGHBOURS * 2 ** np.minimum(active, 3))
        bold = np.flatnonzero(random.random(count) < (_BOLD if dimensions <= 3 else 0))
        ranks[bold] //= 3
        proposed[bold, proposed[bold].argmax(1)] *= 2
        squares = sum(gap * a[:, None] ** 2 for gap, a in zip(gaps, proposed.T))
        reach = np.partition(squares, np.unique(ranks), 1)[np.arange(count), ranks]
        proposed /= np.sqrt(np.maximum(reach / np.maximum(active - 2, 1), 1))[:, None]
        return self._network(places + random.normal(0, 0.5, places.shape) / np.maximum(proposed, 1), proposed, drifts)

    def boxes(self, network: Gaussians, random: np.random.Generator) -> SamplingBoxes:
        centres, sharpness, drifts = self._read(network)
        reach = random.uniform(1, 2.5, (len(centres), 1)) / np.maximum(sharpness, 1e-3)
        if drifts.any():  # a box covers only a piece of a slanting unit
            time, whole = centres[:, self._clock].clip(0, 1), reach[:, self._clock].copy()
            piece = np.minimum(whole, (reach / (np.abs(drifts) + 1e-9)).min(1))
            time = random.uniform((time - whole + piece).clip(0, 1), (time + whole - piece + 1e-12).clip(0, 1))
            centres = centres + drifts * (time - centres[:, self._clock])[:, None]
            centres[:, self._clock], reach[:, self._clock] = time, piece
        centres = np.where(self._periodic, centres % 1, centres.clip(0, 1))
        overhang = np.where(self._periodic & (reach < 0.5), inf, 0.0)
        lower, upper = (
            np.tile(ends, (len(centres), 1)) for ends in np.array([*self._statement.domain.values()]).T * 1.0
        )
        own = slice(len(self.axes))
        lower[:, self.axes] = (self._lower + self._sides * np.maximum(centres - reach, -overhang))[:, own]
        upper[:, self.axes] = (self._lower + self._sides * np.minimum(centres + reach, 1 + overhang))[:, own]
        return SamplingBoxes(lower, upper)

    def moved_from(self, other: "UnitPlacement", term: Term) -> Term:
        """The same units at the same relative places in this box, with no weights yet."""
        return replace(term, network=self._network(*other._read(units_of(term))))

    def sharpness(self, network: Gaussians) -> Floats:
        """As seen from a fixed place, which a drifting unit passes in less than its own duration."""
        _, sharpness, drifts = self._read(network)
        sharpness[:, self._clock] = np.hypot(sharpness[:, self._clock], np.linalg.norm(sharpness * drifts, axis=1))
        return sharpness

    def _steered(
        self, drifts: Floats, sharpness: Floats, term: Term, points: Floats, random: np.random.Generator
    ) -> Floats:
        """Some of the drifts changed at random, and some to the velocity of the term's contours at the points."""
        clock, free, (veering, carried) = (
            [self._clock],
            self._drifting & (sharpness > 0),
            random.random((2, len(points), 1)),
        )
        drifts = drifts + (veering < 0.5) * random.normal(0, _VEER * (sharpness[:, clock] + 0.5) / (sharpness + 0.5))
        orders = [tuple(int(axis == other) for other in self.axes) for axis in self.axes]
        slopes = (
            term.network.jet(torch.tensor(points[:, self.axes], device=self._device), orders).T.cpu().numpy()
            * self._sides
        )
        flow = -slopes[:, clock] * free * slopes / (np.square(free * slopes).sum(1, keepdims=True) + 1e-300)
        return free * np.where((carried < _CARRIED) & (np.abs(flow) < _FASTEST).all(1, keepdims=True), flow, drifts)

    def _squared_gaps(self, places: Floats, centres: Floats, drifts: Floats) -> list[Floats]:
        """Along each axis, from each place to each centre as it drifts."""
        gaps = [place[:, None] - centre for place, centre in zip(places.T, centres.T)]
        gaps = [gap - drifts[..., i] * gaps[self._clock] if self._drifting[i] else gap for i, gap in enumerate(gaps)]
        return [np.square(gap - np.rint(gap) if periodic else gap) for gap, periodic in zip(gaps, self._periodic)]

    def _places(self, points: Floats) -> Floats:
        inputs = points[:, self.axes]
        if self._level:
            level = self._level.jet(torch.tensor(inputs), [(0,) * len(self.axes)])[0].numpy()
            inputs = np.column_stack([inputs, level])
        return (inputs - self._lower) / self._sides

    def _read(self, network: Gaussians) -> tuple[Floats, Floats, Floats]:
        centres, sharpness = network.centres.cpu().numpy(), network.sharpness.cpu().numpy()
        drifts = 0 * centres if network.drifts is None else network.drifts.cpu().numpy() / self._speeds
        return (centres - self._lower) / self._sides, sharpness * self._sides, drifts

    @property
    def _speeds(self) -> Floats:
        return self._sides / self._sides[self._clock]

    def _network(self, centres: Floats, sharpness: Floats, drifts: Floats | None = None) -> Gaussians:
        arrays = [self._lower + centres * self._sides, sharpness / self._sides, np.zeros(len(centres))]
        settings = {"periods": (self._sides * self._periodic).tolist()}
        if self._level:
            places, rates, weights = (torch.tensor(a, device=self._device) for a in arrays)
            return LiftedGaussians(places, rates, weights, tuple(settings["periods"]), level=self._level)
        if drifts is not None and drifts.any():
            arrays, settings = [*arrays, drifts * self._speeds], {**settings, "clock": self._clock}
        return Gaussians.restored(settings, [torch.tensor(a, device=self._device) for a in arrays])

"""What an explicit and an implicit march share: their settings, their stops, the record of the fields, and the result.

A pass is one march over the whole span on one grid. A stop is a time at which a step must end. A row is one balance
law. Ghosts are the entries of the flat arrays beyond the cells: nodes on the sides of the box, and its edges and
corners.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy import sparse

from pdsl.compiler.conservation.cells import CellGrid, Points, distances_from
from pdsl.compiler.conservation.form import ConservationForm
from pdsl.compiler.lengthscales.features import feature_edges
from pdsl.fields.base import Floats
from pdsl.fields.volumes import VolumeField
from pdsl.language.errors import ProblemError
from pdsl.language.statement import TIME, Statement
from pdsl.numerics.cores import map_on_cores
from pdsl.numerics.loops import Indices, LoopArrays
from pdsl.solvers.base import Task
from pdsl.solvers.transient.breakdown import Breakdown

_FRAMES = 10  # at the ends of so many equal parts of the span, every cell's value is kept
_SAME_TIME = 1e-9  # of the span
_SLACK = 1e-9  # of a step, so that rounding does not add one
_BYTES_A_VALUE = 48  # of a kept value, while the record is sorted into a field


class MarchFailure(Breakdown):
    """A pass could not go on at `time`, for a `cause` that is a clause. A finer pass may still come through."""

    def __init__(self, cause: str, time: float) -> None:
        super().__init__(f"fv cannot continue the solution past t = {time:.4g}: there {cause}.", time)


@dataclass(frozen=True)
class PassSettings:
    """`refinement` is how many times finer the grid is than the first, and the steps shrink with it.

    `allowances` has, for each field, how far its record may be from the computed values. `scales` has the deviation of
    each field, if an earlier pass has shown it.
    """

    grid: CellGrid
    refinement: float
    allowances: Mapping[str, float]
    scales: Mapping[str, float]
    task: Task
    compiled: bool | None
    memory_gb: float


@dataclass(frozen=True)
class VolumePass:
    """The result of a pass.

    `imbalances` has, for each row without a source, the change of its total less what came in, relative to the sizes of
    those. `objection` is the error to raise if this pass is accurate enough to be believed. `binding` is for laws
    without diffusion: by the coordinate and the place of a side, points at which its conditions have to hold.
    """

    grid: CellGrid
    fields: dict[str, VolumeField]
    steps: int
    back_end: str
    imbalances: Mapping[int, float]
    notes: tuple[str, ...] = ()
    objection: ProblemError | None = field(default=None, compare=False)
    binding: Mapping[tuple[str, float], Points] = field(default_factory=dict)


def frame_times(statement: Statement) -> Floats:
    return np.linspace(*statement.domain[TIME], _FRAMES + 1)


def stop_times(statement: Statement) -> Floats:
    """The start, and each time at which a step must end: the data's breaks and features, and the frames."""
    edges = feature_edges(statement)[TIME]
    frames = frame_times(statement)
    return np.union1d(edges, frames[distances_from(edges, frames) > _SAME_TIME * statement.length(TIME)])


def stretches(stops: Sequence[float], least_steps: float) -> Iterator[tuple[float, float]]:
    """The end of each interval between stops, and the longest step in it.

    The span gets at least so many steps, and each interval its share of them, so that all steps shrink with the cells.
    """
    span = stops[-1] - stops[0]
    for start, stop in itertools.pairwise(stops):
        yield stop, min(span / least_steps, (stop - start) / math.ceil(least_steps / len(stops)))


def steps_within(duration: float, longest: float) -> int:
    """How many equal steps, none longer than `longest` but for rounding, fill a duration."""
    return math.ceil(duration / longest - _SLACK)


def imbalance(grid: CellGrid, first: Floats, last: Floats, outflow: Floats) -> float:
    """The change of a total plus what has left through each face, relative to the size of those terms."""
    inside = grid.volumes > 0
    volumes = grid.volumes[inside]
    size = volumes @ (np.abs(first[inside]) + np.abs(last[inside])) + np.abs(outflow).sum()
    return float(abs(volumes @ (last[inside] - first[inside]) + outflow.sum()) / (size or 1.0))


def face_areas(grid: CellGrid, axis: int) -> tuple[Indices, Floats]:
    """The faces on the two sides of an axis, and an array of their areas, which are negative on the lower side."""
    lower, upper = grid.layer(axis, 1), grid.layer(axis, -1)
    areas = np.zeros(grid.size)
    areas[upper] = grid.volumes[lower] / grid.widths(axis)[1]
    areas[lower] = -areas[upper]
    return np.concatenate([lower, upper]), areas


class Recorder:
    """Keeps what it must of the arrays `field k` as they change, and makes fields of that."""

    def __init__(self, form: ConservationForm, arrays: LoopArrays, settings: PassSettings) -> None:
        self.form = form
        self.arrays = arrays
        self.grid = grid = settings.grid
        self.times: list[float] = []
        self._names = [(f"field {index}", f"last {index}") for index in range(len(form.fields))]
        self._loops = [arrays.runner(f"record {index}", range(grid.size)) for index in range(len(form.fields))]
        self._places = range(grid.size)
        self._kept: list[list[tuple[Indices, Floats]]] = [[] for _ in form.fields]
        self._room = settings.memory_gb * 1e9 / _BYTES_A_VALUE
        self._frames = list(frame_times(form.statement) - _SAME_TIME * form.statement.length(TIME))
        self._keeps_all = False
        self._ghosts = [tuple(map(arrays.moved, own)) for own in _ghost_sources(grid)]
        for index, name in enumerate(form.fields):
            arrays.set(f"allowance {index}", settings.allowances[name])

    def follow(self, places: range) -> None:
        """Looks only at these places from now on. The others must not change meanwhile."""
        for index in range(len(self._names)):
            for name in (f"shallowest {index}", f"steepest {index}"):  # so that a place's first change is kept
                self.arrays[name][: self._places.start] = 0.0
                self.arrays[name][self._places.stop :] = 0.0
        self._places = places
        self._loops = [self.arrays.runner(f"record {index}", places) for index in range(len(self._names))]

    def add(self, time: float) -> None:
        """Takes note of the fields at a time. Raises MemoryError if the record outgrows its limit."""
        arrays = self.arrays
        if self.times:
            arrays.set("time before", self.times[-1])
            arrays.set("frame", self._keeps_all)
            arrays.set("started", len(self.times) > 1)
        arrays.set("time", time)
        for (name, last), loop, kept in zip(self._names, self._loops, self._kept):
            values = arrays[name]
            for ghosts, first, second in self._ghosts:
                values[ghosts] = 0.5 * (values[first] + values[second])
            if self.times:
                loop()
                places = arrays.nonzero("keep", self._places)
                kept.append((arrays.on_host(places), arrays.on_host(arrays[last][places])))
                self._room -= len(places)
            arrays.swap(name, last)
        if self._room < 0:
            raise MemoryError
        self._keeps_all = time >= self._frames[0]
        if self._keeps_all:
            self._frames.pop(0)
        self.times.append(time)

    def fields(self, has_rough_sides: bool) -> dict[str, VolumeField]:
        """The record as fields, with the last values of all nodes."""
        grid = self.grid
        statement = self.form.statement
        nodes = {name: grid.nodes(axis) for axis, name in enumerate(statement.space)} | {TIME: np.array(self.times)}
        axes = [nodes[own] for own in statement.coordinates]
        lasts = [self.arrays.read(last) for _, last in self._names]

        def sorted_by_node(index: int) -> VolumeField:
            places, values = zip(*self._kept[index], (np.arange(grid.size), lasts[index]))
            starts = np.cumsum([0, *map(len, places)])
            by_time = (np.concatenate(values), np.concatenate(places), starts)
            by_node = sparse.csr_array(by_time, shape=(len(self.times), grid.size)).tocsc()  # a counting sort
            keys = np.repeat(np.arange(grid.size) * len(self.times), np.diff(by_node.indptr)) + by_node.indices
            return VolumeField(statement.coordinates, axes, keys, by_node.data, has_rough_sides)

        return dict(zip(self.form.fields, map_on_cores(sorted_by_node, range(len(lasts)))))


def _ghost_sources(grid: CellGrid) -> Sequence[tuple[Indices, Indices, Indices]]:
    """The ghosts that no loop fills, and two places whose mean each takes, in the order in which to fill them.

    They are the ends of periodic axes, and the edges and corners of the box.
    """
    found = []
    places = np.arange(grid.size).reshape(grid.shape)
    is_known = (grid.volumes > 0).reshape(grid.shape)
    axes = sorted(range(len(grid.shape)), key=grid.is_periodic)
    for axis in axes:
        for end in (0, -1) if not grid.is_periodic(axis) else ():
            is_known.flat[grid.layer(axis, end)] = True
    for axis in axes:
        lines, known = np.moveaxis(places, axis, 0), np.moveaxis(is_known, axis, 0)
        inner = [1, -2]
        wanted = ~known[[0, -1]] & known[inner]
        if wanted.any():
            other = inner[::-1] if grid.is_periodic(axis) else inner
            found.append((lines[[0, -1]][wanted], lines[inner][wanted], lines[other][wanted]))
            known[[0, -1]] |= wanted
    return found

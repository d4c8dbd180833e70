"""The accepted steps of a march, and the fields that they make.

A march is an integration in time, or along the coordinate that plays its part. A step's `nodes` are positions on [-1,
1], and its values are (nodes, unknowns). `system` is the discrete equations on one mesh. A field's deviation is its RMS
about its mean.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

import numpy as np

from pdsl.fields.axes import CellAxis
from pdsl.fields.base import Floats
from pdsl.numerics.polynomials import Nodes, basis
from pdsl.results.work import Work
from pdsl.solvers.discretisation.interface import Discretisation
from pdsl.solvers.discretisation.result import PassResult
from pdsl.solvers.memo import Snapshot

_BATCH_VALUES = 1_000_000  # handled at once, so that temporary arrays stay small beside the history itself


class History:
    """The steps of a march so far. Each keeps its values at `nodes`, on the mesh that it was taken on."""

    def __init__(self, start: float, nodes: Nodes) -> None:
        """Starts with no steps, at the time `start`. `times` will hold the ends of all steps."""
        self.times = [start]
        self.nodes = nodes
        self._runs: list[tuple[Discretisation, list[Floats]]] = []  # consecutive steps on one mesh
        self._current: Discretisation | None = None
        self._skipped: Floats | None = None  # the state before the steps that were too short to keep

    def __len__(self) -> int:
        return len(self.times) - 1

    def add(self, end: float, system: Discretisation, values: Floats) -> None:
        """Appends a step. One that is too short to change the time in floating point joins the next, as a line."""
        if self._skipped is not None:
            values = self._skipped + (np.array(self.nodes)[:, None] + 1) / 2 * (values[-1] - self._skipped)
        self._skipped = values[:1] if end == self.times[-1] else None
        if self._skipped is not None:
            return
        if system is not self._current:
            self._current = system
            self._runs.append((system.without_caches(), []))
        self.times.append(end)
        self._runs[-1][1].append(values)

    def states_at(self, times: Floats, order: int, system: Discretisation, until: float) -> Floats:
        """A derivative in time at earlier times of a forward march, as (times, unknowns) on the mesh of `system`.

        At the end of a step it is that of the next step, unless that starts at `until` or later.
        """
        last = min(bisect_left(self.times, until), len(self)) - 1
        numbers = np.array([min(bisect_right(self.times, time) - 1, last) for time in times.tolist()])
        begins, ends = np.array([self.times[number : number + 2] for number in numbers]).T
        halves = (ends - begins) / 2
        weights = basis(self.nodes, (times - begins) / halves - 1, order) / halves[:, None] ** order
        states = np.empty((len(times), system.size))
        first = 0  # the number of each run's first step
        for source, steps in self._runs:
            if (own := (first <= numbers) & (numbers < first + len(steps))).any():
                values = np.array([steps[number - first] for number in numbers[own]])
                found = np.einsum("tn,tnu->tu", weights[own], values - values[:, :1]) + (0 if order else values[:, 0])
                is_current = steps is self._runs[-1][1] and system is self._current
                states[own] = found if is_current else system.transfer(found, source)
            first += len(steps)
        return states

    def meshes(self) -> list[tuple[float, Discretisation]]:
        """The equations on each mesh so far, after the time from which it was used."""
        firsts = accumulate((len(steps) for _, steps in self._runs), initial=0)
        return [(self.times[first], system) for first, (system, _) in zip(firsts, self._runs)]

    def first_norms(self) -> Floats:
        """Each field's RMS at the start."""
        system, steps = self._runs[0]
        return system.norms(steps[0][:1])

    def move(self, system: Discretisation, source: Discretisation) -> None:
        """Takes what the next step needs from the `source` mesh to this one. Earlier steps stay where they are."""
        if self._skipped is not None:
            self._skipped = system.transfer(self._skipped, source)

    def snapshot(self) -> Snapshot:
        """A function that returns the steps so far as plain data, for a checkpoint that may be written later.

        Later steps only add to the lists, so their lengths are all that must be noted now.
        """
        count = len(self.times)
        runs = [(mesh, steps, len(steps)) for mesh, steps in self._runs]
        return lambda: {
            "times": np.array(self.times[:count]),
            "runs": [(mesh.saved(), np.array(steps[:length])) for mesh, steps, length in runs],
        }

    def restore(self, saved: Work, system: Discretisation) -> None:
        """Takes up the steps of a `snapshot`. `system` is the problem on any mesh."""
        self.times = saved["times"].tolist()
        self._runs = [(system.restored(mesh), list(steps)) for mesh, steps in saved["runs"]]

    def result(self, system: Discretisation, details: Mapping[str, Any], with_states: bool = False) -> PassResult:
        """The march as fields on its last mesh. This uses the steps up.

        `details` are counts for the report. With `with_states` the result also keeps the unknowns at all nodes.
        """
        states = self._gathered(system)
        times = np.array(self.times)
        nodes = self.nodes
        if times[-1] < times[0]:
            times = times[::-1].copy()
            nodes = tuple(-node for node in reversed(nodes))
            states = states[::-1]
        steps = CellAxis(times, nodes)
        moments = _moments(system, states, steps.shares)
        kept = states if with_states else None
        return PassResult(system.without_caches(), system.fields(states, steps), *moments, details, None, kept, steps)

    def _gathered(self, system: Discretisation) -> Floats:
        """The states at the nodes of all steps, on the last mesh, which holds the earlier ones exactly."""
        states = np.empty((len(self) * len(self.nodes), system.size))
        row = 0
        while self._runs:
            source, steps = self._runs.pop(0)
            is_current = not self._runs and system is self._current
            for part in _batches(steps):
                states[row : row + len(part)] = part if is_current else system.transfer(part, source)
                row += len(part)
        return states


def _moments(system: Discretisation, states: Floats, shares: Floats) -> tuple[Floats, Floats]:
    """Each field's mean and deviation over space and time, where each state stands for a share of the time."""
    means = system.means((shares @ states)[None])
    centre = system.uniform(means)
    count = max(1, _BATCH_VALUES // system.size)
    variances = np.zeros(len(means))
    for start in range(0, len(states), count):
        part = (states[start : start + count] - centre) * np.sqrt(shares[start : start + count, None])
        variances += len(part) * system.norms(part) ** 2
    return means, np.sqrt(variances)


def _batches(steps: list[Floats]) -> Iterator[Floats]:
    """The steps' values end to end, a few at a time."""
    count = max(1, _BATCH_VALUES // steps[0].size)
    if count == 1:
        return iter(steps)
    return (np.concatenate(steps[start : start + count]) for start in range(0, len(steps), count))

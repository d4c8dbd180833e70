"""The observation operator, which takes a path and its sensitivities to the readings and theirs, and its transpose.

A jet variable is interpolated in space by the discretisation's `observe`, and in time by each step's polynomial.

A jet variable is a field or one of its derivatives, and a reading is a measured value of an expression of them. A path
is the discrete solution, as (steps, stages + depth, unknowns of the mesh): each Radau step's increments, then its
starting state with its derivatives in time. A step's nodes are its start and its stages. `values` are the fit's
unknowns, and sensitivities are derivatives by them. The march is the stepping in time, and a break is a time at which
the data switch. The transposes serve adjoint solves: weights on a quantity are a scalar's derivatives by it.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from pdsl.compiler.discontinuities.breaks import breaks
from pdsl.fields.base import Floats
from pdsl.kernel.evaluator import Kernel
from pdsl.language.experiments import Observed
from pdsl.language.statement import Statement
from pdsl.language.symbols import JetVariable, jet_variables, partial, symbol
from pdsl.numerics.arrays import slices
from pdsl.solvers.discretisation.interface import Discretisation
from pdsl.solvers.discretisation.parameter_derivatives import SymbolicDerivatives, Values
from pdsl.solvers.transient.given_steps import RadauSteps

_CHUNK_SITES = 20_000  # at once, so that their values at all stages stay small beside the Jacobian
_CHUNK_ENTRIES = 4e6  # of one matrix of interpolation in space: 50 MB
_KEPT_ENTRIES = 2e7  # beyond these, the matrices are made again for each use


class Sensor:
    """One observed expression with its readings' places. It is compiled once, for all meshes."""

    def __init__(self, statement: Statement, observed: Observed) -> None:
        """`observed` has the expression, and the coordinates of its readings as `points`. The kernel gives the
        expression with its derivatives by each jet variable and by the unknowns.
        """
        expression = observed.expression
        self.observed = observed
        self.count = len(observed.rows)
        self.jet_variables = jet_variables(expression)
        self._by_unknowns = SymbolicDerivatives(statement, [expression])
        slopes = [partial(expression, jet.symbol) for jet in self.jet_variables]
        inputs = [*map(symbol, observed.points), *(jet.symbol for jet in self.jet_variables)]
        self._kernel = Kernel(statement, [expression, *slopes, *self._by_unknowns.expressions], inputs)

    def read(self, jets: Sequence[Floats], values: Values, columns: int) -> Floats:
        """The predicted readings as (readings, columns), from each jet variable in that shape.

        The first column is the value, and any others are its sensitivities.
        """
        if self.observed.expression.is_Symbol and jets:
            return jets[0]
        value, slopes, by_unknowns = self._evaluated(jets, values)
        readings = np.zeros((self.count, columns))
        for jet, slope in zip(jets, slopes):
            readings += jet * slope
        readings[:, 0] = value
        if columns > 1:
            self._by_unknowns.add_into([readings[:, 1:]], by_unknowns, values)
        return readings

    def transposed(self, jets: Sequence[Floats], values: Values, weights: Floats) -> tuple[list[Floats], Floats]:
        """Takes weights on the readings to those on each jet variable, and to those on the unknowns directly."""
        _, slopes, by_unknowns = self._evaluated(jets, values)
        return [weights * slope for slope in slopes], self._by_unknowns.contract([weights], by_unknowns, values)

    def _evaluated(self, jets: Sequence[Floats], values: Values) -> tuple[Any, list[Floats], list[Any]]:
        """The expression, its slope by each jet variable as a column, and the results for `SymbolicDerivatives`."""
        value, *others = self._kernel(*self.observed.points.values(), *(jet[:, 0] for jet in jets), parameters=values)
        return value, [np.reshape(slope, (-1, 1)) for slope in others[: len(jets)]], others[len(jets) :]


class _Chunk(NamedTuple):
    """The interpolation for some of the readings. A site is a place within one step, and may serve many."""

    readings: np.ndarray
    in_space: sparse.csr_array  # from the unknowns of all steps to the sites
    in_time: sparse.csr_array  # from the nodes of all sites to the readings


class JetInterpolation:
    """One jet variable at the places and times of some readings, as a linear map of the states at the steps' nodes.

    Those are given as (steps, unknowns, nodes, columns).
    """

    def __init__(self, system: Discretisation, steps: RadauSteps, jet: JetVariable, observed: Observed) -> None:
        """Finds each reading's place and step. `system` is the discretisation in space, and `observed` has the
        readings' coordinates, which any that the jet variable is pinned `at` override, as in u(0, t).
        """
        self._system = system
        self._steps = steps
        self._count = len(observed.rows)
        points = {**observed.points, **{name: np.full(self._count, place) for name, place in jet.at}}
        coordinates = system.plan.fields[jet.field].coordinates
        self._places = {name: points[name] for name in coordinates}
        self._jet_in_space = JetVariable(jet.field, tuple(name for name in jet.derivative if name in coordinates))
        self._order_in_time = len(jet.derivative) - len(self._jet_in_space.derivative)
        march = system.plan.march
        self._times = None
        self._step_of = np.zeros(self._count, np.intp)
        if march:  # a field that does not depend on time is read at the end
            is_timed = march.coordinate in system.plan.statement.fields[jet.field]
            self._times = points[march.coordinate] if is_timed else np.full(self._count, march.end)
            self._step_of = steps.locate(self._times)
        self._kept: list[_Chunk] = []

    def __call__(self, nodes: Floats) -> Floats:
        """The jet variable, as (readings, columns)."""
        columns = nodes.shape[-1]
        by_unknown = nodes.reshape(-1, nodes.shape[2] * columns)
        result = np.empty((self._count, columns))
        for chunk in self._chunks():
            result[chunk.readings] = chunk.in_time @ (chunk.in_space @ by_unknown).reshape(-1, columns)
        return result

    def add_transposed(self, weights: Floats, nodes: Floats) -> None:
        """Adds to `nodes` what weights given as (readings, columns) mean for them."""
        for chunk in self._chunks():
            at_sites = (chunk.in_time.T @ weights[chunk.readings]).reshape(chunk.in_space.shape[0], -1)
            nodes += (chunk.in_space.T @ at_sites).reshape(nodes.shape)

    def _chunks(self) -> Iterator[_Chunk]:
        """Yields the interpolation matrices for a part of the readings at a time, and keeps them if they are small."""
        if self._kept:
            yield from self._kept
            return
        # Sorted by place and then by step, the readings of one site are neighbours.
        order = np.lexsort([self._step_of, *self._places.values()])
        new_place = _changes([values[order] for values in self._places.values()], self._count)
        new_site = new_place | _changes([self._step_of[order]], self._count)
        site_starts = np.flatnonzero(new_site)
        row_entries = self._observe(order[:1]).nnz or 1
        length = int(np.clip(_CHUNK_ENTRIES / row_entries, 1, _CHUNK_SITES))
        made = []
        for part in np.split(np.arange(self._count), site_starts[length::length]):
            chunk = self._chunk(order[part], new_place[part], new_site[part])
            if row_entries * len(site_starts) <= _KEPT_ENTRIES:
                made.append(chunk)
            yield chunk
        self._kept = made

    def _chunk(self, readings: np.ndarray, new_place: np.ndarray, new_site: np.ndarray) -> _Chunk:
        """The interpolation matrices for the readings with these indices, which are sorted by place and then by step.

        The flags mark the readings that begin a new place, and a new site: a pair of a place and a step.
        """
        new_place[0] = True
        at_sites = self._observe(readings[new_place])[(np.cumsum(new_place) - 1)[new_site]]
        offsets = np.repeat(self._step_of[readings[new_site]] * self._system.size, np.diff(at_sites.indptr))
        shape = at_sites.shape[0], len(self._steps) * self._system.size
        in_space = sparse.csr_array((at_sites.data, at_sites.indices + offsets, at_sites.indptr), shape)

        weights = np.ones((len(readings), 1))
        if self._times is not None:
            weights = self._steps.interpolation(self._step_of[readings], self._times[readings], self._order_in_time)
        site_of = np.cumsum(new_site, dtype=np.int32) - 1
        return _Chunk(readings, in_space, _block_rows(weights, site_of, shape[0]))

    def _observe(self, readings: np.ndarray) -> sparse.csr_array:
        """The discretisation's interpolation to the places of these readings."""
        places = {name: values[readings] for name, values in self._places.items()}
        return sparse.csr_array(self._system.observe(self._jet_in_space, places))


class LumpedInterpolation:
    """As `JetInterpolation`, for a field that varies only in time. The matrix in time is shared with other fields."""

    def __init__(self, system: Discretisation, jet: JetVariable, in_time: sparse.csr_array) -> None:
        """`in_time` takes values at the nodes of all steps to the jet variable's derivative at the readings."""
        self._weights = sparse.csr_array(system.observe(JetVariable(jet.field), {})).toarray()[0]
        self._unknowns = np.flatnonzero(self._weights)
        self._in_time = in_time

    def __call__(self, nodes: Floats) -> Floats:
        at_nodes = sum(self._weights[unknown] * nodes[:, unknown] for unknown in self._unknowns)
        return np.asarray(self._in_time @ np.reshape(at_nodes, (-1, nodes.shape[-1])))

    def add_transposed(self, weights: Floats, nodes: Floats) -> None:
        at_nodes = (self._in_time.T @ weights).reshape(nodes[:, 0].shape)
        for unknown in self._unknowns:
            nodes[:, unknown] += self._weights[unknown] * at_nodes


def _matrix_in_time(steps: RadauSteps, times: Floats, order: int) -> sparse.csr_array:
    """The matrix from values at the nodes of all steps to their derivative of that order at these times."""
    step_of = steps.locate(times)
    weights = steps.interpolation(step_of, times, order)
    return _block_rows(weights, step_of, len(steps))


def _block_rows(weights: Floats, block_of: np.ndarray, blocks: int) -> sparse.csr_array:
    """The matrix with so many `blocks` of columns, in which each row of `weights` fills the block that it is given."""
    rows, width = weights.shape
    columns = block_of[:, None] * width + np.arange(width, dtype=block_of.dtype)
    pointers = width * np.arange(rows + 1, dtype=block_of.dtype)
    return sparse.csr_array((weights.ravel(), columns.ravel(), pointers), (rows, blocks * width))


def _changes(keys: Sequence[np.ndarray], count: int) -> np.ndarray:
    """Flags the first of so many entries, and those at which any of the keys differs from the entry before."""
    flags = np.arange(count) == 0
    for key in keys:
        flags[1:] |= key[1:] != key[:-1]
    return flags


class ObservationOperator:
    """All the readings of one experiment, on one mesh and its steps."""

    def __init__(self, system: Discretisation, steps: RadauSteps, sensors: Sequence[Sensor]) -> None:
        """`system` is the discretisation in space, and `sensors` has one for each observed expression. `count` is all
        their readings.
        """
        self.system = system
        self.steps = steps
        self.sensors = sensors
        self.count = sum(sensor.count for sensor in sensors)

    def __call__(self, solved: Floats, values: Values) -> Floats:
        """The readings of a path whose last axis holds it and any sensitivities, with the same last axis."""
        columns = solved.shape[-1]
        jets = self._jets(solved)
        return np.concatenate([sensor.read(own, values, columns) for sensor, own in zip(self.sensors, jets)])

    def transposed(self, path: Floats, values: Values, weights: Floats) -> tuple[Floats, Floats]:
        """Takes weights on the readings, as (readings, columns), to weights on the path and on the fit's unknowns.

        The second are (columns, unknowns), and count only where an observed expression holds an unknown itself.
        """
        steps = self.steps
        on_nodes = np.zeros((len(steps), self.system.size, steps.stages + bool(steps.depth), weights.shape[1]))
        direct = []
        rows = slices(sensor.count for sensor in self.sensors)
        for sensor, jets, maps, own in zip(self.sensors, self._jets(path[..., None]), self._interpolations, rows):
            on_jets, on_unknowns = sensor.transposed(jets, values, weights[own])
            direct.append(on_unknowns)
            for interpolation, part in zip(maps, on_jets):
                interpolation.add_transposed(part, on_nodes)
        return self._from_nodes(on_nodes.swapaxes(1, 2)), np.sum(direct, axis=0)

    @cached_property
    def _interpolations(self) -> list[list[JetInterpolation | LumpedInterpolation]]:
        """For each sensor, the interpolation of each of its jet variables."""
        return [list(self._interpolations_of(sensor)) for sensor in self.sensors]

    def _interpolations_of(self, sensor: Sensor) -> Iterator[JetInterpolation | LumpedInterpolation]:
        plan, observed = self.system.plan, sensor.observed
        in_time: dict[int, sparse.csr_array] = {}  # by the order of the derivative
        for jet in sensor.jet_variables:
            if not plan.march or jet.at or plan.statement.fields[jet.field] != (plan.march.coordinate,):
                yield JetInterpolation(self.system, self.steps, jet, observed)
                continue
            if (order := len(jet.derivative)) not in in_time:
                in_time[order] = _matrix_in_time(self.steps, observed.points[plan.march.coordinate], order)
            yield LumpedInterpolation(self.system, jet, in_time[order])

    def _jets(self, solved: Floats) -> Iterator[list[Floats]]:
        """Each sensor's jet variables, as (readings, columns)."""
        nodes = np.ascontiguousarray(self.at_nodes(solved).swapaxes(1, 2))
        return ([interpolation(nodes) for interpolation in own] for own in self._interpolations)

    def at_nodes(self, path: Floats) -> Floats:
        """Each step's states at its start and at its stages, as (steps, nodes, unknowns, any further axes)."""
        if not self.steps.depth:
            return path
        stages = self.steps.stages
        nodes = np.repeat(path[:, stages, None], stages + 1, axis=1)
        nodes[:, 1:] += path[:, :stages]
        constrained = ~self.system.has_rate
        if constrained.any():  # these may jump at a break, so their start there is extrapolated from the stages
            back = np.tensordot(path[self._restarts, :stages], self.steps.method.back_to_start, (1, 0))
            nodes[self._restarts, 0] += back * constrained.reshape(-1, *[1] * (path.ndim - 3))
        return nodes

    def _from_nodes(self, nodes: Floats) -> Floats:
        """The transpose of `at_nodes`, for weights with a last axis of columns."""
        if not self.steps.depth:
            return nodes
        stages = self.steps.stages
        path = np.zeros((len(nodes), stages + self.steps.depth, *nodes.shape[2:]))
        path[:, :stages] = nodes[:, 1:]
        path[:, stages] = nodes.sum(axis=1)
        constrained = nodes[self._restarts, :1] * ~self.system.has_rate[:, None]
        path[self._restarts, :stages] += constrained * self.steps.method.back_to_start[:, None, None]
        return path

    @cached_property
    def _restarts(self) -> np.ndarray:
        """The steps that begin at the start or at a break."""
        march = self.system.plan.march
        assert march
        places = breaks(self.system.plan.statement)[march.coordinate]
        return np.flatnonzero(np.isin(self.steps.edges[:-1], [march.start, *places]))

    @cached_property
    def whole_adjoints(self) -> float:
        """The cost of an adjoint solve for every reading, in sweeps over all steps.

        A reading's solve only goes back from its own time, so it counts as a fraction of a sweep.
        """
        march = self.system.plan.march
        total = 0.0
        for sensor in self.sensors:
            times = sensor.observed.points.get(march.coordinate) if march else None
            total += sensor.count if times is None else (self.steps.locate(times) + 1).sum() / len(self.steps)
        return total

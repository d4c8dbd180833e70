"""How strongly a system of ODEs amplifies an error made at each time, and what each step may therefore leave.

Two passes agree if both damp a component that is far below the tolerance, although it may grow to matter later. The
linearised equations tell. Their propagators are multiplied backwards from the end, which gives the weights of the dual
weighted residual method (Cao and Petzold, SIAM J. Sci. Comput. 26, 2004) for the error measure itself.

A pass is one solve of the whole problem, each finer than the last. A gain is the relative error of the whole answer per
unit error made at one time. A propagator is the derivative of a step's end by its start. An exponent is a mode's
complex rate times the step. An axis called order runs over the derivatives in time, and each field of an ODE is one
unknown. A field's deviation is its RMS about its mean.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.linalg import lapack

from pdsl.compiler.point import Point
from pdsl.fields.axes import highest_terms
from pdsl.fields.base import Floats
from pdsl.numerics.characteristic_exponents import exponents_in_a_step
from pdsl.numerics.polynomials import Nodes, exact_basis, to_legendre
from pdsl.numerics.radau import Radau, radau
from pdsl.results.measure import equation_scale
from pdsl.solvers.discretisation.interface import Discretisation
from pdsl.solvers.discretisation.level import Level
from pdsl.solvers.discretisation.result import PassResult
from pdsl.solvers.transient.sparse_gains import Matrices, RandomProbes
from pdsl.solvers.transient.switches import Ramps

ROUNDING = 4e-15  # of a value, after a step's arithmetic
DENSE_UNKNOWNS = 100  # beyond these, dense propagators take longer than the march itself
_LARGEST = 1e140  # a gain is cut off here, so that its square is finite
_DECAYED = -3.0  # exponent over a step, below which the step need not resolve a mode
_LEAST_DISCOUNT = 1e-6  # for data that vary faster than the modes
_ROUNDED = 1e3  # spacings of floating-point numbers: a shorter step is not kept as it was taken
_UNCOMPRESSED = 4  # times its width: the height of a Cholesky factor from which a QR step is worth its cost
_ENTRIES = 1_000_000  # of the matrices that are held at once
_INSIDE = 1e-3  # of a step: its ends are moved in by this much, to be on its own side of a break
_FLAT = 1e-12  # of a field's size: a smaller deviation is rounding, as in the error measure


@dataclass(frozen=True)
class Sensitivity:
    """`gains` are (steps, order, fields): the relative error of the answer, per unit error in a field or its rate.

    Steps lie between the `times`, which rise.
    """

    times: Floats
    gains: Floats

    def weights(self, time: float, step: float) -> Floats:
        """The gain of an error in each field, made in this step."""
        first, last = self.times[1:-1].searchsorted(sorted((time, time + step)))
        return _of_values(self.gains[first : last + 1].max(axis=0), np.array(step))

    def joined(self, other: "Sensitivity") -> "Sensitivity":
        """The larger of the two at every time."""
        times = np.union1d(self.times, other.times)
        parts = [part.gains[np.searchsorted(part.times[1:-1], times[:-1], side="right")] for part in (self, other)]
        return Sensitivity(times, np.maximum(*parts))


@dataclass(frozen=True)
class Analysis:
    """What the errors of one pass grow to."""

    sensitivity: Sensitivity
    truncation: float  # the most that one step's error grows to, as a share of what is allowed
    rounding: float  # the most that one rounding error grows to, as a relative error of the answer
    rounded_at: float  # when that one is made
    rounded_in: str  # and in which field


def analyse(level: Level, system: Discretisation, outcome: PassResult, allowed: float) -> Analysis:
    """Follows errors through a finished pass over ODEs. `allowed` is what a step's error may grow to."""
    path = _Path(system, outcome)
    tick = partial(level.task.tick, "following errors through the linearised equations")
    find_gains = _dense_gains if system.size <= DENSE_UNKNOWNS else _sparse_gains
    # The slope of a ramp is not resolved, and would show growth that is not there.
    carried = ~path.is_reset(outcome.details.get("events", {})) & ~path.meets_a_ramp()[:, None]
    gains, last_matrices = find_gains(path, _scales(system, outcome), carried, tick)
    gains = gains.reshape(len(path.steps) + 1, -1, system.size)
    roundings = np.finfo(float).eps / 2 * np.abs(path.starts) * gains[:-1]
    step, _, field = np.unravel_index(np.argmax(roundings), roundings.shape)

    within = np.maximum(gains[:-1], gains[1:])
    weights = _of_values(within, path.steps) / allowed
    errors = tails(path.method.nodes, path.values) * weights
    errors[np.abs(path.steps) < _ROUNDED * np.spacing(np.abs(path.times[1:]))] = 0
    doubtful = errors.max(axis=1) > 1
    if doubtful.any():
        matrices = None if last_matrices is None else last_matrices[doubtful]
        errors[doubtful] = local_errors(
            path.method, matrices, path.values[doubtful], path.steps[doubtful], weights[doubtful]
        )
    order = 1 if path.steps[0] > 0 else -1
    return Analysis(
        Sensitivity(path.times[::order].copy(), within[::order].copy()),
        truncation=float(errors.max()),
        rounding=float(roundings.max()),
        rounded_at=float(path.times[step]),
        rounded_in=list(system.columns)[field],
    )


def _dense_gains(
    path: "_Path", scales: Floats, carried: np.ndarray, tick: Callable[[], None]
) -> tuple[Floats, Floats | None]:
    """The gains at the start of each step and at the end, and the Jacobians at each step's last stage.

    `carried` says, as (steps, size), which errors at a step's end follow from those at its start.
    """
    propagators = []
    last_matrices = []
    for part in path.parts():
        tick()
        matrices = path.matrices(part)
        propagators.append(_propagators(path.method, matrices, path.steps[part]))
        last_matrices.append(matrices[:, -1])
    maps = np.concatenate(propagators) * carried[:, :, None]
    return _gains(maps, path.steps, scales), np.concatenate(last_matrices)


def _sparse_gains(
    path: "_Path", scales: Floats, carried: np.ndarray, tick: Callable[[], None]
) -> tuple[Floats, Floats | None]:
    """Estimates of the same gains, without any dense matrix."""
    probes = RandomProbes(path.method, scales, path.starts.shape[1], tick)
    gains = np.zeros((len(path.steps) + 1, path.starts[0].size))
    for index, share in reversed(list(enumerate(path.steps / path.steps.sum()))):
        gains[index] = probes.gains(path.sparse_matrices(index), path.steps[index], share, carried[index])
    return gains, None


def tails(nodes: Nodes, values: Floats) -> Floats:
    """The size of the highest terms of (steps, nodes, fields), as (steps, fields)."""
    terms = highest_terms(nodes) @ (values - values[:, :1])
    return np.asarray(np.hypot(terms[:, 0], terms[:, 1]))


def local_errors(method: Radau, matrices: Floats | None, values: Floats, steps: Floats, weights: Floats) -> Floats:
    """The weighted error at the end of each step, as (steps, fields). It is 1 at the tolerance.

    The tolerance is the inverse of the `weights`, plus rounding. The highest terms measure the error inside a step.
    That at its end has twice the order, provided that the step resolves both the solution and the modes of the
    linearised equations.

    `values` are (steps, nodes, fields). `matrices` are the Jacobians at each step's last stage, as (steps, order, rows,
    columns). Without them, nothing is known of the modes, and the error inside the step is returned.
    """
    inside = tails(method.nodes, values)
    sizes = np.abs(values).max(axis=1)
    if matrices is None:
        rounding = ROUNDING * (1 + method.stages) * sizes
        return np.asarray(np.maximum(inside - rounding / 2, 0) * weights / (1 + rounding * weights))
    quickest = np.nanmax(np.abs(_exponents(matrices, steps)), axis=-1, initial=0.0, keepdims=True)
    # The error at the end is that of a quadrature of the highest rate, and goes with the square of that rate's highest
    # terms. Each derivative makes those larger by about their degree.
    roughening = method.stages ** (2 * (matrices.shape[1] - 1))
    of_solution = roughening * inside / (np.ptp(values, axis=1) + np.finfo(float).tiny)
    discount = np.maximum(of_solution, (quickest / method.stages) ** method.stages).clip(_LEAST_DISCOUNT, 1)
    # Rounding in the other fields reaches each field through its equation.
    powers = (method.shifts[0] / steps[:, None]) ** np.arange(matrices.shape[1])
    response = _solved(
        np.einsum("so,sorc->src", powers, matrices), np.broadcast_to(np.eye(sizes.shape[1]), matrices[:, 0].shape)
    )
    passed_on = np.abs(response) @ np.abs(matrices[:, 0]) @ sizes[:, :, None]
    rounding = ROUNDING * (sizes + method.stages * passed_on[:, :, 0])
    inside = np.maximum(inside - rounding / 2, 0)  # noise does not fall with the step, and must not hold it back
    return np.asarray(
        np.minimum(inside * discount * weights / (1 + rounding * weights), inside / (rounding + np.finfo(float).tiny))
    )


def _of_values(gains: Floats, steps: Floats) -> Floats:
    """The gain of an error in a value within a step, which is also one in its rates, from (..., order, fields)."""
    if gains.shape[-2] == 1:
        return gains[..., 0, :]
    return np.asarray((gains / np.abs(steps)[..., None, None] ** np.arange(gains.shape[-2])[:, None]).sum(axis=-2))


class _Path:
    """The steps of a finished pass, in the order in which they were taken."""

    def __init__(self, system: Discretisation, outcome: PassResult) -> None:
        """Rebuilds the states' derivatives in time from each step's polynomial.

        `values` are (steps, nodes, fields), and `starts` are (steps, order, fields).
        """
        march = system.plan.march
        assert march
        axis = outcome.steps
        assert axis and outcome.states is not None
        order = 1 if march.end > march.start else -1
        self.system = system
        self.method = radau(len(axis.nodes) - 1)
        self.times = axis.edges[::order]
        self.steps = np.diff(self.times)
        self.values = outcome.states[::order].reshape(len(self.steps), len(axis.nodes), -1)
        nodes = self.method.nodes
        moved = self.values - self.values[:, :1]
        self._states = [self.values] + [
            exact_basis(nodes, nodes, rank) @ moved * (2 / self.steps[:, None, None]) ** rank
            for rank in range(1, march.depth + 1)
        ]
        self.starts = np.stack([state[:, 0] for state in self._states[:-1]], axis=1)

    def parts(self) -> Iterator[slice]:
        """Groups of steps whose matrices fit in memory together."""
        count = max(1, _ENTRIES // (self.method.stages * self.system.size) ** 2)
        return (slice(start, start + count) for start in range(0, len(self.steps), count))

    def _point(self, part: slice, nodes: slice) -> Point:
        """Those nodes of those steps, as one batch."""
        fractions = np.append(0, self.method.fractions).clip(_INSIDE, 1 - _INSIDE)[nodes]
        times = self.times[:-1][part, None] + self.steps[part, None] * fractions
        return Point([state[part, nodes].reshape(times.size, -1) for state in self._states], times.ravel())

    def matrices(self, part: slice) -> Floats:
        """The Jacobians, as (steps, stages, order, rows, columns)."""
        found = self.system.linearise(self._point(part, slice(1, None))).dense()
        return found.reshape(-1, self.method.stages, *found.shape[1:])

    def is_reset(self, times: Mapping[str, Sequence[float]]) -> np.ndarray:
        """As (steps, order * fields): whether an event sets the quantity as the step ends. `times` are by event.

        What its error was until then says nothing about what it is afterwards.
        """
        names = list(self.system.columns)
        flags = np.zeros(self.starts.shape, bool)
        for event in self.system.plan.lowered.events:
            steps = np.isin(self.times[1:], times[event.origin.text])
            for jet, _ in event.assignments:
                flags[steps, len(jet.derivative) : len(jet.derivative) + 1, names.index(jet.field)] = True
        return flags.reshape(len(flags), -1)

    def sparse_matrices(self, index: int) -> Matrices:
        """The Jacobians of one step, by stage and then by order."""
        jacobian = self.system.linearise(self._point(slice(index, index + 1), slice(1, None)))
        return [jacobian.matrices(stage) for stage in range(self.method.stages)]

    def meets_a_ramp(self) -> np.ndarray:
        """For each step, whether it enters or leaves a ramp that stands in for a jump."""
        if not self.system.plan.ramps:
            return np.zeros(len(self.steps), bool)
        sides = Ramps(self.system).sides(self._point(slice(None), slice(None)))
        return np.asarray(np.ptp(sides.reshape(len(sides), len(self.steps), -1), axis=2).any(axis=0))


def _scales(system: Discretisation, outcome: PassResult) -> Floats:
    """The size that each field's error is relative to: its deviation, or its magnitude if it is nearly constant."""
    statement = system.plan.statement
    scales = []
    assert outcome.states is not None
    for name, size, deviation in zip(system.columns, np.abs(outcome.states).max(axis=0), outcome.deviations):
        if name not in statement.fields:
            size = np.inf
        elif len(statement.fields) > 1 or not deviation:
            size = max(size, equation_scale(statement, name))
        scales.append(deviation if deviation > _FLAT * size else size)
    return np.array(scales)


def _gains(propagators: Floats, steps: Floats, scales: Floats) -> Floats:
    """For the start of each step, and the end, the RMS relative error that follows from a unit error in each unknown.

    That is the root of the diagonal of the observability Gramian, which is kept as its Cholesky factor.

    `propagators` are (steps, size, size), for the state and its lower rates, and `scales` are the sizes that the
    fields' errors are relative to. The result is (steps + 1, size).
    """
    count, size = propagators.shape[:2]
    observed = np.eye(len(scales), size) / scales[:, None]
    shares = np.sqrt(steps / steps.sum())
    factor = np.zeros((0, size))
    gains = np.zeros((count + 1, size))
    for index in reversed(range(count)):
        factor = np.concatenate([factor, shares[index] * observed]) @ propagators[index]
        factor = np.minimum(np.maximum(factor, -_LARGEST), _LARGEST)
        if len(factor) > _UNCOMPRESSED * size:
            factor = np.triu(lapack.dgeqrf(factor)[0][:size])
        gains[index] = np.sqrt(np.square(factor).sum(axis=0))
    return gains


def _propagators(method: Radau, matrices: Floats, steps: Floats) -> Floats:
    """For each step, the derivative of the state and its lower rates at its end by those at its start.

    Where the step would damp a mode that does not decay, the Jacobian of each stage is held over that stage's share of
    the step, and its exponential is taken by scaling and squaring.
    """
    found = _tangents(method, matrices, steps)
    exponents = _exponents(matrices, steps[:, None])
    quickest = np.where(exponents.real > _DECAYED, np.abs(exponents), 0.0).max(axis=(1, 2))
    shares = to_legendre(method.nodes[1:])[0]
    for index in np.flatnonzero(quickest > method.stages):
        squarings = int(np.ceil(np.log2(quickest[index] * shares.max())))
        held = np.repeat(matrices[index][:, None], method.stages, axis=1)
        parts = _tangents(method, held, steps[index] * shares / 2**squarings)
        for _ in range(squarings):
            parts = (parts @ parts).clip(-_LARGEST, _LARGEST)
        found[index] = np.eye(found.shape[1])
        for part in parts:
            found[index] = (part @ found[index]).clip(-_LARGEST, _LARGEST)
    return np.nan_to_num(found, nan=0.0).clip(-_LARGEST, _LARGEST)


def _tangents(method: Radau, matrices: Floats, steps: Floats) -> Floats:
    """The propagators of the Radau steps as they were taken, as (steps, size, size) for the state and its rates.

    `matrices` are the Jacobians, as (steps, stages, order, rows, columns).
    """
    count, stages, orders, size, _ = matrices.shape
    units = np.eye((orders - 1) * size).reshape(orders - 1, -1)
    lengths = steps[:, None, None]

    def states(increments: Floats) -> Floats:
        found = np.stack(method.states(list(units), increments, lengths), axis=2)  # type: ignore[arg-type]
        return found.reshape(count, stages, orders, size, -1)

    at_rest = states(np.zeros((count, stages, units.shape[1])))
    residuals = (matrices @ at_rest).sum(axis=2).reshape(count, stages * size, -1)
    increments = -_solved(method.coupled(matrices, steps), residuals)
    return states(increments.reshape(count, stages, -1))[:, -1, :-1].reshape(count, (orders - 1) * size, -1)


def _solved(matrices: np.ndarray, right: Floats) -> np.ndarray:
    """Solves a stack of linear systems, with the rows put on a par since their units differ."""
    scales = np.abs(matrices).max(axis=-1, keepdims=True) + np.finfo(float).tiny
    try:
        return np.linalg.solve(matrices / scales, right / scales)
    except np.linalg.LinAlgError:  # the equations are degenerate at a node
        return np.asarray(np.linalg.pinv(np.nan_to_num(matrices / scales)) @ (right / scales))


def _exponents(matrices: Floats, steps: Floats) -> np.ndarray:
    """The eigenvalues of each step's matrix polynomial, times the step: how far each mode grows and turns in it.

    An algebraic equation has no finite eigenvalue, and gives NaN. So do all modes where the polynomial is singular.
    """
    try:
        return exponents_in_a_step(matrices, steps)
    except np.linalg.LinAlgError:
        if matrices.ndim == 3:
            return np.full((len(matrices) - 1) * matrices.shape[1], complex(np.nan, np.nan))
        steps = np.broadcast_to(steps, matrices.shape[:-3])
        return np.array([_exponents(part, step) for part, step in zip(matrices, steps)])

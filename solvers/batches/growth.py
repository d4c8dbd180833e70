"""Finds the runs in which the shared steps or the shared mesh may drop a mode that should grow.

Such a mode can stay below the tolerance in two passes, and matter in the true solution. The analysis is that of a
single solve, for all runs at once. Von Neumann's, with frozen coefficients, bounds the growth of every wave. Where a
step would damp the bound, Arnoldi's method finds whether the run's discrete equations really have such a mode.

A run is the solution for one set of parameter values. A pass solves the runs together on a shared mesh, and each is
finer than the last. An exponent is a mode's complex rate times the step, and an e-fold is growth by a factor of e. A
run's lag is the e-folds of true growth that the steps have lost. Sites are the points at which the coefficients are
sampled. `WAVES` lists the wavenumbers that are followed, in waves across the domain. A `Point` is not a place: it holds
a batch of states and their time derivatives, each as (batch, unknowns), with their times and parameters.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from pdsl.compiler.point import Point
from pdsl.fields.base import Floats
from pdsl.numerics.arrays import on_host
from pdsl.numerics.bisection import Flags
from pdsl.numerics.characteristic_exponents import exponents_in_a_step
from pdsl.solvers.batches.parameters import map_arrays, one_run
from pdsl.solvers.batches.shared_pass import SharedPass
from pdsl.solvers.discretisation.interface import Discretisation
from pdsl.solvers.discretisation.linearisation import Coefficient, Linearisation
from pdsl.solvers.transient.dispersion import (
    WAVES,
    Complex,
    FourierSymbol,
    directions,
    equation_groups,
    fastest_exponents,
)
from pdsl.solvers.transient.growth import SIGNIFICANT, shortest_needed
from pdsl.solvers.transient.spectrum import growing_rate

Gain = Callable[[Complex], Floats]  # the logarithm of what a step multiplies a mode by, given its exponent

_MOST_LAG = 1.0  # e-folds: a mode that comes out at over a third of its size shows in the difference between passes
_DRIFT = 0.05  # of a coefficient's size, within which the last analysis of the waves still holds,
_STALE = 1 / 16  # unless this share of the span has passed, since a slow drift may cross a threshold
_RISEN = 1.3  # a factor by which a bound must rise for Arnoldi's method to be run again before that
_UNIFORM = 1e-9  # a coefficient that varies by less than this share is constant
_ALIKE = 0.5  # of a coefficient's range: sites that differ by less belong to one patch


def rk4_gain(exponents: Complex) -> Floats:
    """The logarithm of what one RK4 step multiplies each mode by, from the method's stability polynomial."""
    return np.asarray(np.log(np.abs(np.polyval([1 / 24, 1 / 6, 1 / 2, 1, 1], exponents))))


def radau_gain(stages: int) -> Gain:
    """A rough `Gain` of a Radau step.

    The step follows a mode whose exponent is smaller than its count of stages, and a quicker mode gains nothing.
    """
    return lambda exponents: np.where(np.abs(exponents) < stages, exponents.real, 0.0)


class ModeGrowth:
    """Follows the modes of each run through a march. Rates are per unit of the marched coordinate's distance."""

    def __init__(self, shared: SharedPass, runs: int, gain: Gain) -> None:
        """Starts with no growth recorded. The arrays of waves are (runs, directions, WAVES).

        `shared` is the pass, with its mesh and settings, and `gain` describes the method that takes its steps.
        """
        self._shared = shared
        self._gain = gain
        plan = shared.system.plan
        assert plan.march
        self._span = abs(plan.march.end - plan.march.start)
        self._elapsed = 0.0
        self._lag = np.zeros(runs)  # the e-folds by which the steps have fallen behind
        self._directions = directions(plan) if plan.grid else np.empty((0, 0))
        self._jacobian: Linearisation | None = None  # that the two arrays of rates below belong to
        self._uniform_rates = np.zeros((runs, 1), complex)
        self._wave_rates = np.zeros((runs, len(self._directions), len(WAVES)), complex)
        self._frozen: list[Floats] = []  # the coefficients that gave those of the waves
        self._frozen_at = 0.0
        self._efolds = np.zeros(self._wave_rates.shape)  # of each wave, since it last was least
        self._most_efolds = self._efolds
        self._uniform_efolds = np.zeros(runs)
        # For each run, the last result of Arnoldi's method, and the bound and the time then.
        self._true_rates = np.zeros(runs, complex)
        self._bounds = np.zeros(runs)
        self._searched_at = np.zeros(runs)

    def add(self, point: Point, jacobian: Linearisation, step: float, count: int = 1) -> None:
        """Takes note of `count` steps like one with this Jacobian, which was taken at the point."""
        if jacobian is not self._jacobian:
            self._jacobian = jacobian
            self._uniform_rates = _uniform_exponents(jacobian, step) / abs(step)
            self._analyse_waves(jacobian, step)
        duration = count * abs(step)
        self._efolds = np.maximum(self._efolds + duration * self._wave_rates.real, 0)
        self._most_efolds = np.maximum(self._most_efolds, self._efolds)
        self._uniform_efolds += duration * self._uniform_rates.real.max(axis=1).clip(0)
        exponents = abs(step) * np.hstack([self._uniform_rates, self._wave_rates.reshape(len(self._lag), -1)])
        if (exponents.real > 0).any():
            worst = exponents[np.arange(len(exponents)), self._lags(exponents).argmax(axis=1)]
            if self._shared.system.plan.grid:  # without one, the uniform modes are the true ones
                worst = self._confirmed(point, worst, step)
            self._lag += count * self._lags(worst)
        self._elapsed += duration

    def damped(self) -> Flags:
        """The runs in which the steps have held back a growing mode."""
        return self._lag > _MOST_LAG

    def amplifying(self) -> Flags:
        """The runs in which some mode may have grown by more than the margin between a pass's target and tol."""
        return np.maximum(self._most_efolds.max(axis=(1, 2), initial=0.0), self._uniform_efolds) > SIGNIFICANT

    def unresolved(self) -> tuple[Flags, Discretisation | None]:
        """The runs with waves that outgrow longer ones and are too short for the mesh, and a mesh for the shortest.

        Growth counts from `SIGNIFICANT` e-folds. The mesh is None if no run asks for one that is worth making.
        """
        system = self._shared.system
        grid = system.plan.grid
        flags = np.zeros(len(self._lag), bool)
        finest = None
        growing = np.flatnonzero(self._most_efolds.max(axis=(1, 2), initial=0.0) > SIGNIFICANT)
        if not len(growing):
            return flags, None
        assert self._jacobian
        everywhere = {name: line.points for name, line in zip(grid, self._jacobian.site_lines())}
        by_direction = np.array([[shortest_needed(own) for own in self._most_efolds[run]] for run in growing])
        by_axis = (by_direction[:, :, None] * (self._directions != 0)).max(axis=1)
        for waves in np.unique(by_axis, axis=0):
            runs = growing[(by_axis == waves).all(axis=1)]
            if waves.max() > system.size:  # too many to be worth a mesh, as in a run that is ill-posed
                flags[runs] = True
            elif (finer := system.resolving(dict(zip(grid, waves.tolist())), everywhere)) is not system:
                flags[runs] = True
                finest = finer if finest is None or finer.size > finest.size else finest
        return flags, finest

    def _lags(self, exponents: Complex) -> Floats:
        """The e-folds that one step loses of modes with these exponents."""
        return np.asarray(np.nan_to_num(exponents.real - self._gain(exponents).clip(0)).clip(0))

    def _analyse_waves(self, jacobian: Linearisation, step: float) -> None:
        """Finds the fastest rate of each wave in each run, unless the coefficients have hardly moved."""
        if not jacobian.system.plan.grid:
            return
        groups = [(names, _on_numpy(terms)) for names, terms in equation_groups(jacobian)]
        frozen = [_frozen_coefficients(jacobian, terms) for _, terms in groups]
        coefficients = [values for values, _ in frozen]
        drift = 0.0 if self._elapsed - self._frozen_at > _STALE * self._span else _DRIFT
        if self._frozen and all(_are_close(old, new, drift) for old, new in zip(self._frozen, coefficients)):
            return
        self._frozen = coefficients
        self._frozen_at = self._elapsed
        fastest = np.full((len(self._lag), 1, *self._wave_rates.shape[1:]), -np.inf, complex)
        for (names, terms), (values, extents) in zip(groups, frozen):
            by_axis = np.repeat(extents.reshape(-1, 1), self._directions.shape[1], axis=1)
            symbol = FourierSymbol(jacobian, names, terms, values.reshape(-1, len(terms)), by_axis)
            try:
                found = fastest_exponents(symbol, self._directions, step)
            except np.linalg.LinAlgError:  # these fields follow from the others, or from conditions
                continue
            found = np.concatenate([fastest, found.reshape(*values.shape[:2], *found.shape[1:])], axis=1)
            fastest = np.take_along_axis(found, found.real.argmax(axis=1)[:, None], 1)
        self._wave_rates = np.nan_to_num(fastest[:, 0].real / abs(step)) + 1j * fastest[:, 0].imag / abs(step)

    def _confirmed(self, point: Point, bounds: Complex, step: float) -> Complex:
        """The exponents of the discrete equations' own modes, in place of those bounds that would flag a run."""
        shared = self._shared
        rates = bounds.real / abs(step)
        doubtful = (self._lags(bounds) / abs(step) * self._span > _MOST_LAG) & ~self.damped()
        is_stale = self._elapsed - self._searched_at > _STALE * self._span
        is_due = (rates > _RISEN * self._bounds) | (is_stale & (not shared.system.has_constant_jacobian))
        for run in np.flatnonzero(doubtful & is_due).tolist():
            shared.level.task.tick("looking for modes that grow")
            own = _run_on_numpy(point, run)
            exponent = growing_rate(shared.level, shared.system, own, complex(bounds[run]), step, shared.allowed)
            self._true_rates[run] = exponent / abs(step)
            self._bounds[run] = rates[run]
            self._searched_at[run] = self._elapsed
        return np.where(doubtful, self._true_rates * abs(step), bounds)


def _uniform_exponents(jacobian: Linearisation, step: float) -> Complex:
    """Each run's exponents for a change that is uniform in space, with mean coefficients, as (runs, modes).

    These couple fields of different coordinates too, which the analysis of waves keeps apart.
    """
    names = list(jacobian.system.columns)
    matrices = np.zeros((jacobian.batch, jacobian.depth, len(names), len(names)))
    for term in jacobian.coefficients:
        if term.condition is None and len(term.jet.derivative) == term.rate and not term.jet.at:
            means = on_host(term.values.reshape(jacobian.batch, -1).mean(1))
            matrices[:, term.rate, names.index(term.field), names.index(term.jet.field)] += means
    exponents = np.zeros((jacobian.batch, len(names) * (jacobian.depth - 1)), complex)
    sound = np.isfinite(matrices).all(axis=(1, 2, 3))
    try:
        exponents[sound] = np.nan_to_num(exponents_in_a_step(matrices[sound], step))
    except np.linalg.LinAlgError:  # only derivatives in space tie the fields together, so no mode is uniform
        exponents[...] = 0
    return exponents


def _on_numpy(terms: Sequence[Coefficient]) -> list[Coefficient]:
    return [replace(term, values=on_host(term.values)) for term in terms]


def _frozen_coefficients(jacobian: Linearisation, terms: Sequence[Coefficient]) -> tuple[Floats, Floats]:
    """Each run's coefficients at the sites where one of them is extreme, as (runs, sites, terms).

    Also the share of the domain over which each set holds, as (runs, sites), which is infinite for all of it.
    """
    values = np.stack([term.values.reshape(jacobian.batch, -1) for term in terms], axis=-1)
    sound = np.isfinite(values).all(axis=(1, 2))
    values[~sound] = np.nan_to_num(values[sound.argmax()])  # a run that has failed borrows another's
    ranges = np.ptp(values, axis=1, keepdims=True)
    varying = (ranges > _UNIFORM * np.abs(values).max(axis=1, keepdims=True)).any(axis=(0, 1))
    if not varying.any():
        return values[:, :1], np.full((jacobian.batch, 1), np.inf)
    scaled = values[..., varying] / np.where(ranges > 0, ranges, 1.0)[..., varying]
    chosen = np.unique(np.hstack([scaled.argmin(axis=1), scaled.argmax(axis=1)]), axis=1)
    shares = jacobian.site_shares((1, *terms[0].values.shape[1:])).ravel()
    extents = np.empty(chosen.shape)
    for column, sites in enumerate(chosen.T):
        alike = (np.abs(scaled - scaled[np.arange(len(sites)), sites, None]) < _ALIKE).all(axis=2)
        extents[:, column] = np.where(np.all(alike, axis=1), np.inf, alike @ shares)
    plan = jacobian.system.plan
    extents **= 1 / len(plan.grid)  # the side of a patch
    frozen = np.take_along_axis(values, chosen[..., None], axis=1)
    if set(plan.grid) <= set(plan.statement.periodic):  # a wave that goes round and round feels the mean
        frozen = np.concatenate([frozen, values.mean(axis=1, keepdims=True)], axis=1)
        extents = np.pad(extents, ((0, 0), (0, 1)), constant_values=np.inf)
    return frozen, extents


def _are_close(old: Floats, new: Floats, drift: float) -> bool:
    """Whether two sets of frozen coefficients differ by no more than that share of each term's size in each run."""
    return old.shape == new.shape and bool((np.abs(new - old) <= drift * np.abs(old).max(axis=1, keepdims=True)).all())


def _run_on_numpy(point: Point, run: int) -> Point:
    """One run of a point that has all runs at one time."""
    parameters = map_arrays(point.parameters or {}, on_host)
    if len(point.states[0]) > 1:
        parameters = one_run(parameters, run)
    return Point([on_host(state[run : run + 1]) for state in point.states], on_host(point.time)[:1], parameters)

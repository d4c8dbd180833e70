"""Keeps a march on a grid from dropping a disturbance that is far below the tolerance, and grows.

Two passes see an error that grows, unless both drop its seed. Nodes do not drop a short wave: they take it for a longer
one. So that is safe only while longer waves grow at least as fast, and otherwise the grid must resolve the waves that
grow. An implicit step does drop a mode that is too quick for it, so steps must resolve the modes that grow.

The growth of each wave is integrated along the march from the frozen-coefficient dispersion relation (Gustafsson,
Kreiss and Oliger, Time-Dependent Problems and Difference Methods, Wiley, 2nd edition, 2013).

A march is an integration in time, or along the coordinate that plays its part. Its span is its whole length. A pass is
one solve of the whole problem at one accuracy, and `level` holds its settings. Its `target` is the relative error that
it aims at. A seed is the small disturbance from which something grows, and an e-fold is growth by a factor of e. An
exponent is a complex rate times a step, and turning is a rate's imaginary part. `WAVES` lists the wavenumbers that are
followed, in waves across the domain. A `Point` holds the states at a step's nodes. Safeguards are the precautions for a
repeated march.
"""

from dataclasses import replace

import numpy as np

from pdsl.compiler.point import Point
from pdsl.fields.base import Floats
from pdsl.results.work import Work
from pdsl.solvers.base import Stalled
from pdsl.solvers.discretisation.interface import Discretisation
from pdsl.solvers.discretisation.level import Level
from pdsl.solvers.discretisation.result import PassResult
from pdsl.solvers.transient.breakdown import Breakdown
from pdsl.solvers.transient.dispersion import RATIO, WAVES, Dispersion, directions, dispersion
from pdsl.solvers.transient.safeguards import AmplifiedRounding, RepeatMarch, Safeguards
from pdsl.solvers.transient.spectrum import growing_rate

SIGNIFICANT = 2.0  # e-folds. Less growth is covered by the margin between a pass's target and tol.
_PLATEAU = 0.1  # growth within this share of that of the shortest waves is as good as theirs
_RECHECK = 1 / 16  # of the span, after which the modes are found again even if their bound has not risen
_RISEN = 1.3  # a factor by which a rate or a step counts as another
_GROWTH_LATITUDE = 1.3  # for an error of about the target, since few steps make it
_REUSES = 3  # of one analysis, among many steps of like length: their error control keeps each change small
_MANY_STEPS = 32  # before which every step is analysed, since the state may change much in each
_FADED = 1e-3  # of a field's scale: a smaller one has few digits left under an absolute tolerance
_LARGEST_EXPONENT = 700.0  # whose exponential is still a number
_HYSTERESIS = 3.0  # a mode that has held the steps back is let go only when it is this well resolved
_DAMPING = 2.5  # times the reach of substeps, whose error rises only as its fourth power: what two passes still show
_STILL = 1e-15  # a relative change that is rounding
_MODE_ERROR = 0.01  # of the target: what one step may err by in a growing mode, since many steps add up
_PADE_REACH = 1.35  # about 4/e: with s stages, a step errs by (z / (this * s))^(2 s) in a mode of exponent z
_EXPLICIT_ERROR = 1 / 120  # of a scheme of order four in an e-fold, over the fourth power of the exponent in a substep
_SAVED = (  # the attributes that a checkpoint holds
    *("growth", "most", "places", "regrowth", "unseen", "swamped"),
    *("longest", "rate", "bound", "checked", "examined", "gain", "frozen_pace"),
)


class GrowthMonitor:
    """Follows the growth of ripples through one march, and raises `RepeatMarch` if the march may have dropped one."""

    def __init__(self, level: Level, safeguards: Safeguards) -> None:
        """Starts with no growth recorded. `growth` and `most` are (directions, WAVES)."""
        assert level.plan.march
        self._level = level
        self._march = level.plan.march
        self._safeguards = safeguards
        self._span = abs(self._march.end - self._march.start)
        self._directions = directions(level.plan)
        # The largest exponent over a step that the step follows well enough, by its Padé error.
        self._reach = _PADE_REACH * level.stages * (_MODE_ERROR * level.target) ** (0.5 / level.stages)
        self._explicit_reach = (level.target / _EXPLICIT_ERROR) ** (1 / 4)  # the same for an explicit substep
        self._amplified = np.log(level.task.tol / np.finfo(float).eps)  # e-folds that take a rounding error to tol
        self.growth = np.zeros((len(self._directions), len(WAVES)))  # e-folds of each wave, since it last was least
        self.most = self.growth  # the most that those have been
        self.places = [np.empty(0) for _ in level.plan.grid]  # along each axis, where short waves have grown
        self.regrowth = np.zeros(len(level.plan.fields))  # e-folds while each field has been faded
        self.gain = 1.0  # of a ripple over the span, at the present rate
        self.frozen_pace = 0.0  # the magnitude of that rate, by frozen coefficients. Zero if its growth is slight.
        self.examined = 0  # attempts at steps so far
        self.longest = 0.0  # the longest step so far
        self.unseen = 0.0  # e-folds while nothing has moved
        self.rate = [0.0, 0.0]  # of growth and of turning, of the grid's own mode that grows fastest
        self.bound = 0.0  # on that growth, by frozen coefficients, when it was found
        self.checked = self._march.start  # and the time then
        # once an error of the target could have grown to order one: that time, and the most waves among those that grew
        self.swamped: list[float] = []
        self._found: Dispersion
        self._per_step = 0.0  # the step that `_found` is for
        self._length = 0.0  # of the last attempt. For substeps it is that of an implicit step which is as accurate.
        self._constant = False  # whether it holds for the whole march
        self._system: Discretisation | None = None

    def saved(self) -> Work:
        return {key: getattr(self, key) for key in _SAVED}

    def restore(self, saved: Work) -> None:
        for key, value in saved.items():
            setattr(self, key, value)

    @property
    def longest_step(self) -> float:
        """The longest step that resolves the modes which are known to grow."""
        quickest = max(_pace(complex(*self.rate)), self._safeguards.frequency)
        return self._reach / quickest if quickest else np.inf

    @property
    def longest_substep(self) -> float:
        """The longest explicit substep that follows the modes which may grow. It is cheap, so their bound will do."""
        quickest = max(self.frozen_pace, self._safeguards.frequency)
        return self._explicit_reach / quickest if quickest else np.inf

    def examine(
        self, system: Discretisation, stages: Point, step: float, constant: bool, scales: Floats, substep: float
    ) -> None:
        """Looks at an attempt at a step, which may lower `longest_step`.

        Frozen coefficients give a cheap bound on the growth. Only if the step is too long for that bound are the
        mesh's own modes sought. `constant` says whether the Jacobian is, and `scales` put the fields' units on a par.
        `substep` is the longest of the explicit ones that the step was made of, or else infinite.
        """
        time = float(stages.time[-1])
        self._update_dispersion(system, stages, step, constant)
        if self._found.ill_posed:
            raise Breakdown(
                f"By {self._march.coordinate} = {time:.4g} ever shorter ripples grow ever faster, as far as any grid "
                "could follow them, so the problem is ill-posed. Check the signs.",
                time,
            )
        if self.examined == 1 and self._found.is_dispersive:
            self._safeguards = replace(self._safeguards, dispersive=True)
        rates = self._found.exponents.ravel() / self._per_step
        fastest = rates.real.max()
        e_folds = fastest * self._span
        self.gain = float(np.exp(min(e_folds, self._amplified))) if e_folds > SIGNIFICANT else 1.0
        bound = rates[np.argmax(rates.real >= (1 - _PLATEAU) * fastest)] if fastest > 0 else 0j
        self.frozen_pace = float(abs(bound)) if e_folds > SIGNIFICANT else 0.0
        at_rest = not stages.states[0].any()  # exactly zero: there is no seed, and no rounding
        resolved = _pace(bound) * abs(step) < self._reach / (_HYSTERESIS if any(self.rate) else 1)
        self._length = abs(step)
        if substep < np.inf:
            self._length = substep * self._reach / self._explicit_reach
            resolved = self._substeps_suffice(system, stages, bound)
        resolved &= not (constant and e_folds > self._amplified)  # then `rounding` needs the rate
        if at_rest or resolved or e_folds < SIGNIFICANT:
            self.rate = [0.0, 0.0]
            self.bound = 0.0
        elif fastest > _RISEN * self.bound or (self._is_stale(time) and not constant):
            exponent = complex(fastest, bound.imag) * abs(step)
            rate = growing_rate(self._level, system, _some(stages, [-1]), exponent, step, scales) / abs(step)
            self.rate = [rate.real, abs(rate.imag)] if rate.real * self._span > SIGNIFICANT else [0.0, 0.0]
            self.bound = float(fastest)
            self.checked = time
        self._check_oscillation(system)

    def _substeps_suffice(self, system: Discretisation, stages: Point, bound: complex) -> bool:
        """Whether substeps that are short for the `bound` leave nothing to learn from the mesh's own modes.

        Those tell whether earlier steps have damped an oscillation, and whether rounding holds an unstable state still.
        """
        was_damped = abs(bound.imag) > bound.real and self.longest * abs(bound.imag) > _DAMPING * self._reach
        return not (was_damped or _is_still(system, stages.states[0]))

    def _update_dispersion(self, system: Discretisation, stages: Point, step: float, constant: bool) -> None:
        """Finds the dispersion relation at the step's start, middle and end, unless the last one still serves."""
        self.examined += 1
        alike = self._per_step / _RISEN < abs(step) < self._per_step * _RISEN
        lasts = constant or (alike and self.examined > _MANY_STEPS and self.examined % (1 + _REUSES))
        if not (lasts and self._system is system):
            self._per_step = abs(step)
            self._constant = constant
            self._system = system
            self._found = dispersion(system.linearise(_some(stages, [0, len(stages.time) // 2, -1])), step)

    def _check_oscillation(self, system: Discretisation) -> None:
        """Raises RepeatMarch if an oscillation grows that the earlier steps were too long for."""
        growth, turning = self.rate
        if turning > max(growth, _RISEN * self._safeguards.frequency):
            self._safeguards = replace(self._safeguards, frequency=turning)
            if self.longest * turning > _RISEN * self._reach:
                raise RepeatMarch(system, self._safeguards)

    def _is_stale(self, time: float) -> bool:
        """Whether to seek the modes again: now and then, and at each doubling of the time if one limits the steps."""
        age = abs(time - self.checked)
        return age > _RECHECK * self._span or (any(self.rate) and age > abs(self.checked - self._march.start))

    def rounding(self, outcome: PassResult, first_norms: Floats) -> AmplifiedRounding | None:
        """What becomes of the rounding of the initial state, if one mode grows at a known rate throughout.

        `first_norms` are the fields' RMS in that state.

        The result is the relative error that this leaves in the finished pass, `outcome`, which no refinement can
        lower. It is None if there is no such mode.
        """
        if not (self._constant and self.rate[0]):
            return None
        system = self._system
        assert system
        # Independent errors in n unknowns have a part of 1/sqrt(n) in any one mode.
        counts = np.array([part.stop - part.start for part in system.columns.values()])
        seeds = np.finfo(float).eps * first_norms / np.sqrt(counts)
        errors = {name: seed / size for name, seed, size in zip(system.columns, seeds, outcome.deviations) if size}
        if not errors:
            return None
        worst = max(errors, key=errors.__getitem__)
        growth = self.rate[0] * self._span
        return AmplifiedRounding(
            float(errors[worst] * np.exp(min(growth, _LARGEST_EXPONENT)) / np.sqrt(2 * growth)),
            self._march.start,
            worst,
        )

    @property
    def safeguards(self) -> Safeguards:
        return self._safeguards

    def accept(self, system: Discretisation, time: float, step: float, values: Floats, scales: Floats) -> None:
        """Adds the growth during the step that was last examined. `scales` are the fields' magnitudes.

        Raises RepeatMarch if the mesh or the tolerances have been too coarse for what has now grown.
        """
        exponents = self._found.exponents.real * (abs(step) / self._per_step)
        self.longest = max(self.longest, self._length)
        self.growth = np.maximum(self.growth + exponents, 0)
        if not self.growth.any():
            return
        self.most = np.maximum(self.most, self.growth)
        if not self.swamped and self.growth.max() > -np.log(self._level.target):
            self.swamped = [time, float(WAVES[(self.growth > self.growth.max() / 2).any(axis=0)].max())]
        self.places = [np.union1d(old, new) if len(new) else old for old, new in zip(self.places, self._found.places)]
        if self.most.max() > SIGNIFICANT and (finer := self._resolving(system)) is not system:
            raise RepeatMarch(finer, self._safeguards)
        sizes = system.norms(values[:1])
        # Frozen coefficients may show growth that the walls prevent, so the field itself must rise too.
        rises = np.minimum(np.log(system.norms(values[-1:]) / sizes), exponents.max())
        self._check_regrowth(system, (sizes > 0) & (sizes < _FADED * scales), rises)
        self.unseen = self.unseen + self.rate[0] * abs(step) if _is_still(system, values) else 0.0
        if self.unseen > max(self._amplified, SIGNIFICANT):
            raise Stalled(
                f"Up to {self._march.coordinate} = {time:.4g} the solution stays within rounding of a state that is "
                "unstable, so when it leaves cannot be told. Write the equations for its distance from that state, or "
                "end the domain earlier."
            )

    def _check_regrowth(self, system: Discretisation, faded: np.ndarray, exponents: Floats) -> None:
        """Raises RepeatMarch if a field that had faded grows back, and its relative error was not controlled.

        `faded` flags the fields that are far below their scale, and `exponents` are their e-folds in this step.
        """
        self.regrowth = np.where(faded, np.maximum(self.regrowth + exponents, 0), 0.0)
        names = {name for name, growth in zip(system.columns, self.regrowth) if growth > SIGNIFICANT}
        if names - set(known := self._safeguards.regrowing):
            raise RepeatMarch(system, replace(self._safeguards, regrowing=tuple(sorted({*known, *names}))))

    def check_slaved(self, system: Discretisation, waves: Floats) -> None:
        """Raises RepeatMarch if a wave has grown whose decay, from so many `waves` along each axis, was only rough."""
        for along, least in zip(self._directions.T, waves):
            if (self.most[along != 0][:, least <= WAVES] > SIGNIFICANT).any():
                raise RepeatMarch(system, replace(self._safeguards, all_modes=True))

    def _resolving(self, system: Discretisation) -> Discretisation:
        """The equations on a mesh that resolves the waves which have grown. It is `system` itself if that does."""
        grid = self._level.plan.grid
        needed = np.array([shortest_needed(growth) for growth in self.most])
        waves = {name: float(needed[along != 0].max()) for name, along in zip(grid, self._directions.T)}
        return system.resolving(waves, dict(zip(grid, self.places)))


def _pace(rate: complex) -> float:
    """The magnitude of a mode's rate, as it limits the steps. Growth counts for less, since it soon shows itself."""
    return float(np.hypot(rate.real / _GROWTH_LATITUDE, rate.imag))


def _is_still(system: Discretisation, values: Floats) -> bool:
    """Whether these states of one step are the same but for rounding, and not zero."""
    sizes = system.norms(values[:1])
    return bool(sizes.any() and (system.norms(values - values[0]) <= _STILL * sizes).all())


def _some(stages: Point, chosen: list[int]) -> Point:
    """The chosen members of a batch."""
    return Point([state[chosen] for state in stages.states], stages.time[chosen])


def shortest_needed(growth: Floats) -> float:
    """The most waves across the domain that must be resolved, given the e-folds of each of WAVES."""
    outgrowing = (growth > SIGNIFICANT) & (growth > np.minimum.accumulate(growth) + 1)
    if not outgrowing.any():
        return 0.0
    if outgrowing[-1]:  # all short waves grow alike, so some of them must show
        outgrowing = np.abs(growth - growth[-1]) > _PLATEAU * growth[-1]
    return float(RATIO * WAVES[outgrowing].max(initial=0.0))

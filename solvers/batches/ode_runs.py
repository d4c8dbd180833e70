"""Many runs of a system of ODEs at once, by the explicit steps of `numerics.dormand_prince` and `numerics.adams`.

A run is the solution for one set of parameter values. Copies are versions of one run with slightly different
parameters, which are stepped together so that their differences are smooth. A frame is the values at one output time.
`origins` holds each run's starting time. A seed is a variable whose rate vanishes with it, so that its relative error
counts. An e-fold is growth by a factor of e.
"""

import ctypes
import itertools
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import sympy

from pdsl.compiler.explicit_form import first_order
from pdsl.compiler.lengthscales.features import feature_edges
from pdsl.compiler.orders import Unsupported
from pdsl.fields.base import Floats
from pdsl.kernel.evaluator import Array, Kernel
from pdsl.language.symbols import JetVariable, symbol
from pdsl.language.symbols import partial as derivative
from pdsl.numerics import adams, dormand_prince
from pdsl.numerics.bisection import Flags
from pdsl.numerics.dormand_prince import Flow, TooStiff
from pdsl.results.measure import equation_scale
from pdsl.solvers.base import Stalled, Task
from pdsl.solvers.batches.parameters import RunParameters, map_arrays, run_count, select_runs
from pdsl.solvers.batches.polynomial_rates import PolynomialRates
from pdsl.solvers.batches.runs import by_blocks
from pdsl.solvers.batches.terms import WatchedTerms
from pdsl.solvers.discretisation.interface import Discretisation

_STEP_SHARE = 0.05  # of tol, for one explicit step: errors add up, and may grow, within a window
_LONG = 300  # frames, from which on Adams steps are tried first: their start by Runge-Kutta then costs little
_WORTH_COMPILING = 2e6  # steps of single runs, which take numpy about as long as the compiler needs
_RUNS_OF_A_CALL = 500  # whose arithmetic in a step costs as much as numpy's calls do
_MOST_STARTING_STEPS = 200  # by Runge-Kutta, in a repetition by Adams steps: enough to start those a few times
_FEWEST_ON_A_DEVICE = 64  # runs: with fewer, a step on the host costs less than the wait for a device
_GROWTH_FRAMES = 4  # at which growth is sampled, each with an eigenvalue problem for every run
_REST_FRAMES = 100  # at which a run is looked at for a rest, which needs no eigenvalues
_LOST = 1e-12  # a distance from rest, as a share of the value, of which rounding leaves only four digits
_ROUNDING = 1e-16  # relative
_STRIDE = 8  # frames, the order of the Adams method, over which a field's movement is measured
_AT_REST = 1e-3  # of its later movement: a field that moves less has all but stopped
_ADAMS_ERROR = 0.008  # of a step, as a share of the ninth difference: the corrector's error constant


class ExplicitOdeRuns:
    """A system of ODEs that gives its rates. Raises Unsupported for any other problem.

    Its `variables` are the fields, and then their derivatives below the highest.
    """

    def __init__(self, system: Discretisation, task: Task) -> None:
        """Compiles the rates, their Jacobian, and the inputs of the terms that may have peaks or poles.

        `system` supplies the equations and the initial values, and `task` the tolerance, the device and the
        deadline. `stops` are the times at which a step must end, since the data switch or change quickly there.
        """
        plan = system.plan
        self._system = system
        rates = first_order(plan)
        statement = plan.statement
        if not plan.march or plan.march.end < plan.march.start:
            raise Unsupported("it runs backward")
        self.plan = plan
        self.task = task
        self.variables = list(rates)
        self.march = plan.march
        inputs = [symbol(self.march.coordinate), *(jet.symbol for jet in rates)]
        self._kernel = Kernel(statement, list(rates.values()), inputs)
        slopes = [derivative(rate, variable) for rate in rates.values() for variable in inputs[1:]]
        self._linearised = Kernel(statement, [*rates.values(), *slopes], inputs)
        self._timed = any(rate.has(inputs[0]) for rate in rates.values())
        self.stops = feature_edges(statement)[self.march.coordinate][1:-1]
        span = self.march.end - self.march.start
        self._sizes = np.array([equation_scale(plan.lowered, s.field) / span ** len(s.derivative) for s in rates])
        self._seeds = np.array([rate.xreplace({jet.symbol: sympy.S.Zero}) == 0 for jet, rate in rates.items()])
        self.tightening = 1.0  # of each step's tolerance, where errors have been seen to add up
        self.accurate_until: float | None = None  # the time past which the audit found errors to outgrow tol
        self._terms = WatchedTerms(statement, rates.values(), statement.unknowns)
        self._watched = Kernel(statement, [*rates.values(), *self._terms.inputs], inputs)
        # Whether the rates are polynomials in the variables, and the same at all times.
        self.is_featureless = not self._timed and all(rate.is_polynomial(*inputs[1:]) for rate in rates.values())
        self._polynomial = PolynomialRates(statement, list(rates.values()), inputs[1:]) if self.is_featureless else None
        self._library: ctypes.CDLL | None = None

    def expect(self, runs: int, frames: int) -> None:
        """Compiles the Adams steps, if they suit the problem and so many runs of so many frames repay that."""
        rates = self._polynomial
        if rates and self._suits_adams(frames) and frames * (runs + _RUNS_OF_A_CALL) >= _WORTH_COMPILING:
            self._library = adams.compiled(rates.texts, len(rates.coefficients))

    def _suits_adams(self, frames: int) -> bool:
        """Whether to try Adams steps, which cannot stop at a break, watch a term or follow a seed."""
        is_smooth = not (len(self.stops) or self._terms or self._seeds.any())
        return is_smooth and self.task.device == "cpu" and frames > _LONG

    def _loop(self, parameters: RunParameters) -> adams.CompiledRates | None:
        """The compiled rates of these runs, if `expect` has made them."""
        if not (self._library and self._polynomial):
            return None
        return adams.CompiledRates(self._library, self._polynomial.values(parameters))

    def initial(self, parameters: RunParameters) -> Floats:
        """The variables at the start, as (variables, runs)."""
        system = self._system
        states = system.initial(np.array([self.march.start]), parameters, run_count(parameters))
        return np.array([states[len(jet.derivative)][:, system.columns[jet.field].start] for jet in self.variables])

    def advance(
        self,
        parameters: RunParameters,
        state: Floats,
        origins: Floats,
        times: Floats,
        fields: tuple[str, ...],
        result: Floats,
    ) -> Flags:
        """Integrates from `state`, and fills `result`, which is (runs, times, fields, copies).

        `times` count from the `origins`. `state` is (variables, copies * runs), and it and `parameters` have one copy
        after another. Returns flags of the runs in doubt: those that left a table, or passed a peak or a pole in a step
        too short to cut.
        """
        by_adams = self._suits_adams(len(times)) and len(fields) == len(self.plan.fields)
        kept = [self.variables.index(JetVariable(name)) for name in fields]
        copies = result.shape[-1]
        monitor = self._monitor(parameters, len(origins))
        flow = self._flow(parameters, state, origins, monitor)
        if by_adams:
            adams.integrate(*flow, times, result, kept, self._loop(parameters))
        else:
            dormand_prince.integrate(*flow, times, result, kept)
        # Adams steps hold their error only to the swing, which loses the digits that a run has left near rest.
        rough = by_blocks(lambda some: _rough_near_rest(some, flow[0].tol), result[..., 0]) if by_adams else [[]]
        if len(runs := np.flatnonzero(np.concatenate(rough))):
            members = np.add.outer(len(origins) * np.arange(copies), runs).ravel()
            again = result[runs]
            flow = self._flow(select_runs(parameters, members), state[:, members], origins[runs], None)
            dormand_prince.integrate(*flow, times, again, kept)
            result[runs] = again
        return monitor.doubtful if monitor else np.zeros(len(origins), bool)

    def repeat(
        self,
        parameters: RunParameters,
        times: Floats,
        fields: tuple[str, ...],
        result: Floats,
        tightening: float,
        count: Callable[[float], None],
    ) -> None:
        """Fills `result` from the start, by steps with a tighter tolerance. `count` is told the time before each."""
        origins = np.full(len(result), times[0])
        kept = [self.variables.index(JetVariable(name)) for name in fields]
        flow, state = self._flow(parameters, self.initial(parameters), origins, self._monitor(parameters, len(origins)))
        flow = replace(flow, tol=flow.tol / tightening, taken=lambda _, time: count(time))
        dormand_prince.integrate(flow, state, times - times[0], result, kept)

    def subdivided(
        self, parameters: RunParameters, times: Floats, fields: tuple[str, ...], tightening: float
    ) -> Floats | None:
        """The runs as `repeat` makes them, but by compiled Adams steps, with several to a frame.

        None if there is no compiled loop, or if those steps keep failing, since `repeat` is then the quicker.
        """
        if not (loop := self._loop(parameters)):
            return None
        parts = adams.subdivision(tightening)
        finer = np.linspace(0, times[-1] - times[0], parts * (len(times) - 1) + 1)
        result = np.empty((run_count(parameters), len(finer), len(fields), 1))
        kept = [self.variables.index(JetVariable(name)) for name in fields]
        flow, state = self._flow(parameters, self.initial(parameters), np.full(len(result), times[0]), None)
        steps = itertools.count()

        def count(*_: object) -> None:
            if next(steps) > _MOST_STARTING_STEPS:
                raise TooStiff

        try:
            adams.integrate(replace(flow, tol=flow.tol / tightening, taken=count), state, finer, result, kept, loop)
        except TooStiff:
            return None
        return result[:, ::parts, :, 0]

    def _monitor(self, parameters: RunParameters, runs: int) -> "_StepMonitor | None":
        """What watches the first copy of each run for peaks and poles. None if no term can have any."""
        if not self._terms:
            return None
        return _StepMonitor(self._terms, self._watched, select_runs(parameters, np.arange(runs)), self.task.tol)

    def growth(self, parameters: RunParameters, times: Floats, values: Floats, runs: np.ndarray) -> Floats:
        """Roughly, the e-folds by which an error may grow in each of these runs of (runs, times, fields).

        It is the span times the mean of the Jacobian's largest growth rate at a few frames. The audit uses it to
        find the least stable run.
        """
        picks = np.unique(np.linspace(0, len(times) - 1, _GROWTH_FRAMES).astype(int))
        size = len(self.variables)
        state = [*np.moveaxis(values[runs[:, None], picks], -1, 0), *np.zeros(size - values.shape[-1])]
        parts = self._linearised(times[picks][None], *state, parameters=select_runs(parameters, runs[:, None]))
        slopes = np.nan_to_num(np.stack([np.broadcast_to(part, state[0].shape) for part in parts[size:]], -1))
        rates = np.linalg.eigvals(slopes.reshape(len(runs), -1, size, size)).real.max(-1)
        return np.asarray(rates.clip(0).mean(1) * (times[-1] - times[0]))

    def check_digits(self, parameters: RunParameters, times: Floats, values: Floats) -> None:
        """Raises Stalled if a run comes within rounding of an equilibrium which then turns unstable.

        When it leaves again cannot then be told. `values` are (runs, times, fields).
        """
        picks = np.unique(np.linspace(0, len(times) - 1, _REST_FRAMES).astype(int))
        count = values.shape[-1]
        size = len(self.variables)
        moments = times[picks][None]
        state = [*np.moveaxis(values[:, picks], -1, 0), *np.zeros(size - count)]
        parts = self._linearised(moments, *state, parameters=select_runs(parameters, np.arange(len(values))[:, None]))
        for index in np.flatnonzero(~self._seeds[:count]):
            field = state[index]
            rate = parts[index]
            own = parts[size * (1 + index) + index]
            resting = (np.abs(rate) < _LOST * np.abs(own * field)) & (field != field[:, :1])
            if not len(runs := np.flatnonzero((resting & (own > 0)).any(1))):
                continue
            slopes = np.stack([np.broadcast_to(part, field.shape)[runs] for part in parts[size:]], -1)
            growth = np.linalg.eigvals(np.nan_to_num(slopes).reshape(len(runs), -1, size, size)).real.max(-1)
            rising = np.minimum(growth, slopes[..., index * (size + 1)]).clip(0) * np.gradient(moments[0])
            gains = (rising * np.logical_or.accumulate(resting[runs], 1)).sum(1)
            if (gains > np.log(self.task.tol / _ROUNDING)).any():
                name = self.variables[index].field
                level = field[runs][resting[runs]][0]
                raise Stalled(
                    f"In some runs {name} comes closer to {level:.6g} than rounding can tell, and should later grow "
                    f"away from it. Write the equations for the difference, {name} - {level:.6g}."
                )

    def _flow(
        self, parameters: RunParameters, state: Floats, origins: Floats, monitor: "_StepMonitor | None"
    ) -> tuple[Flow, Array]:
        """The equations as the integrators take them, and the state as (variables, copies, runs) on the device."""
        shape = (state.shape[1] // len(origins), len(origins))
        on_cpu = self.task.device == "cpu" or state.shape[1] < _FEWEST_ON_A_DEVICE

        def placed(values: Floats) -> Array:
            """The array where the steps are taken: as it is on the CPU, and otherwise as a tensor on the device."""
            if on_cpu:
                return values
            import torch

            return torch.tensor(values, device=self.task.device)

        given = map_arrays(parameters, lambda values: placed(values.reshape(*shape, *values.shape[1:])))
        evaluate = self._kernel if on_cpu else self._kernel.on_torch
        state = state.reshape(-1, *shape)
        flow = Flow(
            rates=lambda time, values: evaluate(time, *values, parameters=given),
            timed=self._timed,
            origins=origins,
            stops=self.stops,
            tol=_STEP_SHARE * self.task.tol / self.tightening,
            sizes=self._sizes,
            seeds=self._seeds,
            bounds=np.stack([state[:, 0]] * 2),
            tick=lambda time: self.task.tick(f"{self.march.coordinate} = {time:.4g}, in {len(origins):,} runs"),
            probe=monitor.probe if monitor else None,
            taken=monitor.taken if monitor else None,
        )
        return flow, placed(state)


class _StepMonitor:
    """Shortens the steps that would pass a peak or a pole, and notes the runs whose steps stand all the same."""

    def __init__(self, terms: WatchedTerms, kernel: Kernel, parameters: RunParameters, tol: float) -> None:
        """The kernel gives the rates, and then the inputs of the terms."""
        self._terms = terms
        self._kernel = kernel
        self._tol = tol
        self._parameters = map_arrays(parameters, lambda values: values[None])
        self._flagged = self.doubtful = np.zeros(run_count(parameters), bool)

    def probe(self, nodes: Floats, times: Floats, values: Floats) -> Floats:
        """The rates along a trial step, with NaN for a run that passes a peak or a pole, so that it is cut."""
        both = np.array(np.broadcast_arrays(times, *self._kernel(times, *values, parameters=self._parameters))[1:])
        rates = both[: len(values)]
        inputs = list(both[len(values) :])
        strides = self._terms.hide_a_peak(inputs, {0: nodes}) | self._terms.jump_a_pole(inputs, [0])
        self._flagged = strides | self._terms.leave_a_table(inputs, self._tol)
        rates[..., strides] = np.nan
        return rates

    def taken(self, runs: Flags, _: float) -> None:
        """Notes as doubtful each flagged run whose step was accepted, which it is only if it was too short to cut."""
        self.doubtful = self.doubtful | (self._flagged & runs)


def _rough_near_rest(values: Floats, tol: float) -> Flags:
    """Flags the runs of (runs, times, fields) in which a field all but stops, is rough there, and later moves again.

    Rough means that an Adams step's error, estimated from ninth differences, exceeds `tol` times the field's movement
    there. Those runs are made again by Runge-Kutta steps.
    """
    found = np.zeros(len(values), bool)
    moves = np.abs(np.diff(np.ascontiguousarray(values[:, ::_STRIDE].mT)))
    moves = np.maximum(np.maximum(moves[..., :-2], moves[..., 1:-1]), moves[..., 2:])  # no mere inflection
    for run in np.flatnonzero((moves.min(2) < _AT_REST * moves.max(2)).any(1)):
        own = moves[run]
        fields, places = np.nonzero(own < _AT_REST * np.maximum.accumulate(own[:, ::-1], 1)[:, ::-1])
        pieces = values[run, _STRIDE * places[:, None] + np.arange(3 * _STRIDE + 1), fields[:, None]]
        found[run] = (_ADAMS_ERROR * np.abs(np.diff(pieces, _STRIDE + 1)).max(1) > tol * own[fields, places]).any()
    return found

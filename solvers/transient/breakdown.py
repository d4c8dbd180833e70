"""Tells why a march cannot go on: blow-up, a shock, an ill-posed state, or steps that get nowhere.

A march is an integration in time, or along the coordinate that plays its part. Its span is its whole length, and an
attempt is one try at a step. A pass is one solve of the whole problem, each finer than the last. `system` is the
discrete equations on one mesh. A jet variable is a field or one of its derivatives, taken as a symbol. Sites are the
points at which the coefficients are sampled. An e-fold is growth by a factor of e.
"""

from typing import Any

import numpy as np

from pdsl.compiler.point import Point
from pdsl.fields.base import Floats
from pdsl.language.characteristics import flows_only_out, transport_speed
from pdsl.language.errors import Origin, ProblemError
from pdsl.language.symbols import JetVariable
from pdsl.results.measure import equation_scale
from pdsl.results.work import Work
from pdsl.solvers.base import Stalled
from pdsl.solvers.discretisation.interface import Discretisation
from pdsl.solvers.discretisation.level import Level
from pdsl.solvers.discretisation.linearisation import Linearisation
from pdsl.solvers.transient.clock import Clock

_WINDOW = 500  # attempts between looks at the progress: enough to get through an ordinary transient
_HOPELESS = 3e6  # steps still to go, which would take hours
_LARGEST = 1e140  # whose square must not overflow
_ROUNDING = 1e-15  # a relative change that is a few rounding errors
_FORGOTTEN = 25.0  # e-folds, which take a rounding error to the size of a usual tol
_STEEPENING = 1e-3  # of the finest cell at the start: a wave that needs finer ones is breaking
# A rate is measured in the field's own size per span. These are far beyond what a smooth solution has.
_BLOW_UP_RATE = 1e6
_SINGULAR_RATE = 1e5
_GROWN = 5.0  # times its size at the start: a field that is smaller has not blown up, however fast it moves
# A grid's overshoot at a front makes a diffusivity negative too, but only slightly and at few sites.
_CLEARLY_NEGATIVE = 0.2  # of the largest magnitude
_MANY_SITES = 0.05  # of all sites


class Breakdown(Exception):
    """The solution itself seems to end at `time`. A finer pass must agree before users are told so."""

    def __init__(self, message: str, time: float) -> None:
        super().__init__(message)
        self.time = time


class BreakdownMonitor:
    """Looks at each attempt at a step, and raises with the cause if the march cannot go on.

    `sizes` are the fields' magnitudes at the start.
    """

    def __init__(self, level: Level, sizes: Floats) -> None:
        """Starts with no attempts. `level` holds the pass's settings, and its `plan` the equations and the march."""
        assert level.plan.march
        self.plan = level.plan
        self.march = level.plan.march
        self.sizes = sizes
        self._system: Discretisation | None = None  # the last that was checked
        self._first_spacings: dict[str, float] = {}
        self._attempts = 0
        self._window_start = self.march.start
        self._last_progress = 0.0
        self._has_moved = np.zeros(len(sizes), bool)
        self._has_settled = np.zeros(len(sizes), bool)
        self._regrowth = np.zeros(len(sizes))  # e-folds since each field settled

    def saved(self) -> dict[str, Any]:
        """The fields' sizes and the finest cells at the start, for a checkpoint."""
        return {"sizes": self.sizes, "finest": dict(self._first_spacings)}

    def restore(self, saved: Work, time: float) -> None:
        """Takes up what `saved` returned, and measures the progress from this time on."""
        self.sizes = saved["sizes"]
        self._first_spacings = dict(saved["finest"])
        self._window_start = time

    def check(
        self, system: Discretisation, clock: Clock, step: float, state: Floats, last: Floats | None, last_step: float
    ) -> None:
        """Raises if this step is not worth trying. `last` holds the values at the nodes of the step before."""
        time = clock.time
        if abs(step) < clock.shortest_step or np.abs(state).max() > _LARGEST:
            raise Breakdown(self._cause(system, state, last, last_step, self._when(time)), time)
        if system is not self._system:
            self._system = system
            self._check_shock(system, time)
            if self.plan.grid and not (system.linear and self._attempts):
                states = [state[None], *[0 * state[None]] * self.march.depth]
                jacobian = system.linearise(Point(states, np.array([time + step / 2])))
                self._check_direction(jacobian, time)
                self._check_inflow(jacobian, time)
        self._attempts += 1
        if self._attempts % _WINDOW == 0:
            self._check_progress(time)

    def check_growth(
        self, system: Discretisation, time: float, step: float, values: Floats, reactions: Floats | None
    ) -> None:
        """Raises if a field has settled to within rounding of a state that has since turned unstable.

        It has then forgotten its distance from that state, which decides when it leaves. `values` are the states at a
        step's nodes, and `reactions` are the Jacobian's mean coefficients of the fields and of their rates.
        """
        if reactions is None or self.march.depth > 1:
            return
        exponents = -reactions[0].diagonal() / reactions[1].diagonal() * step
        still = system.norms(values - values[0]) <= _ROUNDING * system.norms(values)
        self._has_moved = self._has_moved | ~still
        self._has_settled = still & self._has_moved & (self._has_settled | (exponents < 0))
        counted = self._has_settled & (exponents < np.inf)
        self._regrowth = np.where(counted, np.maximum(self._regrowth + exponents, 0), 0)
        if self._regrowth.max() > _FORGOTTEN:
            name = list(system.columns)[int(self._regrowth.argmax())]
            raise Stalled(
                f"{name} settles to within rounding of a state that is unstable by {self._when(time)}, so when it "
                "leaves again cannot be told. Write the equations for its distance from that state, or end the domain "
                "earlier."
            )

    def _when(self, time: float) -> str:
        return f"{self.march.coordinate} = {time:.4g}"

    def _check_progress(self, time: float) -> None:
        """Raises if the steps are not getting longer, and are far too short to reach the end."""
        progress = abs(time - self._window_start)
        is_speeding_up = progress >= 2 * self._last_progress
        if not is_speeding_up and _WINDOW * abs(self.march.end - time) > _HOPELESS * progress:
            raise Stalled(
                f"Near {self._when(time)} its steps are {progress / _WINDOW:.1e} long, and too many would be needed. "
                "The solution may be singular there, oscillate very fast, or chatter across a switch."
            )
        self._window_start = time
        self._last_progress = progress

    def _cause(self, system: Discretisation, state: Floats, last: Floats | None, last_step: float, when: str) -> str:
        """Says why the steps have shrunk to nothing, from the field that moved fastest in the last of them.

        `last` holds that step's states, as (nodes, unknowns), and `when` is the time as text.
        """
        if last is not None:
            peaks = np.maximum.reduceat(np.abs(state), system.starts)
            changes = np.maximum.reduceat(np.abs(last[-1] - last[0]), system.starts)
            rates = changes * (self.march.end - self.march.start) / last_step / (peaks + self.sizes)
            worst = int(np.argmax(np.nan_to_num(rates)))
            name = list(system.columns)[worst]
            typical = equation_scale(self.plan.statement, name) if name in self.plan.statement.fields else 0.0
            advice = "End the domain earlier."
            has_grown = peaks[worst] > _GROWN * self.sizes[worst] + typical
            if peaks[worst] > _LARGEST / 10 or (has_grown and rates[worst] > _BLOW_UP_RATE):
                return f"The solution blows up at {when}, where {name} reaches {peaks[worst]:.1e}. {advice}"
            if rates[worst] > _SINGULAR_RATE:
                return f"The solution ends at {when}, where the rate of {name} becomes infinite. {advice}"
        return (
            f"The solution cannot be continued past {when}: there the equations have no finite value or no solution. "
            "Look for a root or a logarithm of a negative number, a division by zero, or an impossible constraint. "
            "If a root's argument only comes to rest at zero, as in a tank that drains, write sqrt(max(h, 0))."
        )

    def _check_shock(self, system: Discretisation, time: float) -> None:
        """Raises if the cells collapse along a coordinate in which nonlinear equations have no diffusion."""
        for name in () if system.linear else self.plan.grid:
            spacing = system.spacing(name)
            order = max(field.orders.get(name, 0) for field in self.plan.fields.values())
            if time == self.march.start:
                self._first_spacings[name] = spacing
            elif order == 1 and spacing < _STEEPENING * self._first_spacings[name]:
                raise Breakdown(
                    f"The solution steepens into a shock along {name} near {self._when(time)}, which only method "
                    "'fv' follows, for equations in conservation form.",
                    time,
                )

    def _check_direction(self, jacobian: Linearisation, time: float) -> None:
        """Raises if a diffusivity or the square of a wave speed is negative, which only the state may show."""
        direction = np.sign(self.march.end - self.march.start)
        for name, field in self.plan.fields.items():
            terms = _equation_terms(jacobian, name)
            order = self.march.orders.get(name, 0)
            rate = JetVariable(name, (self.march.coordinate,) * order)
            curvatures = [JetVariable(name, (axis, axis)) for axis in self.plan.grid]
            is_coupled = any(jet not in (rate, *curvatures) and len(jet.derivative) > 1 for jet in terms)
            if order not in (1, 2) or rate not in terms or is_coupled:
                continue
            for jet in terms.keys() & curvatures:
                spreading = -terms[jet] / terms[rate] * direction**order
                if np.mean(spreading < -_CLEARLY_NEGATIVE * np.abs(spreading).max()) > _MANY_SITES:
                    raise self._ill_posed(order, jet.derivative[0], time, field.relation.origin)

    def _ill_posed(self, order: int, axis: str, time: float, origin: Origin) -> Exception:
        """The error to raise. At the start the statement is at fault, and later it may be the mesh."""
        what = "diffusion runs backwards in time" if order == 1 else "the square of the wave speed is negative"
        found = f"{self._when(time)} {what} along {axis}"
        if time == self.march.start:
            return ProblemError(f"at {found}, so the problem is ill-posed. Check the signs.", origin)
        return Breakdown(
            f"At {found}. Either the problem becomes ill-posed there, or the grid cannot follow a front at which the "
            "coefficient vanishes.",
            time,
        )

    def _check_inflow(self, jacobian: Linearisation, time: float) -> None:
        """Raises if a single transport, whose speed depends on the solution, has its condition where it flows out."""
        statement = self.plan.statement
        (name, field), *others = self.plan.fields.items()
        terms = _equation_terms(jacobian, name)
        rate = terms.get(JetVariable(name, (self.march.coordinate,)))
        if others or jacobian.system.linear or rate is None or not statement.is_box:
            return
        for axis, line in zip(self.plan.grid, jacobian.site_lines()):
            ends = statement.domain[axis]
            places = {condition.fixed[axis] for condition in statement.conditions if axis in condition.fixed}
            if field.orders[axis] != 1 or len(places) != 1 or (given := places.pop()) not in ends:
                continue
            slope = terms.get(JetVariable(name, (axis,)), 0 * rate)
            speeds = transport_speed(slope, rate, self.march.end - self.march.start)
            in_order = np.moveaxis(speeds, line.axis, 0)[np.argsort(line.points)]
            if flows_only_out(statement, in_order, axis, given):
                other = ends[1] if given == ends[0] else ends[0]
                message = (
                    f"{self._when(time)} {name} flows out through {axis} = {given:g}, where it has its condition. "
                    f"It needs one where it flows in, at {axis} = {other:g}."
                )
                if time != self.march.start:
                    raise Breakdown(f"At {message}", time)
                raise ProblemError(f"at {message}", field.relation.origin)


def _equation_terms(jacobian: Linearisation, field: str) -> dict[JetVariable, Floats]:
    """The coefficient of each jet variable in a field's linearised equation."""
    return {term.jet: term.values for term in jacobian.coefficients if term.field == field and term.condition is None}

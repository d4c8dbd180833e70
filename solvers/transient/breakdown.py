"""Telling why a march cannot go on: blow-up, a shock, an ill-posed state, or steps that get nowhere."""

from collections.abc import Sequence

import numpy as np

from pdsl.compiler.point import Point
from pdsl.fields.base import Floats
from pdsl.language.errors import ProblemError
from pdsl.language.symbols import JetVariable
from pdsl.results.measure import equation_scale
from pdsl.solvers.base import Stalled
from pdsl.solvers.discretisation.interface import Discretisation
from pdsl.solvers.discretisation.level import Level
from pdsl.solvers.discretisation.linearisation import Linearisation
from pdsl.solvers.transient.clock import Clock

_WINDOW = 500  # attempts between looks at the progress
_HOPELESS = 3e6  # steps
_LARGEST = 1e140  # whose square must not overflow
_ROUNDING = 1e-15
_FORGOTTEN = 25.0  # e-folds, which take a rounding error to the size of a usual tol
_STEEPENING = 1e-3  # of the finest cell at the start; even nodes, which cost more, count by their square


class Breakdown(Exception):
    """The solution itself seems to end at `time`. A finer pass must agree before users are told so."""

    def __init__(self, message: str, time: float) -> None:
        super().__init__(message)
        self.time = time


class BreakdownMonitor:
    def __init__(self, level: Level, sizes: Floats) -> None:
        assert level.plan.march
        self.plan, self.march, self.sizes = level.plan, level.plan.march, sizes
        self.attempts, self.mark, self.progress = 0, self.march.start, 0.0
        self.system: Discretisation | None = None
        self.finest: dict[str, float] = {}
        self._stirred = self._settled = np.zeros(len(sizes), bool)
        self._regrowth = np.zeros(len(sizes))

    @staticmethod
    def check_start(system: Discretisation, start: Sequence[Floats]) -> None:
        assert system.plan.march
        for given in system.plan.march.initial:
            if not np.isfinite(start[given.order][system.columns[given.field]]).all():
                raise ProblemError("this has no finite value in parts of the domain.", given.conditions[0].origin)

    def check(
        self, system: Discretisation, clock: Clock, step: float, state: Floats, last: Floats | None, last_step: float
    ) -> None:
        time, span = clock.time, self.march.end - self.march.start
        when = f"{self.march.coordinate} = {time:.4g}"
        if abs(step) < clock.shortest_step or np.abs(state).max() > _LARGEST:
            raise Breakdown(self._cause(system, state, last, last_step / span, when), time)
        if system is not self.system:
            self.system = system
            self._check_shock(system, time, when)
            if self.plan.grid and not (system.linear and self.attempts):
                states = [state[None], *[0 * state[None]] * self.march.depth]
                jacobian = system.linearise(Point(states, np.array([time + step / 2])))
                self._check_direction(jacobian, time, when)
                self._check_inflow(jacobian, time, when)
        self.attempts += 1
        if self.attempts % _WINDOW == 0:
            progress, self.mark = abs(time - self.mark), time
            if progress < 2 * self.progress and _WINDOW * abs(self.march.end - time) > _HOPELESS * progress:
                raise Stalled(
                    f"Near {when} its steps are {progress / _WINDOW:.1e} long, and too many would be needed. The "
                    "solution may be singular there, oscillate very fast, or chatter across a switch."
                )
            self.progress = progress

    def check_growth(
        self, system: Discretisation, time: float, step: float, values: Floats, reactions: Floats | None
    ) -> None:
        """A field that has settled to within rounding forgets its distance from a state that may yet turn unstable."""
        if reactions is None or self.march.depth > 1:
            return
        rates = -np.diag(reactions[0]) / np.diag(reactions[1]) * step
        still = system.norms(values - values[0]) <= _ROUNDING * system.norms(values)
        self._stirred = self._stirred | ~still
        self._settled = still & self._stirred & (self._settled | (rates < 0))
        self._regrowth = np.where(self._settled & (rates < np.inf), np.maximum(self._regrowth + rates, 0), 0)
        if self._regrowth.max() > _FORGOTTEN:
            name = list(system.columns)[int(self._regrowth.argmax())]
            raise Stalled(
                f"{name} settles to within rounding of a state that is unstable by {self.march.coordinate} = "
                f"{time:.4g}, so when it leaves again cannot be told. Write the equations for its distance from that "
                "state, or end the domain earlier."
            )

    def _cause(self, system: Discretisation, state: Floats, last: Floats | None, fraction: float, when: str) -> str:
        if last is not None:
            peaks = np.maximum.reduceat(np.abs(state), system.starts)
            rates = np.maximum.reduceat(np.abs(last[-1] - last[0]), system.starts) / fraction / (peaks + self.sizes)
            worst = int(np.argmax(np.nan_to_num(rates)))
            name = list(system.columns)[worst]
            typical = equation_scale(self.plan.statement, name) if name in self.plan.statement.fields else 0.0
            advice = "End the domain earlier."
            grown = peaks[worst] > 5 * self.sizes[worst] + typical
            if peaks[worst] > 1e139 or (grown and rates[worst] > 1e6):
                return f"The solution blows up at {when}, where {name} reaches {peaks[worst]:.1e}. {advice}"
            if rates[worst] > 1e5:
                return f"The solution ends at {when}, where the rate of {name} becomes infinite. {advice}"
        return (
            f"The solution cannot be continued past {when}: there the equations have no finite value or no solution. "
            "Look for a root or a logarithm of a negative number, a division by zero, or an impossible constraint. "
            "If a root's argument only comes to rest at zero, as in a tank that drains, write sqrt(max(h, 0))."
        )

    def _check_shock(self, system: Discretisation, time: float, when: str) -> None:
        for name in self.plan.grid if not system.linear else ():
            finest = system.spacing(name)
            if time == self.march.start:
                self.finest[name] = finest
            elif finest < _STEEPENING * self.finest[name] and self._is_first_order(name):
                raise Breakdown(
                    f"The solution steepens into a shock along {name} near {when}, and true shocks are not "
                    "supported yet. Add a small diffusion term, or end the domain before that.",
                    time,
                )

    def _check_direction(self, jacobian: Linearisation, time: float, when: str) -> None:
        """The statement alone cannot show the sign of a coefficient that depends on the solution."""
        for field in self.plan.fields:
            terms = _equation_terms(jacobian, field)
            order = self.march.orders.get(field, 0)
            rate = JetVariable(field, (self.march.coordinate,) * order)
            curvatures = [JetVariable(field, (name, name)) for name in self.plan.grid]
            others = [jet for jet in terms if jet not in (rate, *curvatures) and len(jet.derivative) > 1]
            if order not in (1, 2) or rate not in terms or others:
                continue
            for jet in terms.keys() & curvatures:
                spreading = -terms[jet] / terms[rate] * np.sign(self.march.end - self.march.start) ** order
                if np.mean(spreading < -0.2 * np.abs(spreading).max()) > 0.05:  # more than an overshoot at a front
                    what = (
                        "diffusion runs backwards in time" if order == 1 else "the square of the wave speed is negative"
                    )
                    if time != self.march.start:
                        raise Breakdown(
                            f"At {when} {what} along {jet.derivative[0]}. Either the problem becomes ill-posed there, "
                            "or the grid cannot follow a front at which the coefficient vanishes.",
                            time,
                        )
                    raise ProblemError(
                        f"at {when} {what} along {jet.derivative[0]}, so the problem is ill-posed. Check the signs.",
                        self.plan.fields[field].relation.origin,
                    )

    def _check_inflow(self, jacobian: Linearisation, time: float, when: str) -> None:
        """Where the speed of a single transport depends on the solution, only the state tells which end it enters."""
        (name, field), *others = self.plan.fields.items()
        terms = _equation_terms(jacobian, name)
        rate = terms.get(JetVariable(name, (self.march.coordinate,)))
        if others or jacobian.system.linear or rate is None or not self.plan.statement.is_box:
            return
        for axis, line in zip(self.plan.grid, jacobian.site_lines()):
            places = {c.fixed[axis] for c in self.plan.statement.conditions if axis in c.fixed}
            if field.orders[axis] != 1 or len(places) != 1:
                continue
            speeds = terms.get(JetVariable(name, (axis,)), 0) / rate * (self.march.end - self.march.start)
            given, ends = places.pop(), self.plan.statement.domain[axis]
            if given in ends:
                inward = speeds.take([line.points.argmin(), line.points.argmax()], line.axis) * (
                    1 if given == ends[0] else -1
                )
                if (inward < -1e-3 * np.abs(speeds).max()).all():
                    message = (
                        f"{when} {name} flows out through {axis} = {given:g}, where it has its condition. "
                        f"It needs one where it flows in, at {axis} = {ends[given == ends[0]]:g}."
                    )
                    if time != self.march.start:
                        raise Breakdown(f"At {message}", time)
                    raise ProblemError(f"at {message}", field.relation.origin)

    def _is_first_order(self, name: str) -> bool:
        return max(field.orders.get(name, 0) for field in self.plan.fields.values()) == 1


def _equation_terms(jacobian: Linearisation, field: str) -> dict[JetVariable, Floats]:
    """The coefficient of each jet variable in a field's linearised equation."""
    return {term.jet: term.values for term in jacobian.coefficients if term.field == field and term.condition is None}

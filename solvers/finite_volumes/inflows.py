"""Watches the sides of the box during an explicit march: each wave that enters needs a condition.

The waves are the eigenvalues of the quasilinear form at the state on the side (LeVeque, Finite Volume Methods for
Hyperbolic Problems, Cambridge, 2002, section 3.11). A condition on a wave that leaves has no effect, which is noted.
Where there are no more conditions than entering waves, they bind, and the audit tests them.
"""

from collections.abc import Mapping

import numpy as np
from sympy import Expr

from pdsl.compiler.conservation.cells import CellGrid, Points
from pdsl.compiler.conservation.ends import BoxSide
from pdsl.compiler.conservation.initial import evaluated
from pdsl.compiler.conservation.muscl import MusclScheme
from pdsl.fields.base import Floats
from pdsl.language.errors import ProblemError
from pdsl.language.statement import TIME
from pdsl.language.symbols import symbol
from pdsl.numerics.loops import Indices, LoopArrays
from pdsl.numerics.point_sets import kronecker_points

_LOOKS = 40  # over the span, at uneven times, so that no data keep in step with them
_CLEARLY = 0.02  # of the fastest speed: a slower wave may enter only by the grid's error
_UNATTAINED = 0.05  # of a variable's range, by which the cell beside a side must differ from what is given there
_MOST_PLACES = 48  # of the cells, and of the nodes of each side, at which the speeds are found
_THIN = 1e-6  # of the largest density: the speeds of so little mean nothing


class InflowMonitor:
    """Looks at the state now and then, once the nodes on the sides hold their values."""

    def __init__(self, scheme: MusclScheme, grid: CellGrid, arrays: LoopArrays) -> None:
        self.scheme = scheme
        self.system = scheme.system
        self.statement = scheme.form.tabulator.statement
        self.grid = grid
        self.arrays = arrays
        # The places that are looked at: some cells, and for each side some of its nodes and the cells beside them.
        places = [_some(np.flatnonzero(grid.volumes))]
        self._sides: dict[BoxSide, tuple[slice, slice]] = {}
        for side in (side for side in scheme.sides if not self._is_centre(side)):
            nodes = _some(grid.layer(side.axis, side.end))
            start = sum(map(len, places))
            self._sides[side] = slice(start, start + len(nodes)), slice(start + len(nodes), start + 2 * len(nodes))
            places += [nodes, nodes - side.side * grid.strides[side.axis]]
        self._places = np.concatenate(places)
        self._points = {symbol(name): grid.flat(values)[self._places] for name, values in grid.points().items()}
        self._lacking: dict[BoxSide, list[tuple[float, int, int]]] = {}
        self._unattained: dict[BoxSide, list[float]] = {}
        self._binding: dict[BoxSide, list[tuple[float, Indices]]] = {}  # times, with some of the places looked at
        shares = (np.arange(_LOOKS) + kronecker_points(_LOOKS, 1)[:, 0]) / _LOOKS
        self._looks = np.interp(shares, (0, 1), self.statement.domain[TIME]).tolist()
        self._complex: list[float] = []
        self._may_be_complex = any(len(family.rows) > 2 for own in self.system.families for family in own)

    def _is_centre(self, side: BoxSide) -> bool:
        """Whether the side is the axis or the centre of curved coordinates, through which nothing passes."""
        weights = [law.weight for law in self.scheme.form.laws]
        return side.place == 0 and any(weight.xreplace({symbol(side.coordinate): 0}) == 0 for weight in weights)

    def check(self, time: float) -> None:
        """Notes each side through which more waves enter than it has conditions, or fewer than those would need.

        It does nothing until the next look is due.
        """
        if not self._looks or time < self._looks[0]:
            return
        self._looks.pop(0)
        arrays = self.arrays
        places = arrays.moved(self._places)
        states = np.array([arrays.on_host(arrays[f"primitive {row}"][places]) for row in self.system.rows])
        known = self._points | {symbol(TIME): np.array(time)}
        speeds = [self._speeds(axis, states, known) for axis in range(len(self.grid.counts))]
        if any(np.abs(own.imag).max() > _CLEARLY * np.abs(own).max() for own in speeds if self._may_be_complex):
            self._complex.append(time)
        ranges = np.ptp(states, axis=1, keepdims=True)
        for side, (nodes, beside) in self._sides.items():
            outward = side.side * speeds[side.axis].real
            clear = _CLEARLY * np.abs(outward).max()
            given = np.full(len(self._places), len(side.cases[0].conditions))[nodes]
            if len(side.cases) > 1:
                holding = evaluated(self.statement, [case.holds for case in side.cases], known)
                given = np.dot([len(case.conditions) for case in side.cases], holding)[nodes]
            needed = (outward[nodes] < -clear).sum(axis=1)
            if (needed > given).any():
                worst = np.argmax(needed - given)
                self._lacking.setdefault(side, []).append((time, int(needed[worst]), int(given[worst])))
            entering = np.minimum(needed, (outward[beside] < -clear).sum(axis=1))
            self._binding.setdefault(side, []).append((time, nodes.start + np.flatnonzero(given <= entering)))
            leaving = (outward[beside] > clear).sum(axis=1)
            differs = (np.abs(states[:, nodes] - states[:, beside]) > _UNATTAINED * ranges).any(axis=0)
            if (differs & (given + leaving > len(states))).any():
                self._unattained.setdefault(side, []).append(time)

    def _speeds(self, axis: int, states: Floats, known: Mapping[Expr, Floats]) -> np.ndarray:
        """The speeds of the waves along an axis, as (places, waves). They are zero where it is dry."""
        system = self.system
        entries = [entry for row in system.matrices[axis] for entry in row]
        found = evaluated(self.statement, entries, {**known, **dict(zip(system.primitives, states))})
        matrices = np.nan_to_num(np.stack(found, axis=-1), posinf=0.0, neginf=0.0)
        if system.density is not None:
            matrices[states[system.density] <= _THIN * states[system.density].max()] = 0.0
        return matrices if len(states) == 1 else np.linalg.eigvals(matrices.reshape(-1, len(states), len(states)))

    def objection(self) -> ProblemError | None:
        """The error for a side that lacks a condition, or for waves without real speeds, at more than one look."""
        origin = self.scheme.form.laws[0].relation.origin
        if len(self._complex) > 1:
            when = f"t = {self._complex[0]:.4g}"
            return ProblemError(f"from {when} on, its waves have no real speeds, so the problem is ill-posed.", origin)
        for side, found in self._lacking.items():
            if len(found) > 1:
                time, needed, given = found[0]
                what = (
                    f"{self.scheme.form.unknowns[0]} flows"
                    if len(self.system.rows) == 1
                    else f"{needed} of its waves flow"
                )
                return ProblemError(
                    f"by t = {time:.4g}, {what} in through {side.name}, which has {given or 'no'} "
                    f"condition{'s' * (given > 1)}. It needs one for each wave that flows in.",
                    origin,
                )
        return None

    def binding(self) -> dict[tuple[str, float], Points]:
        """For each side that is no open end, by its coordinate and place, the points at which its conditions bind."""
        found: dict[tuple[str, float], Points] = {}
        for side, looks in self._binding.items():
            places = np.concatenate([own for _, own in looks])
            if len(places) and not side.has_an_opening:
                points = {name: self._points[symbol(name)][places] for name in self.statement.space}
                times = np.concatenate([np.full(len(own), time) for time, own in looks])
                found[side.coordinate, side.place] = points | {TIME: times}
        return found

    def notes(self) -> tuple[str, ...]:
        """A sentence on each side whose conditions the entropy solution does not attain.

        A system does not attain a derivative that is zero: taken literally, that would reflect its waves.
        """
        unattained = [
            f"from t = {times[0]:.3g}, waves leave through {side.name}, and what is given there does not act on them"
            for side, times in self._unattained.items()
            if len(times) > 1
        ]
        opened = [
            f"{side.name} is taken for an open end, which reflects no wave, since a derivative is zero there"
            for side in self._sides
            if len(self.system.rows) > 1 and side.has_an_opening
        ]
        return (*unattained, *opened)


def _some(places: Indices) -> Indices:
    """The places, or a spread of them if they are many."""
    if len(places) <= _MOST_PLACES:
        return places
    return places[(kronecker_points(_MOST_PLACES, 1)[:, 0] * len(places)).astype(int)]

"""Watches the sides of the box during an explicit march: each wave that enters needs a condition.

The waves are the eigenvalues of the quasilinear form at the state on the side (LeVeque, Finite Volume Methods for
Hyperbolic Problems, Cambridge, 2002, section 3.11). A condition on a wave that leaves has no effect, which is noted.
"""

import numpy as np

from pdsl.compiler.conservation.cells import CellGrid
from pdsl.compiler.conservation.ends import BoxSide
from pdsl.compiler.conservation.initial import evaluated
from pdsl.compiler.conservation.muscl import MusclScheme
from pdsl.fields.base import Floats
from pdsl.language.errors import ProblemError
from pdsl.language.statement import TIME
from pdsl.language.symbols import symbol
from pdsl.numerics.loops import Indices, LoopArrays

_CLEARLY = 0.02  # of the fastest speed: a slower wave may enter only by the grid's error
_UNATTAINED = 0.05  # of a variable's range, by which the cell beside a side must differ from what is given there
_MOST_CELLS = 256  # at which the speeds inside the domain are sampled
_THIN = 1e-6  # of the largest density: the speeds of so little mean nothing


class InflowMonitor:
    """Looks at the state now and then, once the nodes on the sides hold their values."""

    def __init__(self, scheme: MusclScheme, grid: CellGrid, arrays: LoopArrays) -> None:
        self.scheme = scheme
        self.system = scheme.system
        self.statement = scheme.form.tabulator.statement
        self.grid = grid
        self.arrays = arrays
        cells = np.flatnonzero(grid.volumes)
        self._cells = cells[:: len(cells) // _MOST_CELLS + 1]
        self._points = {symbol(name): grid.flat(values) for name, values in grid.points().items()}
        self._lacking: dict[BoxSide, list[tuple[float, int, int]]] = {}
        self._unattained: dict[BoxSide, list[float]] = {}
        self._complex: list[float] = []
        self._sides = [side for side in scheme.sides if not self._is_centre(side)]
        self._may_be_complex = any(len(family.rows) > 2 for own in self.system.families for family in own)

    def _is_centre(self, side: BoxSide) -> bool:
        """Whether the side is the axis or the centre of curved coordinates, through which nothing passes."""
        weights = [law.weight for law in self.scheme.form.laws]
        return side.place == 0 and any(weight.xreplace({symbol(side.coordinate): 0}) == 0 for weight in weights)

    def check(self, time: float) -> None:
        """Notes each side through which more waves enter than it has conditions, or fewer than those would need."""
        states = np.array([self.arrays.read(f"primitive {row}") for row in self.system.rows])
        inner = {axis: self._speeds(axis, states, self._cells, time) for axis in range(len(self.grid.counts))}
        if self._may_be_complex and any(
            np.abs(own.imag).max() > _CLEARLY * np.abs(own).max() for own in inner.values()
        ):
            self._complex.append(time)
        for side in self._sides:
            nodes = self.grid.layer(side.axis, min(-side.side, 0))
            inward = -side.side * self._speeds(side.axis, states, nodes, time).real
            clear = _CLEARLY * max(np.abs(inward).max(), np.abs(inner[side.axis]).max())
            known = {name: values[nodes] for name, values in self._points.items()} | {symbol(TIME): np.array(time)}
            holding = evaluated(self.statement, [case.holds for case in side.cases], known)
            given = sum(holds * len(case.conditions) for holds, case in zip(holding, side.cases))
            needed = (inward > clear).sum(axis=1)
            if (needed > given).any():
                worst = np.argmax(needed - given)
                self._lacking.setdefault(side, []).append((time, int(needed[worst]), int(given[worst])))  # type: ignore[index]
            beside = nodes - side.side * self.grid.strides[side.axis]
            leaving = (side.side * self._speeds(side.axis, states, beside, time).real > clear).sum(axis=1)
            ranges = np.ptp(states[:, np.concatenate([self._cells, nodes])], axis=1, keepdims=True)
            differs = (np.abs(states[:, nodes] - states[:, beside]) > _UNATTAINED * ranges).any(axis=0)
            if (differs & (given + leaving > len(states))).any():
                self._unattained.setdefault(side, []).append(time)

    def _speeds(self, axis: int, states: Floats, places: Indices, time: float) -> np.ndarray:
        """The speeds of the waves along an axis, as (places, waves). They are zero where it is dry."""
        system = self.system
        known = {name: values[places] for name, values in self._points.items()} | {symbol(TIME): np.array(time)}
        known |= dict(zip(system.primitives, states[:, places]))
        entries = evaluated(self.statement, [entry for row in system.matrices[axis] for entry in row], known)
        matrices = np.nan_to_num(np.stack(entries, axis=-1), posinf=0.0, neginf=0.0)
        if system.density is not None:
            matrices[states[system.density, places] <= _THIN * states[system.density, self._cells].max()] = 0.0
        return matrices if len(states) == 1 else np.linalg.eigvals(matrices.reshape(len(places), len(states), -1))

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

    def notes(self) -> tuple[str, ...]:
        """A sentence on each side whose conditions the entropy solution does not attain."""
        return tuple(
            f"from t = {times[0]:.3g}, waves leave through {side.name}, and what is given there does not act on them"
            for side, times in self._unattained.items()
            if len(times) > 1
        )

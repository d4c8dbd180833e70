"""The accepted steps of a march, and the fields that they make."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pdsl.compiler.grid.mesh import Mesh
from pdsl.compiler.grid.system import System
from pdsl.fields.axes import Axis, CellAxis
from pdsl.fields.base import Floats
from pdsl.fields.grid import GridField
from pdsl.numerics.polynomials import Nodes
from pdsl.results.work import Work
from pdsl.solvers.collocation.saving import restored_mesh, saved_mesh
from pdsl.solvers.memo import Snapshot


class History:
    """Each step keeps its values at `nodes`, on the mesh that it was taken on."""

    def __init__(self, start: float, nodes: Nodes) -> None:
        self.times, self.nodes = [start], nodes
        self._runs: list[tuple[Mesh, list[Floats]]] = []
        self._current: Mesh | None = None
        self._skipped: Floats | None = None

    def __len__(self) -> int:
        return len(self.times) - 1

    def add(self, end: float, mesh: Mesh, values: Floats) -> None:
        """Steps that are too short to change the time in floating point join the next, as a straight line."""
        if self._skipped is not None:
            values = self._skipped + (np.array(self.nodes)[:, None] + 1) / 2 * (values[-1] - self._skipped)
        self._skipped = values[:1] if end == self.times[-1] else None
        if self._skipped is not None:
            return
        if mesh is not self._current:
            self._current = mesh
            self._runs.append((replace(mesh), []))  # a copy, so that the stencils need not be kept
        self.times.append(end)
        self._runs[-1][1].append(values)

    def move(self, system: System, source: System) -> None:
        """To another mesh."""
        if self._skipped is not None:
            self._skipped = system.transfer(self._skipped, source)

    def snapshot(self) -> Snapshot:
        """Of the steps so far. Later ones only add to the lists, so their lengths are all that must be noted now."""
        count, runs = len(self.times), [(mesh, steps, len(steps)) for mesh, steps in self._runs]
        return lambda: {
            "times": np.array(self.times[:count]),
            "runs": [(saved_mesh(mesh), np.array(steps[:length])) for mesh, steps, length in runs],
        }

    def restore(self, saved: Work) -> None:
        self.times = saved["times"].tolist()
        self._runs = [(restored_mesh(mesh), list(steps)) for mesh, steps in saved["runs"]]

    def fields(self, system: System) -> dict[str, GridField]:
        """All steps on the last mesh, which holds the earlier ones exactly. This uses the steps up."""
        states, row = np.empty((len(self) * len(self.nodes), system.size)), 0
        while self._runs:
            mesh, steps = self._runs.pop(0)
            source = System(system.plan, mesh) if self._runs or system.mesh is not self._current else None
            for part in _batches(steps):
                states[row : row + len(part)] = system.transfer(part, source) if source else part
                row += len(part)
        times, nodes = np.array(self.times), self.nodes
        if times[-1] < times[0]:
            times, nodes, states = times[::-1].copy(), tuple(-node for node in reversed(nodes)), states[::-1]
        return {name: _field(system, name, CellAxis(times, nodes), states) for name in system.plan.fields}


def _batches(steps: list[Floats]) -> Iterator[Floats]:
    count = max(1, 1_000_000 // steps[0].size)
    return (np.concatenate(steps[start : start + count]) for start in range(0, len(steps), count))


def _field(system: System, name: str, steps: Axis, states: Floats) -> GridField:
    plan = system.plan
    assert plan.march
    own = plan.fields[name].coordinates
    declared = plan.statement.fields.get(name, [c for c in plan.statement.domain if c in (*own, plan.march.coordinate)])
    if plan.march.coordinate not in declared:
        return system.field(states[-1].copy(), name)
    position = list(declared).index(plan.march.coordinate)
    axes = [*system.axes[name][:position], steps, *system.axes[name][position:]]
    return GridField(declared, axes, np.ascontiguousarray(np.moveaxis(system.values(states, name), 0, position)))

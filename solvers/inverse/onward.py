"""The check of a fit by `fd`, which refines the fit's own grid in place of starting again."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace

from pdsl.compiler.features import feature_edges
from pdsl.fields.base import Field, Floats
from pdsl.language.statement import Statement
from pdsl.solvers.base import Candidate, Candidates, Stalled, Task
from pdsl.solvers.inverse.model import Unsolvable, Values
from pdsl.solvers.inverse.track import Track
from pdsl.solvers.reference import FiniteDifferences
from pdsl.solvers.reference.estimator import Estimator
from pdsl.solvers.reference.meshing import finer, refined

_PASSES = 3
_REACH = (100.0, 10.0)  # by which tol may lie below the fit's target: of an ODE, and on a grid
_STAGES = 8


class Onward(FiniteDifferences):
    """Each pass is finer everywhere than the last, and the driver judges it. Ordinary passes follow if need be."""

    def __init__(self, options: FiniteDifferences, track: Track, path: Floats, values: Values) -> None:
        super().__init__(**asdict(options))
        self.track, self.path, self.values = track, path, values

    def objection(self, statement: Statement) -> str | None:
        return None

    def candidates(self, statement: Statement, task: Task) -> Candidates:
        if self._serves(statement, task.tol):
            estimator = Estimator(statement, halving=False)
            estimator.compare(self._fields(self.track, self.path), trusted=False)
            with suppress(Unsolvable, Stalled):
                for track, path in self._passes(task):
                    fields, steps = self._fields(track, path), track.steps
                    found = estimator.compare(fields, trusted=track.roughness(path)[1] <= 1)
                    sizes = {"unknowns": track.system.size, "steps": len(steps), "stages": steps.stages}
                    yield Candidate(fields, lambda found=found: found, sizes)  # type: ignore[misc]
                    estimator.check_progress()
        yield from super().candidates(statement, task)

    def _serves(self, statement: Statement, tol: float) -> bool:
        """Steady problems need the scrutiny of an ordinary solve, and planes its quicker linear algebra."""
        plan = self.track.system.plan
        if not plan.march or len(plan.grid) > 1 or plan.gauges or plan.surplus or plan.blurred:
            return False
        if self.order or self.stepper != "radau" or tol * _REACH[len(plan.grid)] < self.track.level.target:
            return False
        # The unknowns may have moved a narrow feature to where no pass has a node.
        now, planned = feature_edges(statement), feature_edges(plan.statement)
        return all(now[name].tolist() == planned[name].tolist() for name in now)

    def _passes(self, task: Task) -> Iterator[tuple[Track, Floats]]:
        track, path, target = self.track, self.path, task.tol / 3
        for _ in range(_PASSES):
            plan, mesh, excess = track.system.plan, track.system.mesh, track.level.target / target
            by_step, by_cell = track.tails(path)
            mesh = refined(plan, mesh, {name: shares * excess**2 for name, shares in by_cell.items()}) or mesh
            parts = track.steps.parts_for(by_step * excess).clip(1 if track.steps.stages < _STAGES else 2)
            level = replace(track.level, task=task, target=target, stages=_STAGES)
            track, path = track.split(path, parts, level, finer(plan, mesh))
            level.afford(track.system.size, len(track.steps))
            path = track.solve(path, self.values, 0)[0][..., 0]
            yield track, path

    @staticmethod
    def _fields(track: Track, path: Floats) -> dict[str, Field]:
        return dict(track.readout.fields(path))

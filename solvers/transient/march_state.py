"""What a march carries from one attempt at a step to the next, and its form in a checkpoint.

A march is an integration in time, or along the coordinate that plays its part. A break is a time at which the data or
the solution jump or kink. A step's values are the states at its start and its stages, as (nodes, unknowns).
"""

from dataclasses import dataclass, field, fields
from typing import Any

from pdsl.fields.base import Floats
from pdsl.results.work import Work
from pdsl.solvers.discretisation.interface import Discretisation
from pdsl.solvers.transient.clock import Clock


@dataclass
class StepperState:
    """Where the march stands. Its arrays are replaced and never changed, so `saved` need not copy them."""

    clock: Clock
    start: list[Floats]  # the state at the clock's time, and its lower derivatives
    first_step: float  # that was accepted after the last break
    last_step: float
    next_step: float
    last: Floats | None = None  # the last step's values, unless a break lies between
    near_a_pole: bool = False
    interrupted: float = 0.0  # the step that a kink or an event cut short, to go on with beyond it
    at_break: list[Floats] = field(default_factory=list)  # the state there, if conditions come in gradually

    def move(self, system: Discretisation, source: Discretisation) -> None:
        """Interpolates the states from the `source` mesh to this one."""
        self.start = [system.transfer(state[None], source)[0] for state in self.start]
        self.last = None if self.last is None else system.transfer(self.last, source)
        self.at_break = [system.transfer(state[None], source)[0] for state in self.at_break]

    def saved(self) -> dict[str, Any]:
        """As plain data. The clock becomes the last break, the next break, and the time since the last."""
        return vars(self) | {"clock": (self.clock.since, self.clock.until, self.clock.elapsed)}

    def restore(self, saved: Work, end: float) -> None:
        """Takes up what `saved` returned. A file of format 1 may lack some keys, which keep their starting values."""
        for key in saved.keys() & {item.name for item in fields(self)}:
            setattr(self, key, saved[key])
        self.clock = Clock(*saved["clock"]) if "clock" in saved else Clock(saved["time"], end)

"""Keeps to the deadline through calls that cannot be stopped, by not starting one that would end after it.

The clock thus decides only when a solve gives up, and never what it computes.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from pdsl.solvers.base import OutOfTime, Task

_TELLING = 0.05  # seconds. A shorter call is mostly overhead, and is not worth refusing.

# The seconds for each unit of work on a fast machine, which serve until a call has been timed.
_FASTEST = {
    "modes": 5e-11,  # for the cube of a dense matrix's size
    "pattern": 2e-8,  # for each entry that is sorted
    "factors": 5e-9,  # for each entry of sparse factors
}


def need_time(task: Task, seconds: float, activity: str) -> None:
    """Raises OutOfTime now if something that takes this long would end after the deadline."""
    if seconds > max(task.deadline - time.monotonic(), _TELLING):
        raise OutOfTime(f"Its next step, {activity}, would take at least {seconds:.2g} s more.")


class CostModel:
    """Predicts how long a call will take, from the seconds per unit of work of the last one of its kind."""

    def __init__(self) -> None:
        self._rates = dict(_FASTEST)

    @contextmanager
    def timed(self, task: Task, kind: str, work: float, activity: str) -> Iterator[None]:
        """Around a call that cannot be stopped: raises OutOfTime if it would end too late, and otherwise times it.

        `kind` is a key of `_FASTEST`, `work` is in that kind's unit, and `activity` names the call in the error.
        """
        need_time(task, self._rates[kind] * work, activity)
        began = time.monotonic()
        yield
        if (seconds := time.monotonic() - began) > _TELLING:
            self._rates[kind] = seconds / work

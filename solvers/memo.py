"""How a solver offers its work in hand, and takes it up again.

`Work` is plain data: JSON, arrays and fields. A snapshot is a function that returns it, so that nothing is gathered
until a checkpoint is written.
"""

from collections.abc import Callable
from typing import Any

from pdsl.results.work import Work

Snapshot = Callable[[], Work]  # called later or never, so it may only refer to what will not change


class Memo:
    """A solver's link to the checkpoint: it calls `keep` with a snapshot whenever it could be resumed from there.

    `saved` is what was last kept here by the solve that is being resumed, and otherwise empty.
    """

    def __init__(self, saved: Work | None = None, keep: Callable[[Snapshot], None] = lambda snapshot: None) -> None:
        self.saved: dict[str, Any] = dict(saved or {})
        self.keep = keep

    def part(self, name: str, around: Snapshot) -> "Memo":
        """The memo of a step within the work that `around` describes. Only the first such step resumes.

        What the step keeps is stored under `name`, beside what `around` returns.
        """
        inner = Memo(self.saved.pop(name, None), lambda snapshot: self.keep(lambda: {**around(), name: snapshot()}))
        inner.keep(dict(inner.saved).copy)
        return inner

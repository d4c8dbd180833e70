"""Measurements, under the problem's own names and in its units."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from pdsl.language.errors import Origin, ProblemError

Floats = NDArray[np.float64]

MODE = "mode"  # in an eigenproblem, the column that numbers the mode of each row


@dataclass(frozen=True, eq=False)
class Readings:
    """Columns under the problem's own names, with NaN for an empty cell. `lines` numbers the rows for messages.

    `unused` has the titles of the columns that matched no name.
    """

    columns: Mapping[str, Floats]
    lines: NDArray[np.intp]
    file: str | None = None
    unused: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()  # how the columns were understood, for the summary
    start: str = ""  # the date from which t is counted, if the rows had dates
    # For a column that separates experiments by words, the word that each of its numbers 0, 1, ... stands for.
    labels: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for values in self.columns.values():
            values.flags.writeable = False

    def __repr__(self) -> str:
        return f"<{len(self.lines):,} rows of {', '.join(self.columns)}>"

    def fault(self, message: str, row: int) -> ProblemError:
        """The error for the row of this index, which cites its line."""
        if self.file is None:
            return ProblemError(f"row {self.lines[row]} of the data: {message}")
        return ProblemError(message, Origin("", self.file, int(self.lines[row])))

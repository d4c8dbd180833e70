"""Columns of dates, clock times or durations, as values of t.

A moment is a date, a clock time or both. The `system` is the coherent system of units in which the problem counts all
its numbers.
"""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pdsl.language.columns import Columns, FileOptions
from pdsl.language.dates import elapsed
from pdsl.language.readings import Floats
from pdsl.language.units import DURATION, UnitSystem


def holds_times(columns: Columns, index: int) -> bool:
    """Whether a column holds durations, dates or clock times."""
    return columns.cells[index].dtype.kind == "m" or bool(columns.moment_kind(index))


def times_of(columns: Columns, index: int, options: FileOptions, system: UnitSystem | None) -> tuple[Floats, str]:
    """A column of dates, clock times or durations in the unit of t, and the date from which they are counted."""
    unit = system.declared.get("t") if system else None
    if not unit or unit.dimension != DURATION:
        raise columns.header_fault(
            f"the column '{columns.titles[index]}' holds dates or times. Say what t is counted in, as in "
            "'units: {t: hour}', or give real numbers."
        )
    cells = columns.cells[index]
    if cells.dtype.kind == "m":
        refuse_date_options(columns, options)
        return cells / np.timedelta64(1, "s") / unit.factor, ""
    is_filled = columns.is_filled(index)
    times = np.full(len(cells), np.nan)
    if not is_filled.any():
        return times, ""
    filled = columns.only(is_filled)
    texts = _whole_moments(filled, index)
    is_in_minutes = re.match(r"(?i)(mm?|min[a-z]*)(:|$)", columns.units[index])
    if is_in_minutes and not options.dates:  # the header says that 1:30 is 90 seconds
        texts = np.array([_with_hours(text) for text in texts], object)
    seconds, start = elapsed(texts, options.origin, options.dates, filled.fault)
    times[is_filled] = seconds / unit.factor
    return times, start


def _with_hours(text: str) -> str:
    """Minutes and seconds as a clock time. Any other text stays as it is."""
    if not (match := re.fullmatch(r"(\d+)(:\d\d(?:[.,]\d+)?)", text)):
        return text
    hours, minutes = divmod(int(match[1]), 60)
    return f"{hours}:{minutes:02}{match[2]}"


def _whole_moments(columns: Columns, index: int) -> NDArray[Any]:
    """A column's texts, joined with those of its neighbour where a logger has parted the date from the time."""
    texts = np.array(list(map(str, columns.cells[index])), object)
    kinds = {place: columns.moment_kind(place) for place in range(len(columns.cells)) if abs(place - index) <= 1}
    dates, clocks = ([place for place in kinds if kinds[place] == kind] for kind in ("date", "clock"))
    is_parted = len(dates) == len(clocks) == 1 and index in (*dates, *clocks)
    if not is_parted or (index in dates and len(set(texts)) == len(texts)):  # dates that all differ are whole
        return texts
    pairs = zip(columns.cells[dates[0]], columns.cells[clocks[0]])
    return np.array([f"{date.removesuffix('T00:00:00')} {clock}" for date, clock in pairs], object)


def refuse_date_options(columns: Columns, options: FileOptions) -> None:
    """Raises ProblemError if `origin` or `dates` is given. It is called where no column holds moments."""
    if options.origin or options.dates:
        raise columns.header_fault("'origin' and 'dates' are for a column of dates or clock times, and none is in use.")

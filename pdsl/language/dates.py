"""Dates and clock times, as seconds from an origin. The order of day and month is decided for a whole column.

A moment is a cell that holds a date, a clock time or both. An order is one way to read a date's numbers as day,
month and year. `fault` makes the error for a message and the index of a row.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pdsl.language.errors import ProblemError
from pdsl.language.readings import Floats

Fault = Callable[[str, int], ProblemError]  # makes the error for a row

_DAY = 86_400.0
_LONGEST_NIGHT = 6 * 3600.0  # after a longer gap, an earlier clock time may as well start another run
_DATE = r"""
    \d{4}[-/.]\d\d?[-/.]\d\d?  |  \d\d?[-/.]\ ?\d\d?[-/.]\ ?\d\d(?:\d\d)?
    | (?:[a-z]{3,9},?\ )? (?: \d\d?[-/.\ ]+[a-z]{3,9}[-/.,\ ]+\d\d(?:\d\d)?  |  [a-z]{3,9}\.?\ \d\d?,?\ \d{4} )
"""
_CLOCK = r"""
    (?P<hour>\d{1,5}) : (?P<minute>[0-5]\d) (?: : (?P<second>[0-5]\d (?:[.,]\d+)?) )?  \ ?(?:(?P<half>[ap])\.?m\.?)?
    \ ?(?P<zone> (?:z|utc|gmt)? (?:(?P<sign>[-+]) (?P<zone_hour>\d\d) :? (?P<zone_minute>\d\d)?)? )
"""
MOMENT = re.compile(rf"(?=.)(?P<date>{_DATE})? (?: (?:^|[T,_\ ]\ *) {_CLOCK} )?", re.VERBOSE | re.IGNORECASE)


class Elapsed(NamedTuple):
    """`start` is the date and time from which the seconds are counted. It is empty for clock times alone."""

    seconds: Floats
    start: str


class _Moments(NamedTuple):
    """A column's cells in seconds. There is a row of `midnights` for each possible order, and none without dates."""

    midnights: list[Floats]  # since 1970
    clock: Floats  # since midnight, in UTC if there are zones
    offsets: Floats  # of the zones; NaN for none


def kind_of_moment(cell: Any) -> str:
    """'date', 'clock' or 'both' for such a text, and nothing for any other cell."""
    match = MOMENT.fullmatch(cell) if isinstance(cell, str) else None
    if not match:
        return ""
    return "both" if match["date"] and match["hour"] else "date" if match["date"] else "clock"


def elapsed(texts: NDArray[Any], origin: str | None, pattern: str | None, fault: Fault) -> Elapsed:
    """The seconds from `origin`, or else from the first text. `pattern` is a format as `strptime` takes it."""
    if pattern and not re.match(r"\d{4}-\d\d-\d\dT", texts[0]):  # a spreadsheet's own dates need none
        texts = _by_pattern(texts, pattern, fault)
    moments = _moments(texts, fault)
    if not moments.midnights:
        return _elapsed_on_a_clock(moments, origin, fault)
    instants, *others = (midnight + moments.clock for midnight in moments.midnights)
    for other in others:
        # Within one day the order changes nothing, unless the origin is another day.
        differs = (other != instants) if origin else (other - other[0] != instants - instants[0])
        if differs.any():
            row = int(differs.argmax())
            raise fault(
                f"in '{texts[row]}' the day and the month could be swapped, and no other row decides. "
                f"Give their format beside the file, as in dates: {_both_formats(texts[row])}.",
                row,
            )
    midnights = moments.midnights[0]
    start_day, start_clock = _origin(origin, pattern, moments) if origin else (midnights[0], moments.clock[0])
    seconds = (midnights - start_day) + (moments.clock - start_clock)  # apart, so that fractions keep their digits
    return Elapsed(seconds, str(np.datetime64(round(start_day + start_clock), "s")).replace("T", " "))


def _both_formats(text: str) -> str:
    """The formats of a date with the day first and with the month first."""
    _, separator, _, _, year, *_ = re.split(r"(\D+)", text)
    last = "%Y" if len(year) == 4 else "%y"
    return " or ".join(f'"{separator.join([*order, last])}"' for order in (("%d", "%m"), ("%m", "%d")))


def _origin(origin: str, pattern: str | None, column: _Moments) -> tuple[float, float]:
    """The origin's midnight and clock. What it leaves out, a date or a zone, is that of the column's first row."""

    def fault(message: str, _: int) -> ProblemError:
        return ProblemError(f"'origin' is a date and a time, as in 2026-03-05 14:30, but {message}")

    texts = np.array([origin], object)
    is_plain = re.match(r"\d{4}-\d\d-\d\d", origin) or kind_of_moment(origin) == "clock"
    own = _moments(_by_pattern(texts, pattern, fault) if pattern and not is_plain else texts, fault)
    if len({midnight[0] for midnight in own.midnights}) > 1:
        raise fault(f"in '{origin}' the day and the month could be swapped.", 0)
    has_zone = not np.isnan(own.offsets[0])
    if has_zone and np.isnan(column.offsets[0]):
        raise fault("it has a time zone, and the rows have none.", 0)
    if own.midnights and not column.midnights:
        raise fault("the rows have no dates. Give the time alone.", 0)
    midnights = own.midnights or column.midnights or [np.zeros(1)]
    return midnights[0][0], own.clock[0] - (0 if has_zone else np.nan_to_num(column.offsets[0]))


def _elapsed_on_a_clock(moments: _Moments, origin: str | None, fault: Fault) -> Elapsed:
    """Returns the elapsed seconds for clock times without dates. A fall from late to early passes midnight."""
    steps = np.diff(moments.clock, prepend=moments.clock[0])
    is_midnight = (steps + _DAY <= _LONGEST_NIGHT) & (moments.clock.max() < _DAY)
    if (doubtful := (steps < 0) & ~is_midnight).any():
        message = "the clock runs back here, to the same day or to the next. Add the dates, or give the time elapsed."
        raise fault(message, int(doubtful.argmax()))
    start = _origin(origin, None, moments)[1] if origin else moments.clock[0]
    return Elapsed(moments.clock + _DAY * np.cumsum(is_midnight) - start, "")


def _by_pattern(texts: NDArray[Any], pattern: str, fault: Fault) -> NDArray[Any]:
    """The texts, which have that format, in the form of ISO 8601."""
    import pandas

    if not re.search("%[HIMSXcT]", pattern) and ":" in texts[0]:  # a format of the date alone leaves the clock as it is
        dates, clocks = pandas.Series(texts).str.extract(r"^(.*?)((?:[T,_ ] *\d+:\d\d.*)?)$").to_numpy(object).T
        if ":" not in dates[0]:
            return np.array([day.split()[0] for day in _by_pattern(dates, pattern, fault)], object) + clocks
    has_zone = "%z" in pattern.lower()
    lacks_year = "%d" in pattern and not re.search("%[YyGxc]", pattern)
    year, year_pattern = ("2000 ", "%Y ") if lacks_year else ("", "")  # a leap year, which has every day
    try:
        stamps = pandas.to_datetime(
            year + pandas.Series(texts), format=year_pattern + pattern, errors="coerce", utc=has_zone
        )
    except (ValueError, re.error) as error:
        raise ProblemError(f"'dates' is a format such as \"%d/%m/%Y %H:%M\": {error}.") from None
    if stamps.isna().any():
        row = int(stamps.isna().argmax())
        raise fault(f"'{texts[row][:50]}' does not have the format \"{pattern}\".", row)
    days = stamps.dt.strftime("%m-%d") if lacks_year else None
    if days is not None and days.min() < "02-29" < days.max() and not (days == "02-29").any():
        row = int((days > "02-29").argmax())
        raise fault("these dates pass the end of February, whose length depends on the year. Add the year.", row)
    has_date = re.search("%[djxc]", pattern) or not re.search("%[HIMSX]", pattern)
    return np.asarray(stamps.dt.strftime("%Y-%m-%d " * bool(has_date) + "%H:%M:%S.%f" + "Z" * has_zone), object)


def _moments(texts: NDArray[Any], fault: Fault) -> _Moments:
    """Takes the texts apart. All or none must have a date, and all or none a time zone.

    The clock's `half` is the a or p of a.m. and p.m.
    """
    import pandas

    parts = pandas.Series(texts, dtype=object).str.extract(f"^(?:{MOMENT.pattern})$", MOMENT.flags)
    has_date = parts["date"].notna().to_numpy()
    has_zone = (parts["zone"].fillna("") != "").to_numpy()
    hours = parts["hour"].astype(float).to_numpy()
    half = parts["half"].fillna("").astype(str).str.lower().to_numpy()
    is_short = parts["second"].isna().to_numpy() & ~has_date
    for is_faulty, reason in (
        (~has_date & np.isnan(hours), "is not a date or a time that can be read without a format under 'dates'"),
        (has_date != has_date[0], "differs from the first row, since only one of them has a date"),
        (has_zone != has_zone[0], "differs from the first row, since only one of them has a time zone"),
        ((hours > 12) & (half != "") | (hours > 24) & has_date, "is not a time of day"),
        (is_short & (hours > 24), 'could be hours or minutes. For minutes and seconds, add dates: "%M:%S"'),
    ):
        if is_faulty.any():
            raise fault(f"'{texts[is_faulty.argmax()][:50]}' {reason}.", int(is_faulty.argmax()))

    def numbers(name: str) -> Floats:
        return np.asarray(parts[name].fillna("0").astype(str).str.replace(",", ".").astype(float))

    hours = np.where(half == "", numbers("hour"), hours % 12 + 12 * (half == "p"))
    offsets = np.where(parts["sign"] == "-", -1, 1) * (3600 * numbers("zone_hour") + 60 * numbers("zone_minute"))
    clock = 3600 * hours + 60 * numbers("minute") + numbers("second") - offsets
    midnights = _midnights(parts["date"], fault) if has_date[0] else []
    return _Moments(midnights, clock, np.where(has_zone, offsets, np.nan))


def _midnights(dates: Any, fault: Fault) -> list[Floats]:
    """The start of each date in seconds, for each order of day, month and year that fits them all."""
    import pandas

    which, distinct = pandas.factorize(dates)
    plain = distinct.str.replace(r"[-/.] ?", "/", regex=True)
    if re.search("[A-Za-z]", distinct[0]):
        attempts = [pandas.to_datetime(distinct, format="mixed", dayfirst=True, errors="coerce")]
    else:
        formats = ["%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y", *["%y/%m/%d"] * ("-" in distinct[0])]
        attempts = [pandas.to_datetime(plain, format=pattern, errors="coerce") for pattern in formats]
    fitting = [days for days in attempts if not days.isna().any()]
    if not fitting:
        furthest = max(int(days.isna().argmax()) for days in attempts)
        message = f"'{distinct[furthest]}' is not a date in the same order of day and month as the rows above."
        raise fault(message, int((which == furthest).argmax()))
    return [days.to_numpy("datetime64[s]").astype(float)[which] for days in fitting]

"""Titled columns of cells, from a file or from Python, and their conversion to numbers in the problem's units.

A `Sheet` is the text of a CSV file or of one sheet of a workbook, and a `Row` is a line's number with its cells.
Readings are the measured values below the header. A moment is a date, a clock time or both. The `system` is the
coherent system of units in which the problem counts all its numbers.
"""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pdsl.language.dates import Floats, elapsed, kind_of_moment
from pdsl.language.errors import Origin, ProblemError, suggestion
from pdsl.language.headers import likely_title, listed_titles, unbracketed, unit_in
from pdsl.language.sheet import Row, Sheet, count_values, is_value, number_in
from pdsl.language.text import origin_of
from pdsl.language.units import DURATION, TEMPERATURE, Unit, UnitSystem, read_unit

MISSING = ("", "nan", "NaN", "NA", "NAN")  # as spreadsheets, numpy, MATLAB, R and loggers write a missing value


@dataclass(frozen=True)
class FileOptions:
    """The keys beside `file` that data and tables share.

    `origin` is the moment from which t is counted, `dates` is the format of the dates, and `sheet` names a workbook's
    sheet.
    """

    origin: str | None = None
    dates: str | None = None
    sheet: str | None = None

    @classmethod
    def of(cls, entry: Mapping[str, Any], others: Sequence[str]) -> "FileOptions":
        """Raises ProblemError for a key that is neither one of these nor among `others`."""
        own = ("origin", "dates", "sheet")
        for key in entry:
            if key not in (keys := ("file", *others, *own)):
                hint = suggestion(str(key), keys) or f" The keys are {', '.join(keys)}."
                raise ProblemError(f"there is no key '{key}' beside 'file'.{hint}", origin_of(key))
        return cls(*(None if entry.get(key) is None else str(entry[key]).strip() for key in own))


@dataclass(frozen=True, eq=False)
class Columns:
    """A table by columns: `cells` holds an array for each title, with an entry for each row.

    `units` are as the header has them. `lines` numbers the rows: by the lines of the `sheet`, or else from 1.
    """

    titles: list[str]
    units: list[str]
    cells: list[NDArray[Any]]
    lines: NDArray[np.intp]
    sheet: Sheet | None = None
    decimal: str = "."

    def fault(self, message: str, row: int) -> ProblemError:
        """The error for the row of this index, which cites its line."""
        if self.sheet:
            return self.sheet.fault(message, self.lines[row])
        return ProblemError(f"row {self.lines[row]} of the data: {message}")

    def header_fault(self, message: str) -> ProblemError:
        """The error for a fault in the titles or units, which cites the file."""
        return ProblemError(message, Origin("", self.sheet.file) if self.sheet else None)

    def only(self, rows: Any) -> "Columns":
        return replace(self, cells=[cells[rows] for cells in self.cells], lines=self.lines[rows])

    def is_filled(self, index: int) -> NDArray[np.bool_]:
        """Flags the rows in which this column has a value."""
        cells = self.cells[index]
        is_marked = np.isin(cells, MISSING) if cells.dtype == object else False
        return np.asarray((cells == cells) & ~np.asarray(is_marked))  # NaN and NaT differ from themselves

    def moment_kind(self, index: int) -> str:
        """What `kind_of_moment` says of a column's first cell. A workbook writes a date alone with midnight."""
        cells = self.cells[index]
        first = next((cell for cell in cells if cell not in MISSING), "") if cells.dtype == object else ""
        kind = kind_of_moment(first)
        return "date" if kind == "both" and all(str(cell).endswith("T00:00:00") for cell in cells) else kind

    def numbers(self, index: int) -> Floats:
        """One number a row; NaN stands for a missing one."""
        cells = self.cells[index]
        if cells.dtype.kind not in "iufO":
            raise ProblemError(f"the column {self.titles[index]} holds {cells.dtype}. Give real numbers.")
        numbers = np.full(len(cells), np.nan)
        rows = np.flatnonzero(self.is_filled(index))
        with suppress(TypeError, ValueError):  # all at once, if no cell needs more than Python's own reading
            if not self.sheet or (self.decimal == "." and "_" not in "".join(cells)):
                numbers[rows] = cells[rows].astype(float)
        for row in rows[~np.isfinite(numbers[rows])]:
            cell = str(cells[row]).strip()
            number = number_in(cell, self.decimal) if self.sheet or "," not in cell else None
            if number is None:
                is_mixed = self.sheet and is_value(cell) and not kind_of_moment(cell)
                hint = " The other rows use another decimal mark." if is_mixed else ""
                raise self.fault(f"'{cell[:50]}' is not a number.{hint}", row)
            numbers[row] = number
        return numbers


def columns_below(sheet: Sheet, header: Row) -> Columns:
    """The readings under a header. A row between them may hold units. Rows that do not fit the header are errors."""
    line, titles = header
    start = next((row[0] for row in sheet.head if row[0] > line and count_values(row[1])), None)
    if start is None:
        raise sheet.fault("no row below this header holds a number.", line)
    between = [row for row in sheet.head if line < row[0] < start]
    for number, texts in between:
        if any(cell[:1].isdigit() and "/" not in cell for cell in texts):
            raise sheet.fault("this row stands among the readings, but does not hold numbers as they do.", number)
    between += [row for row in sheet.comments if row[0] == line + 1 and len(row[1]) == len(titles)]
    below = [*(between[0][1] if between else ()), *[""] * len(titles)]
    units = [unit_in(title) or unbracketed(cell) for title, cell in zip(titles, below)]
    lines, cells = sheet.cells_from(start)
    if sheet.separator == " ":
        cells = _with_dates_rejoined(cells, len(titles))
    cells = np.pad(cells, ((0, 0), (0, max(0, len(titles) - cells.shape[1]))), constant_values="")
    for row, column in np.argwhere(cells[:, len(titles) :] != ""):
        if cells[row, len(titles) + column][0].isdigit():
            hint = " If its commas are also decimal marks, save it with ';' between columns." * (sheet.separator == ",")
            count = np.flatnonzero(cells[row] != "")[-1] + 1
            raise sheet.fault(f"this row has {count} cells, and the header has {len(titles)}.{hint}", lines[row])
    if sheet.separator == " " and (is_short := cells[:, len(titles) - 1] == "").any():
        message = "a cell is missing, and between spaces one cannot tell which. Use commas."
        raise sheet.fault(message, lines[is_short.argmax()])
    return Columns(titles, units, list(cells.T[: len(titles)]), lines, sheet, sheet.decimal_mark(lines, cells))


def _with_dates_rejoined(cells: NDArray[Any], count: int) -> NDArray[Any]:
    """Returns the cells, (rows, columns), with a date and the clock time after it joined into one column.

    Spaces between columns also part a date from its time, which leaves more columns than the `count` of titles.
    """
    kinds = [kind_of_moment(cell) for cell in cells[0] if cell]
    for index in range(len(kinds) - 1):
        if len(kinds) > count and kinds[index : index + 2] == ["date", "clock"]:
            cells[:, index] += " " + cells[:, index + 1]
            return np.delete(cells, index + 1, axis=1)
    return cells


def find_header(sheets: Sequence[Sheet], options: FileOptions, score: Callable[[list[str]], int]) -> tuple[Sheet, Row]:
    """The row whose titles have the highest score. Of two such, the upper: the lower may hold units."""
    best = []
    for sheet in chosen_sheets(sheets, options):
        scores = []
        rows = [*sheet.head, *sheet.comments]
        for line, cells in rows:
            try:
                scores.append(score(cells))
            except ProblemError as error:
                if count_values(cells) < 2:
                    raise sheet.fault(error.reason, line) from None
                scores.append(0)
        if not max(scores):  # the last row before the values is then the likeliest, for the message
            first = next((index for index, row in enumerate(sheet.head) if count_values(row[1]) >= 2), 1)
            best.append((0, sheet, sheet.head[max(first - 1, 0)]))
        else:
            best.append((max(scores), sheet, rows[int(np.argmax(scores))]))
    top = [item for item in best if item[0] == max(item[0] for item in best)]
    if len(top) > 1 and top[0][0]:
        raise several_sheets([sheet for _, sheet, _ in top])
    return top[0][1:]


def chosen_sheets(sheets: Sequence[Sheet], options: FileOptions) -> list[Sheet]:
    """The sheet that the options name, or else all."""
    chosen = [sheet for sheet in sheets if options.sheet in (None, sheet.name)]
    if not chosen:
        names = ", ".join(sheet.name for sheet in sheets) or "none, as it is not a workbook"
        raise ProblemError(f"there is no sheet '{options.sheet}'. This file has {names}.", Origin("", sheets[0].file))
    return chosen


def several_sheets(sheets: Sequence[Sheet]) -> ProblemError:
    """The error for a workbook in which more than one sheet could be meant."""
    names = ", ".join(sheet.name for sheet in sheets)
    message = f"several sheets could be meant: {names}. Choose one beside the file, as in sheet: {sheets[0].name}."
    return ProblemError(message, Origin("", sheets[0].file))


def missing_column(columns: Columns, title: str) -> ProblemError:
    """The error for a title that no column has, with the likeliest one that is there."""
    near = likely_title(title, columns.titles)
    hint = f"Did you mean '{near}'?" if near else f"The columns are {listed_titles(columns.titles)}."
    return columns.header_fault(f"there is no column '{title}'. {hint}")


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def titled_arrays(value: Any) -> list[tuple[str, str, Any]]:
    """The title, the unit and the array of each column of a DataFrame, a Dataset or a dict."""
    units = {}
    if hasattr(value, "data_vars"):
        units = {name: variable.attrs.get("units", "") for name, variable in value.variables.items()}
        value = value.to_dataframe()
    if hasattr(value, "reset_index") and hasattr(value, "columns"):
        named = [level for level in value.index.names if level is not None and level not in value.columns]
        frame = value.reset_index(named) if named else value
        items = [(title, frame.iloc[:, index]) for index, title in enumerate(frame.columns)]
        if value.index.names == [None] and value.index.dtype.kind in "mM" and "t" not in frame.columns:
            items.insert(0, ("t", value.index.to_series()))
    elif isinstance(value, Mapping):
        items = list(value.items())
    else:
        raise ProblemError("data is a CSV file, a workbook, a DataFrame, an xarray Dataset or a dict of arrays.")
    return [
        (str(title), f"{array.units:~C}", array.magnitude)
        if hasattr(array, "magnitude")  # a quantity of pint's
        else (str(title), str(units.get(title) or unit_in(str(title))), array)
        for title, array in items
    ]


def columns_of_arrays(items: Sequence[tuple[str, str, Any]], needed: Sequence[int]) -> Columns:
    """The `needed` arrays broadcast against each other. Any other column is empty.

    `items` are (title, unit, array), as `titled_arrays` gives them, and `needed` indexes them.
    """
    arrays = {index: _as_cells(items[index][0], items[index][2]) for index in needed}
    try:
        flat = dict(zip(arrays, (array.flatten() for array in np.broadcast_arrays(*arrays.values()))))
    except ValueError:
        shapes = ", ".join(f"{items[index][0]} {array.shape}" for index, array in arrays.items())
        raise ProblemError(f"the columns of the data differ in length: {shapes}.") from None
    count = len(flat[needed[0]])
    cells = [flat.get(index, np.broadcast_to(np.nan, count)) for index in range(len(items))]
    return Columns([item[0] for item in items], [item[1] for item in items], cells, np.arange(count) + 1)


def _as_cells(title: str, values: Any) -> NDArray[Any]:
    """An array of numbers or of durations, or else of objects, in which a date is text and a missing cell is empty."""
    if hasattr(values, "isna") and values.dtype.kind != "m":
        values = values.astype(object).where(~values.isna(), np.nan) if values.isna().any() else values
    try:
        array = np.ma.filled(values.astype(float), np.nan) if np.ma.isMaskedArray(values) else np.asarray(values)
    except ValueError:
        raise ProblemError(f"the column {title} of the data is not an array of numbers.") from None
    if array.dtype.kind == "M":
        return np.where(np.isnat(array), "", np.datetime_as_string(array, "us")).astype(object)
    if array.dtype.kind not in "OU":
        return array
    if array.size and all(hasattr(cell, "total_seconds") for cell in array.flat):
        return array.astype("timedelta64[us]")
    return np.asarray(np.frompyfunc(_as_cell, 1, 1)(array), object)


def _as_cell(cell: Any) -> Any:
    """One cell with a date as ISO text, None as empty text, and text without spaces around it."""
    if hasattr(cell, "isoformat"):
        return cell.isoformat()
    return "" if cell is None else cell.strip() if isinstance(cell, str) else cell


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


def unit_of(columns: Columns, index: int, expected: Unit | None, is_named_in_full: bool) -> Unit | None:
    """The unit of a column. What is not one is an error, unless the user has typed it as part of the title.

    `expected` is the unit of the name that the column stands for, if known. It decides whether C and F are degrees.
    `is_named_in_full` says that the user gave the whole title. The result is None if there is no unit.
    """
    text = columns.units[index]
    if text in ("", "-"):
        return None
    if text in ("C", "F") and (expected is None or expected.dimension == TEMPERATURE):  # not coulombs or farads
        return read_unit("deg" + text)
    for spelling in (text, text.lower()) if text.isalpha() and len(text) > 2 else (text,):  # as in 'Hours'
        with suppress(ProblemError):
            return read_unit(spelling)
    is_in_title = text in columns.titles[index]
    if is_in_title and is_named_in_full:
        return None
    way_out = "give the whole title under 'columns'" if is_in_title else "remove it"
    raise columns.header_fault(
        f"in the column '{columns.titles[index]}', '{text}' is not among the known units. Write it as in mm, degC or "
        f"W/(m^2*K), or {way_out} to take the numbers as they stand."
    )

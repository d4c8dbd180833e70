"""Titled columns of cells, their numbers and their units, and how they are found below the header of a file.

A `Sheet` is the text of a CSV file or of one sheet of a workbook, and a `Row` is a line's number with its cells.
Readings are the measured values below the header. A moment is a date, a clock time or both.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pdsl.language.dates import kind_of_moment
from pdsl.language.errors import Origin, ProblemError, suggestion
from pdsl.language.headers import likely_title, listed_titles, unbracketed, unit_in
from pdsl.language.readings import Floats
from pdsl.language.sheet import Row, Sheet, count_values, is_value, number_in
from pdsl.language.text import origin_of
from pdsl.language.units import TEMPERATURE, Unit, read_unit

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
            count = np.flatnonzero(cells[row] != "")[-1] + 1
            message = f"this row has {count} cells, and the header has {len(titles)}."
            raise sheet.fault(message + sheet.hint_on_commas, lines[row])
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

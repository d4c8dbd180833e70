"""The layout of a CSV file or a spreadsheet: its separator, the rows above the readings, and the decimal mark.

Readings are the rows of measurements. A value is a cell that holds a number, a date or a time. `Sheet.head` holds
the first rows, from which the layout is judged.
"""

import csv
import datetime
import io
import math
import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pdsl.language import limits
from pdsl.language.dates import MOMENT
from pdsl.language.errors import Origin, ProblemError
from pdsl.language.inputs import note_read
from pdsl.language.text import DASHES, PLAIN_SPACES, read_text

Row = tuple[int, list[str]]  # the line's number, and its cells

PLAIN_SIGNS = PLAIN_SPACES | str.maketrans(dict.fromkeys(DASHES, "-") | {"’": "'"})
_SEPARATORS = ("\t", ";", "|", ",", " ")
_HEAD_LINES = 200  # that decide the layout: more than any preamble
_HEADER_CHARACTERS = 10_000  # of a comment that may hold the columns' names
# A spreadsheet's error cells, such as #DIV/0!, #NV and ####, also start with '#'. They are faulty readings.
_COMMENT = re.compile(r"\s*#(?!(?:[A-Z/0¡¿]+[!?]?|#+)[,;|\s]+[-+]?[.,]?[0-9])")


def _pattern(decimal: str, grouping: str) -> re.Pattern[str]:
    """Returns the pattern of a number with this decimal mark, whose thousands may be parted by `grouping`."""
    whole = rf"[0-9]+|[1-9][0-9]{{0,2}}([{grouping} '])[0-9]{{3}}(\2[0-9]{{3}})*"
    return re.compile(rf"[-+]?(?=[{decimal}]?[0-9])({whole})?([{decimal}][0-9]*)?([eEdD][-+]?[0-9]+)?")


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_TO_PYTHON = {".": str.maketrans("dD", "ee", ", '"), ",": str.maketrans("dD,", "ee.", ". '")}


def number_in(cell: str, decimal: str) -> float | None:
    """The finite number that a cell spells with this decimal mark, if any."""
    if not _PATTERNS[decimal].fullmatch(cell):
        return None
    return number if math.isfinite(number := float(cell.translate(_TO_PYTHON[decimal]))) else None


def is_value(cell: str) -> bool:
    """Whether a cell is a number with either decimal mark, a date or a time."""
    return any(pattern.fullmatch(cell) for pattern in (*_PATTERNS.values(), MOMENT))


def count_values(cells: Iterable[str]) -> int:
    return sum(map(is_value, cells))


@dataclass(frozen=True)
class Sheet:
    """The lines of a CSV file, or of one sheet of a workbook, which has a `name`."""

    file: str
    lines: list[str]
    separator: str
    name: str = ""

    @cached_property
    def head(self) -> list[Row]:
        """The first rows, without empty ones and comments."""
        return _head(self.lines, self.separator, self.file)

    @cached_property
    def comments(self) -> list[Row]:
        """The comments above the numbers, where numpy and gnuplot put the names."""
        end = next((line for line, cells in self.head if count_values(cells) >= 2), self.head[-1][0])
        texts = [line.lstrip("# ")[:_HEADER_CHARACTERS] * bool(_COMMENT.match(line)) for line in self.lines[:end]]
        closed = [text.replace('"', "") if text.count('"') % 2 else text for text in texts]
        return _head(closed, self.separator, self.file)

    @property
    def hint_on_commas(self) -> str:
        """A sentence, after a space, for a row with too many cells. Empty unless commas separate the columns."""
        return " If its commas are also decimal marks, save it with ';' between columns." * (self.separator == ",")

    def fault(self, message: str, line: int) -> ProblemError:
        """The error that cites this line, counted from 1, and quotes it unless the file is a workbook."""
        return ProblemError(message, Origin("" if self.name else self.lines[line - 1].strip(), self.file, int(line)))

    def first_line_of_values(self) -> int:
        """Where the readings start, in a file whose header is not known."""
        rows = self.head
        numeric = [index for index, (_, cells) in enumerate(rows) if count_values(cells) >= 2]
        if not numeric:
            message = "no row holds two numbers, separated by ',', ';', tabs or spaces."
            raise ProblemError(message, Origin("", self.file))
        # A row that starts with a word, as 'Started,2026-03-05,12:00' does, is a title.
        start = next((index for index in numeric if is_value(next(filter(None, rows[index][1])))), numeric[0])
        while start and count_values(rows[start - 1][1]) and _is_alike(rows[start - 1][1], rows[start][1]):
            start -= 1
        return rows[start][0]

    def cells_from(self, start: int) -> tuple[NDArray[np.intp], NDArray[Any]]:
        """The numbers of the lines from `start` on that hold something, and their cells as (rows, columns) of text."""
        import pandas

        lines = _uncommented(self.lines[start - 1 :], self.separator)
        width = max(len(line.split()) if self.separator == " " else line.count(self.separator) + 1 for line in lines)
        if width * len(lines) > limits.CELLS:
            raise ProblemError(f"this file passes the limit of {limits.CELLS:,} cells.", Origin("", self.file))
        try:
            frame = pandas.read_csv(
                io.StringIO("\n".join(lines)),
                sep=self.separator,
                names=range(width),
                dtype=object,
                na_filter=False,
                skip_blank_lines=False,
                skipinitialspace=True,
            )
        except ValueError as error:
            raise ProblemError(f"this cannot be read as CSV ({error}).", Origin("", self.file)) from None
        cells = frame.to_numpy()
        numbers = start + np.arange(len(cells))
        if any(line.count('"') % 2 for line in lines):  # a quoted note may run over several lines
            breaks = np.array(["".join(row).count("\n") for row in cells])
            numbers += np.cumsum(breaks) - breaks
        cells = np.frompyfunc(str.strip, 1, 1)(cells)
        is_filled = (cells != "").any(axis=1)
        return numbers[is_filled], cells[is_filled]

    def decimal_mark(self, lines: NDArray[np.intp], cells: NDArray[Any]) -> str:
        """The mark that the first unambiguous cell shows. Raises ProblemError if it matters and no cell shows it."""
        doubtful = None
        for place, cell in enumerate(cells.flat):
            if "." not in cell and "," not in cell:
                continue
            with_point = number_in(cell, ".")
            with_comma = number_in(cell, ",")
            if (with_point is None) != (with_comma is None):
                return "," if with_point is None else "."
            if with_point != with_comma and ("," in cell or self.separator == ";"):
                doubtful = doubtful or (cell, lines[place // cells.shape[1]])
        if doubtful:
            raise self.fault(
                f"in '{doubtful[0]}' the mark could be a decimal mark or could separate thousands. "
                "Save the file without thousands separators, or with one more decimal.",
                doubtful[1],
            )
        return "."


def read_sheets(path: Path, limit: int) -> list[Sheet]:
    """The one sheet of a CSV file, or those of a workbook that hold something.

    `limit` is the largest size of the file, in bytes. The separator is the one that cuts the first lines best.
    """
    if path.suffix.lower() in (".xls", ".ods", ".numbers"):
        raise ProblemError(f"cannot read '{path}'. Save it as .xlsx or .csv.")
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        sheets = _workbook(path, limit)
    else:
        lines = read_text(path, limit).translate(PLAIN_SIGNS).rstrip("\x1a").replace("\0", "\ufffd").split("\n")
        separator = max(_SEPARATORS, key=lambda mark: _fit(_head(lines, mark, str(path))))
        sheets = [Sheet(str(path), lines, separator)]
    if not (filled := [sheet for sheet in sheets if sheet.head]):
        raise ProblemError("this file is empty.", Origin("", str(path)))
    return filled


def _workbook(path: Path, limit: int) -> list[Sheet]:
    """Each sheet as the lines of a CSV file, so that all that follows is the same for both."""
    import pandas

    try:
        if path.stat().st_size > limit:
            raise ValueError(f"it is larger than the limit of {limit // 1_000_000} MB")
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions, which hold no readings
            frames = pandas.read_excel(path, None, header=None, dtype=object, na_filter=False, engine="openpyxl")
    except Exception as error:  # a damaged archive raises whatever zipfile, XML and openpyxl do
        raise ProblemError(f"cannot read '{path}': {getattr(error, 'strerror', None) or error}.") from None
    note_read(path)
    return [
        Sheet(str(path), ["\t".join(map(_as_typed, row)) for row in frame.to_numpy()], "\t", str(name))
        for name, frame in frames.items()
    ]


def _as_typed(cell: Any) -> str:
    """A workbook's cell as text that can be read in only one way."""
    if isinstance(cell, float):
        return f"{cell:.17e}" if math.isfinite(cell) else ""
    if isinstance(cell, datetime.timedelta):
        minutes, seconds = divmod(cell.total_seconds(), 60)
        return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:09.6f}"
    if isinstance(cell, datetime.date | datetime.time):
        return cell.isoformat()
    return " ".join(str(cell).translate(PLAIN_SIGNS).replace('"', "").split())


def _uncommented(lines: list[str], separator: str) -> list[str]:
    """The lines with each comment made empty, so that their numbers stay the same."""
    lines = ["" if "#" in line and _COMMENT.match(line) else line for line in lines]
    return [line.strip() for line in lines] if separator == " " else lines


def _head(lines: list[str], separator: str, file: str) -> list[Row]:
    """The first rows that hold something, cut at a separator. Unlike the readings, they may differ in length."""
    texts = (_uncommented([line], separator)[0] + "\n" for line in lines)
    reader = csv.reader(texts, delimiter=separator, skipinitialspace=True)
    rows: list[Row] = []
    last_line = 0
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                rows.append((last_line + 1, [cell.strip() for cell in cells]))
            last_line = reader.line_num
            if len(rows) == _HEAD_LINES:
                break
    except csv.Error as error:
        raise ProblemError(f"this cannot be read as CSV ({error}).", Origin("", file)) from None
    return rows


def _is_alike(cells: list[str], numeric: list[str]) -> bool:
    """Whether a row with one number is a damaged reading, which must be reported, rather than a title."""
    first = next(index for index, cell in enumerate(numeric) if is_value(cell))
    return len(cells) == len(numeric) or is_value("".join(cells[first : first + 1]))


def _fit(rows: list[Row]) -> tuple[int, bool, int]:
    """How well a separator cuts the lines, by three measures in turn.

    They are the rows made only of values, whether a row of titles is as long as the last row, and the rows with two
    or more values.
    """
    counts = [(count_values(cells), sum(map(bool, cells))) for _, cells in rows]
    last_values, last_filled = counts[-1] if counts else (0, 0)
    has_titles = last_values >= 1 and last_filled >= 2 and (0, last_filled) in counts
    return (
        sum(values == filled >= 2 for values, filled in counts),
        has_titles,
        sum(values >= 2 for values, _ in counts),
    )

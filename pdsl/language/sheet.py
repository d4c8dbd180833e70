"""Reads columns of numbers from CSV as people save it. Where a file could mean two things, it says so."""

import csv
import math
import re
from dataclasses import dataclass, replace
from pathlib import Path

from pdsl.language import limits
from pdsl.language.errors import Origin, ProblemError
from pdsl.language.text import DASHES, PLAIN_SPACES, read_text

Row = tuple[int, list[str]]  # the line's number, and its cells

_SEPARATORS = ("\t", ";", "|", ",", " ")
_SIGNS = str.maketrans(dict.fromkeys(DASHES, "-") | {"’": "'"})
_SAMPLE_LINES = 200  # that decide the separator: more than any preamble
_HEADER_CHARACTERS = 10_000  # of a comment that may hold the columns' names
_MISSING = ("", "nan", "NaN", "NA")  # as spreadsheets, numpy, MATLAB and R write a missing value
# A spreadsheet's error cells, such as #DIV/0!, #NV and ####, also start with '#'. They are faulty readings.
_COMMENT = re.compile(r"\s*#(?!(?:[A-Z/0¡¿]+[!?]?|#+)[,;|\s]+[-+]?[.,]?[0-9])")


def _pattern(decimal: str, grouping: str) -> re.Pattern[str]:
    whole = rf"[0-9]+|[1-9][0-9]{{0,2}}([{grouping} '])[0-9]{{3}}(\2[0-9]{{3}})*"
    return re.compile(rf"[-+]?(?=[{decimal}]?[0-9])({whole})?([{decimal}][0-9]*)?([eEdD][-+]?[0-9]+)?")


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_TO_PYTHON = {".": str.maketrans("dD", "ee", ", '"), ",": str.maketrans("dD,", "ee.", ". '")}


@dataclass(frozen=True)
class Sheet:
    """`headings` are the rows above the numbers: titles, names, units. Empty rows and `#` comments are left out."""

    file: str
    headings: list[Row]
    rows: list[Row]
    separator: str
    decimal: str
    comments: list[Row]  # those above the numbers, where numpy and gnuplot put the names

    def fault(self, message: str, row: Row) -> ProblemError:
        return ProblemError(message, Origin(self.separator.join(row[1]), self.file, row[0]))

    def filled_columns(self) -> list[int]:
        return sorted({index for _, cells in self.rows for index, cell in enumerate(cells) if cell})

    def holds_numbers(self, index: int) -> bool:
        return any(_numbers_in(cells[index : index + 1]) for _, cells in self.rows)

    def column(self, index: int) -> list[float]:
        """One number a row; NaN stands for a missing one."""
        numbers = []
        for row in self.rows:
            cell = row[1][index] if index < len(row[1]) else ""
            if (number := math.nan if cell in _MISSING else _number(cell, self.decimal)) is None:
                mixed = " The other rows use another decimal mark." if _is_number(cell) else ""
                raise self.fault(f"'{cell[:50]}' is not a number.{mixed}", row)
            numbers.append(number)
        return numbers


def read_sheet(path: Path, limit: int = limits.TABLE_BYTES) -> Sheet:
    """Finds the separator, the first row of numbers and the decimal mark of a CSV file."""
    text = read_text(path, limit).translate(PLAIN_SPACES).translate(_SIGNS)
    lines = ["" if _COMMENT.match(line) else line for line in text.rstrip("\x1a").split("\n")]
    sample = [line for line in lines if line.strip()][:_SAMPLE_LINES]
    try:
        separator = max(_SEPARATORS, key=lambda mark: _fit(_split(sample, mark)))
        rows = _split(lines, separator)
    except csv.Error as error:
        raise ProblemError(f"this cannot be read as CSV ({error}).", Origin("", str(path))) from None
    start = next((index for index, (_, cells) in enumerate(rows) if _numbers_in(cells) >= 2), None)
    if start is None:
        raise ProblemError("no row holds two numbers, separated by ',', ';', tabs or spaces.", Origin("", str(path)))
    while start and _numbers_in(rows[start - 1][1]) and _is_alike(rows[start - 1][1], rows[start][1]):
        start -= 1
    above = text.split("\n", rows[start][0])[: rows[start][0] - 1]
    comments = [
        line.lstrip("# ").replace('"', "")[:_HEADER_CHARACTERS] if _COMMENT.match(line) else "" for line in above
    ]
    sheet = Sheet(str(path), rows[:start], rows[start:], separator, ".", _split(comments, separator))
    return replace(sheet, decimal=_decimal_mark(sheet))


def _split(lines: list[str], separator: str) -> list[Row]:
    lines = [line.strip() for line in lines] if separator == " " else lines
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    return [row for row in rows if any(row[1])]


def _number(cell: str, decimal: str) -> float | None:
    if not _PATTERNS[decimal].fullmatch(cell):
        return None
    return number if math.isfinite(number := float(cell.translate(_TO_PYTHON[decimal]))) else None


def _is_number(cell: str) -> bool:
    return any(pattern.fullmatch(cell) for pattern in _PATTERNS.values())


def _numbers_in(cells: list[str]) -> int:
    return sum(map(_is_number, cells))


def _is_alike(cells: list[str], numeric: list[str]) -> bool:
    """Whether a row with one number is a damaged reading, which must be reported, rather than a title."""
    first = next(index for index, cell in enumerate(numeric) if _is_number(cell))
    return len(cells) == len(numeric) or _is_number("".join(cells[first : first + 1]))


def _fit(rows: list[Row]) -> tuple[int, int]:
    """How well a separator cuts the lines: the rows made only of numbers, then those with two or more."""
    numeric = [cells for _, cells in rows if _numbers_in(cells) >= 2]
    return sum(_numbers_in(cells) == sum(map(bool, cells)) for cells in numeric), len(numeric)


def _decimal_mark(sheet: Sheet) -> str:
    """The mark that the first unambiguous cell shows. Raises ProblemError if it matters and no cell shows it."""
    doubtful = None
    for row in sheet.rows:
        for cell in row[1]:
            with_point = _number(cell, ".")
            with_comma = _number(cell, ",")
            if (with_point is None) != (with_comma is None):
                return "," if with_point is None else "."
            if with_point != with_comma and ("," in cell or sheet.separator == ";"):
                doubtful = doubtful or (cell, row)
    if doubtful:
        cell, row = doubtful
        raise sheet.fault(
            f"in '{cell}' the mark could be a decimal mark or could separate thousands. "
            "Save the file without thousands separators, or with one more decimal.",
            row,
        )
    return "."

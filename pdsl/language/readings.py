"""Measurements, from a CSV file, a DataFrame, a Dataset or a dict of arrays."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pdsl.language import limits
from pdsl.language.errors import Origin, ProblemError, suggestion
from pdsl.language.sheet import Row, Sheet, read_sheet

Floats = NDArray[np.float64]

_UNIT = re.compile(r"\s*(\(.*\)|\[.*\]|\s(in|/)\s.*)\s*$")


@dataclass(frozen=True, eq=False)
class Readings:
    """Columns under the problem's own names, with NaN for an empty cell. `lines` numbers the rows for messages."""

    columns: Mapping[str, Floats]
    lines: NDArray[np.intp]
    file: str | None = None
    unused: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for values in self.columns.values():
            values.flags.writeable = False

    def __repr__(self) -> str:
        return f"<{len(self.lines):,} rows of {', '.join(self.columns)}>"

    def fault(self, message: str, row: int) -> ProblemError:
        if self.file is None:
            return ProblemError(f"row {self.lines[row]} of the data: {message}")
        return ProblemError(message, Origin("", self.file, int(self.lines[row])))


def read_data(value: Any, names: Sequence[str], folder: Path | None) -> Readings:
    """`names` are those that a column may have."""
    if isinstance(value, Readings):
        return value
    if isinstance(value, str | os.PathLike):
        return _from_sheet(read_sheet((folder or Path()) / value, limits.DATA_BYTES), names)
    if hasattr(value, "data_vars"):
        value = value.to_dataframe()
    if hasattr(value, "reset_index") and hasattr(value, "columns"):
        named = [level for level in value.index.names if level is not None and level not in value.columns]
        frame = value.reset_index(named) if named else value
        return _from_arrays([(title, frame.iloc[:, index]) for index, title in enumerate(frame.columns)], names)
    if not isinstance(value, Mapping):
        raise ProblemError("data is a CSV file, a DataFrame, an xarray Dataset or a dict of arrays.")
    return _from_arrays(list(value.items()), names)


def _matched(titles: Sequence[str], names: Sequence[str]) -> dict[str, int]:
    """The column of each name. An exact title comes first, then one with a unit, then one in another letter case."""
    bare = ["".join(_UNIT.sub("", title).split()) for title in titles]
    found: dict[str, int] = {}
    for spellings, fold in (([title.strip() for title in titles], str), (bare, str), (bare, str.casefold)):
        before = dict(found)
        for index, spelling in enumerate(spellings):
            fitting = [name for name in names if fold(name) == fold(spelling)] * (index not in before.values())
            if not fitting or (fold is not str and set(fitting) <= set(before)):
                continue
            if len(fitting) > 1:
                raise ProblemError(f"the column '{titles[index]}' could be {' or '.join(fitting)}. Name it exactly.")
            if (other := found.setdefault(fitting[0], index)) != index:
                raise ProblemError(
                    f"the columns '{titles[other]}' and '{titles[index]}' both read as {fitting[0]}. Rename one; "
                    "repeated readings go in rows of their own."
                )
    twins = [name for name in found if sum(other.casefold() == name.casefold() for other in names) > 1]
    if twins and (recased := [titles[index] for name, index in found.items() if bare[index] != name]):
        raise ProblemError(
            f"'{recased[0]}' is not in the problem's letter case, so '{titles[found[twins[0]]]}' could be "
            f"{twins[0]} or {twins[0].swapcase()}. Write the names as the problem does."
        )
    return dict(sorted(found.items(), key=lambda item: item[1]))


def _from_sheet(sheet: Sheet, names: Sequence[str]) -> Readings:
    """The columns of a CSV file that its header names. Rows that do not fit the header are errors."""
    header, found = _header(sheet, names)
    titles = header[1]
    for row in sheet.headings:
        if row[0] > header[0] and any(cell[:1].isdigit() and "/" not in cell for cell in row[1]):
            raise sheet.fault("this row stands among the readings, but does not hold numbers as they do.", row)
    for row in sheet.rows:
        if len(row[1]) > len(titles) and any(cell[:1].isdigit() for cell in row[1][len(titles) :]):
            hint = " If its commas are also decimal marks, save it with ';' between columns." * (sheet.separator == ",")
            raise sheet.fault(f"this row has {len(row[1])} cells, and the header has {len(titles)}.{hint}", row)
        if sheet.separator == " " and len(row[1]) < len(titles):
            raise sheet.fault("a cell is missing, and between spaces one cannot tell which. Use commas.", row)
    columns = {name: np.array(sheet.column(index)) for name, index in found.items()}
    unused = tuple(title for index, title in enumerate(titles) if title and index not in found.values())
    return Readings(columns, np.array([line for line, _ in sheet.rows]), sheet.file, unused)


def _header(sheet: Sheet, names: Sequence[str]) -> tuple[Row, dict[str, int]]:
    """The row above the numbers that names the most columns. Of two such, the upper: the lower may hold units."""
    best: tuple[Row, dict[str, int]] | None = None
    for row in [*sheet.headings, *sheet.comments]:
        try:
            found = _matched(row[1], names)
        except ProblemError as error:
            raise sheet.fault(error.reason, row) from None
        if len(found) > (len(best[1]) if best else 0):
            best = row, found
    if best is None:
        row = sheet.headings[-1] if sheet.headings else sheet.rows[0]
        hints = "".join(suggestion(title, names) for title in row[1][:20])
        raise sheet.fault(f"no header above the numbers names the columns after {', '.join(names)}.{hints}", row)
    return best


def _from_arrays(items: Sequence[tuple[Any, Any]], names: Sequence[str]) -> Readings:
    """The arrays that are titled with the problem's names, broadcast against each other."""
    titles = [str(title) for title, _ in items]
    found = _matched(titles, names)
    if not found:
        raise ProblemError(f"no column of the data is named after any of {', '.join(names)}.")
    arrays = {name: _numbers(name, items[index][1]) for name, index in found.items()}
    try:
        columns = [array.flatten() for array in np.broadcast_arrays(*arrays.values())]
    except ValueError:
        shapes = ", ".join(f"{name} {array.shape}" for name, array in arrays.items())
        raise ProblemError(f"the columns of the data differ in length: {shapes}.") from None
    unused = tuple(title for index, title in enumerate(titles) if index not in found.values())
    readings = Readings(dict(zip(arrays, columns)), np.arange(len(columns[0])) + 1, None, unused)
    for name, values in readings.columns.items():
        if np.isinf(values).any():
            raise readings.fault(f"{name} is not a finite number.", int(np.isinf(values).argmax()))
    return readings


def _numbers(name: str, values: Any) -> Floats:
    """One column as floats, with NaN for what is missing, masked or blank."""
    if hasattr(values, "isna") and values.dtype.kind not in "mM":
        values = values.to_numpy(na_value=np.nan) if values.isna().any() else values.to_numpy()
    try:
        array = np.ma.filled(values.astype(float), np.nan) if np.ma.isMaskedArray(values) else np.asarray(values)
    except ValueError:
        raise ProblemError(f"the column {name} of the data is not an array of numbers.") from None
    if array.dtype.kind in "iuf":
        return array.astype(float)
    if array.dtype.kind not in "OU":
        raise ProblemError(f"the column {name} holds {array.dtype}. Give real numbers, in the problem's units.")
    numbers = np.empty(array.size)
    for row, cell in enumerate(array.flat):
        try:
            numbers[row] = np.nan if cell is None or (isinstance(cell, str) and not cell.strip()) else float(cell)
        except (TypeError, ValueError):
            raise ProblemError(f"row {row + 1} of the data: '{cell}' under {name} is not a number.") from None
    return numbers.reshape(array.shape)

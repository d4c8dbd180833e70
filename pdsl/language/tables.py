"""Measured curves, from a CSV file or from the lists of a canonical source."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pdsl.language.errors import ProblemError
from pdsl.language.sheet import Sheet, read_sheet

Curve = dict[str, list[float]]


def read_table(path: Path, name: str) -> Curve:
    """The two columns of a CSV file, as the table of this name."""
    sheet = read_sheet(path)
    columns = sheet.filled_columns()
    while not sheet.holds_numbers(columns[-1]):  # notes beside the readings
        columns.pop()
    if len(columns) == 3 and _is_row_index(sheet, columns[0]):
        columns = columns[1:]
    if len(columns) != 2:
        row = next(row for row in sheet.rows if any(row[1][columns[2] :]))
        hint = " If its commas are also decimal marks, save it with ';' between columns." * (sheet.separator == ",")
        raise sheet.fault(
            f"a table has two columns, the argument and the value, but this has {len(columns)}.{hint}", row
        )
    for heading in sheet.headings:
        titles = [(heading[1][index : index + 1] or [""])[0].replace("(", " ").replace("[", " ") for index in columns]
        if titles[1] and [title.split()[:1] == [name] for title in titles] == [True, False]:
            columns.reverse()  # the header says that the value comes first
            break
    points, values = map(sheet.column, columns)
    return _curve(points, values, lambda message, index: sheet.fault(message, sheet.rows[index]))


def inline_table(table: Any) -> Curve:
    """A table that is given by its lists."""
    try:
        if not isinstance(table, Mapping) or set(table) != {"points", "values"} or str in map(type, table.values()):
            raise TypeError
        points, values = ([float(item) for item in table[key]] for key in ("points", "values"))
    except (TypeError, ValueError, OverflowError):
        raise ProblemError("a table is a CSV file, or {points: [...], values: [...]} with numbers.") from None
    if not points or len(points) != len(values):
        raise ProblemError(f"this table has {len(points)} points and {len(values)} values.")
    return _curve(points, values, lambda message, index: ProblemError(f"entry {index + 1} of this table: {message}"))


def _is_row_index(sheet: Sheet, column: int) -> bool:
    """Whether this is the unnamed count that pandas and R put before each row."""
    if not sheet.headings or any(sheet.headings[-1][1][column : column + 1]):
        return False
    counts = sheet.column(column)
    return counts == [counts[0] + step for step in range(len(counts))] and counts[0] in (0, 1)


def _curve(points: list[float], values: list[float], fault: Callable[[str, int], ProblemError]) -> Curve:
    """The points in rising order, without repeated rows. `fault` makes the error for the row of an index."""
    rising = points[-1] >= points[0]
    kept: list[tuple[float, float]] = []
    for index, (point, value) in enumerate(zip(points, values)):
        if not math.isfinite(point) or not math.isfinite(value):
            raise fault("a number is missing. Fill it in, or remove the row.", index)
        if kept and kept[-1] == (point, value):
            continue
        if kept and point == kept[-1][0]:
            raise fault(f"{point:g} has two values. For a step, move one of the points slightly.", index)
        if kept and (point > kept[-1][0]) != rising:
            raise fault(
                f"the first column is the argument and must rise or fall steadily, but {point:g} follows "
                f"{kept[-1][0]:g}. Sort the rows, or swap the columns.",
                index,
            )
        kept.append((point, value))
    if len(kept) < 2:
        raise fault("a table needs at least two points.", 0)
    kept.sort()
    return {"points": [point for point, _ in kept], "values": [value for _, value in kept]}

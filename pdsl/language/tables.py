"""Tables of one, two or three arguments: from columns of a file, from NetCDF, or from arrays.

In a canonical source, a table has its rising `points` and its `values`. With several arguments, `points` holds a list
for each, `values` is nested in that order, and `arguments` may name them. `start` is the date that 0 stands for,
and `unconverted` names the units of its header that were taken as they stand.

A canonical source is a problem's keys as plain JSON. `Columns` holds a file's cells, with a title and a unit for
each column. The `system` is the coherent system of units in which the problem counts all its numbers. `fault` makes
the error for a message and the index of a row.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pdsl.language import limits
from pdsl.language.array_columns import columns_of_arrays, titled_arrays
from pdsl.language.columns import (
    Columns,
    FileOptions,
    chosen_sheets,
    columns_below,
    find_header,
    is_path,
    missing_column,
    several_sheets,
    unit_of,
)
from pdsl.language.dates import Fault
from pdsl.language.errors import ProblemError
from pdsl.language.headers import bare, find_title, unbracketed, unit_in
from pdsl.language.inputs import note_read
from pdsl.language.readings import Floats
from pdsl.language.sheet import Sheet, is_value, read_sheets
from pdsl.language.time_columns import holds_times, refuse_date_options, times_of
from pdsl.language.units import DIMENSIONLESS, Unit, UnitSystem, is_same_dimension, is_unit

TableEntry = dict[str, Any]

_NETCDF = (".nc", ".nc4", ".netcdf")
_NOTES = ("start", "unconverted")
_FORMS = "a table is a CSV file, {file: ..., columns: [...]}, or {points: [...], values: [...]} with numbers."


def read_table(
    value: Any, name: str, folder: Path | None = None, system: UnitSystem | None = None, order: Sequence[str] = ()
) -> TableEntry:
    """The table of this name in its canonical form. `order` lists the problem's coordinates and fields.

    `value` is its entry under the key `tables`, and a file's path is relative to `folder`.
    """
    if isinstance(value, Mapping) and "file" not in value and not hasattr(value, "dims"):
        return _inline(value)
    entry = value if isinstance(value, Mapping) and not hasattr(value, "dims") else {"file": value}
    options = FileOptions.of(entry, ("columns",))
    wanted = _wanted_titles(entry.get("columns"))
    source = entry["file"]
    if is_path(source) and Path(source).suffix.lower() in _NETCDF:
        source = _netcdf((folder or Path()) / source)
    if hasattr(source, "dims"):
        source, wanted = _one_variable(source, name, wanted, order)
    if is_path(source):
        sheets = read_sheets((folder or Path()) / source, limits.TABLE_BYTES)
        if not wanted:
            columns = _two_columns(chosen_sheets(sheets, options), name, order if system else None)
            return _from_columns(columns, [0, 1], name, options, system, ())
        columns = columns_below(*find_header(sheets, options, lambda titles: len(_found(wanted, titles))))
    elif wanted:
        items = titled_arrays(source)
        columns = columns_of_arrays(items, _found(wanted, [item[0] for item in items]) or [0])
    else:
        raise ProblemError(_FORMS)
    if absent := [title for title in wanted if find_title(title, columns.titles) is None]:
        raise missing_column(columns, absent[0])
    return _from_columns(columns, _found(wanted, columns.titles), name, options, system, wanted)


def notes_on_tables(source: Mapping[str, Any]) -> list[str]:
    """What a summary should say about how the tables of a canonical source were understood."""
    return [
        f"the table {name} was taken as it stands, not converted from {table['unconverted']}."
        for name, table in source.get("tables", {}).items()
        if "unconverted" in table
    ]


def _wanted_titles(entry: Any) -> list[str]:
    """Returns the titles under a table's key `columns`, the arguments first and the value last, or none without it."""
    if entry is None:
        return []
    titles = [str(title) for title in entry] if isinstance(entry, list | tuple) else []
    if not 2 <= len(set(titles)) == len(titles) <= limits.FUNCTION_ARGUMENTS + 1:
        raise ProblemError("a table's 'columns' lists one to three arguments and then the value, as in [time, T5cm].")
    return titles


def _found(wanted: Sequence[str], titles: Sequence[str]) -> list[int]:
    """The indices of the columns that have the wanted titles. One that is absent is left out."""
    return [index for title in wanted if (index := find_title(title, titles)) is not None]


def _netcdf(path: Path) -> Any:
    """Loads a NetCDF file as an xarray Dataset, and records it among the problem's inputs."""
    import xarray

    try:
        dataset = xarray.load_dataset(path)
    except (OSError, ValueError) as error:
        raise ProblemError(f"cannot read '{path}' as NetCDF: {getattr(error, 'strerror', 'it is not one')}.") from None
    note_read(path)
    return dataset


def _one_variable(source: Any, name: str, wanted: list[str], order: Sequence[str]) -> tuple[Any, list[str]]:
    """A Dataset of the table's variable alone, and the titles of its arguments and its value."""
    dataset = source if hasattr(source, "data_vars") else source.to_dataset(name=source.name or name)
    names = list(dataset.data_vars)
    variable = wanted[-1] if wanted else names[0] if len(names) == 1 else name
    if variable not in names:
        raise ProblemError(f"the variables are {', '.join(map(str, names))}. End 'columns' with the table's own.")
    dataset = dataset[[variable]].squeeze(drop=True)
    axes = [str(axis) for axis in dataset[variable].dims]
    if absent := [axis for axis in axes if axis not in dataset.coords]:
        raise ProblemError(f"the dimension {absent[0]} of {variable} has no coordinate values.")
    if not wanted and (len(axes) == 1 or set(axes) <= set(order)):
        wanted = _wanted_titles([*(axes if len(axes) == 1 else sorted(axes, key=order.index)), variable])
    if sorted(wanted[:-1]) != sorted(axes):
        example = ", ".join([*axes, str(variable)])
        raise ProblemError(f"list the arguments in the order of the table's calls, as in columns: [{example}].")
    return dataset, wanted


def _two_columns(sheets: Sequence[Sheet], name: str, others: Sequence[str] | None) -> Columns:
    """The argument and the value, in a file that holds no other numbers and need have no header.

    `others` are the problem's coordinates and fields, or None if it has no units, so that the header's do not matter.
    """
    if len(sheets) > 1:
        raise several_sheets(sheets)
    (sheet,) = sheets
    start = sheet.first_line_of_values()
    lines, cells = sheet.cells_from(start)
    headings = [row + [""] * cells.shape[1] for line, row in sheet.head if line < start]
    used = [index for index, column in enumerate(cells.T) if (column != "").any()]
    while used and not any(map(is_value, cells[:, used[-1]])):  # notes beside the readings
        used.pop()
    counts = [[str(first + row) for row in range(len(cells))] for first in (0, 1)] if len(used) == 3 else []
    if counts and headings and not headings[-1][used[0]] and list(cells[:, used[0]]) in counts:
        used = used[1:]  # the unnamed count that pandas and R put before each row
    if len(used) != 2:
        raise sheet.fault(
            f"a table has two columns, the argument and the value, but this has {len(used)}. "
            f"Choose among them as in {{file: ..., columns: [time, flux]}}.{sheet.hint_on_commas}",
            lines[(cells[:, used[2:]] != "").any(axis=1).argmax()],
        )
    whole = [row for row in headings if row[used[0]] and row[used[1]]]
    if any([_first_word(row[index]) == name for index in used] == [True, False] for row in whole):
        used.reverse()  # the header says that the value comes first
    comments = [row + [""] * cells.shape[1] for _, row in sheet.comments if len(row) > max(used)]
    above = [[row[index] for index in used] for row in whole or comments[-1:]]
    titles, units = _titles_and_units(above[-1:] if others is None else above, [name, *(others or ())])
    return Columns(titles, units, list(cells.T[used]), lines, sheet, sheet.decimal_mark(lines, cells))


def _first_word(title: str) -> str:
    return "".join(title.replace("(", " ").replace("[", " ").split()[:1])


def _titles_and_units(rows: list[list[str]], names: Sequence[str]) -> tuple[list[str], list[str]]:
    """Returns the titles and the units of two columns, from the rows above them.

    The last row may hold units, but not if it has one of the problem's names: t and T are units too.
    """
    last = rows[-1] if rows else ["", ""]
    units = [unbracketed(cell) for cell in last]
    if len(rows) > 1 and set(last).isdisjoint(names) and any(map(is_unit, units)):
        return rows[-2], [unit_in(title) or unit for title, unit in zip(rows[-2], units)]
    return last, [unit_in(title) for title in last]


def _from_columns(
    columns: Columns,
    indices: list[int],
    name: str,
    options: FileOptions,
    system: UnitSystem | None,
    wanted: Sequence[str],
) -> TableEntry:
    """The table whose arguments and value are these columns, in the problem's units.

    `indices` numbers those columns, with the value last. `options` holds the entry's `origin` and `dates`, and `wanted`
    the titles that the user chose, if any.
    """
    *arguments, value = indices
    dated = [index for index in arguments if holds_times(columns, index)] or arguments[:1] * bool(options.dates)
    if not dated:
        refuse_date_options(columns, options)
    start = ""
    numbers = []
    unconverted = []
    for index in indices:
        if index in dated:
            times, start = times_of(columns, index, options, system)
            numbers.append(times)
            continue
        own = name if index == value else ""
        if system and (unit := _conversion(columns, index, own, system, columns.titles[index] in wanted)):
            numbers.append(system.converted_for(own, columns.numbers(index), unit))
        else:
            numbers.append(columns.numbers(index))
            if system and columns.units[index] not in ("", "-"):
                unconverted.append(columns.units[index])
    filled = np.flatnonzero(np.isfinite(numbers[-1]))
    if wanted and len(arguments) == 1 and len(filled):  # among several columns, one may start later or end sooner
        rows = slice(filled[0], filled[-1] + 1)
        columns = columns.only(rows)
        numbers = [column[rows] for column in numbers]
    if (is_missing := ~np.isfinite(numbers).all(axis=0)).any():
        raise columns.fault("a number is missing. Fill it in, or remove the row.", int(is_missing.argmax()))
    if len(arguments) == 1:
        table = _curve(numbers[0], numbers[1], columns.fault)
    else:
        table = _grid(numbers[:-1], numbers[-1], [bare(columns.titles[index]) for index in arguments], columns)
    notes = {"start": start, "unconverted": " and ".join(unconverted)}
    return table | {key: note for key, note in notes.items() if note}


def _conversion(columns: Columns, index: int, name: str, system: UnitSystem, is_named_in_full: bool) -> Unit | None:
    """The unit from which a column is converted, or None if the problem does not count such a quantity in any.

    `name` is the table's for its value, and empty for an argument. `is_named_in_full` says that the user gave the whole
    title. A system `has_quantities` if parameters carry units, and then every dimension is converted.
    """
    unit = unit_of(columns, index, system.declared.get(name), is_named_in_full)
    if not unit or name in system.declared:
        return unit
    is_listed = any(is_same_dimension(unit.dimension, own.dimension) for own in system.declared.values())
    return unit if (is_listed or system.has_quantities) and unit.dimension != DIMENSIONLESS else None


def _curve(points: Floats, values: Floats, fault: Fault) -> TableEntry:
    """The points in rising order, without repeated rows."""
    steps = np.diff(points)
    direction = 1 if points[-1] >= points[0] else -1
    is_repeated = (steps == 0) & (np.diff(values) == 0)
    if (is_faulty := (direction * steps <= 0) & ~is_repeated).any():
        row = int(is_faulty.argmax()) + 1
        if points[row] == points[row - 1]:
            raise fault(f"{points[row]:g} has two values. For a step, move one of the points slightly.", row)
        raise fault(
            f"the first column is the argument and must rise or fall steadily, but {points[row]:g} follows "
            f"{points[row - 1]:g}. Sort the rows, or swap the columns.",
            row,
        )
    kept = np.flatnonzero(np.append(True, ~is_repeated))[::direction]
    if len(kept) < 2:
        raise fault("a table needs at least two points.", 0)
    return {"points": points[kept].tolist(), "values": values[kept].tolist()}


def _grid(places: Sequence[Floats], values: Floats, titles: list[str], columns: Columns) -> TableEntry:
    """The table of rows that hold each node of a grid, in any order.

    `places` has a column for each argument, and `titles` their names. `columns` serves to cite a faulty row.
    """
    axes, indices = zip(*(np.unique(place, return_inverse=True) for place in places))
    shape = [len(axis) for axis in axes]
    if min(shape) < 2:
        raise columns.header_fault(f"a table needs at least two points along {titles[shape.index(1)]}.")
    nodes = np.ravel_multi_index(indices, shape)
    distinct, first, which = np.unique(nodes, return_index=True, return_inverse=True)
    if (differs := values != values[first][which]).any():
        raise columns.fault("an earlier row has the same place and another value.", int(differs.argmax()))
    if len(distinct) < math.prod(shape):
        gap = np.unravel_index(np.append(distinct != np.arange(len(distinct)), True).argmax(), shape)
        place = ", ".join(f"{title} = {axis[index]:.12g}" for title, axis, index in zip(titles, axes, gap))
        raise columns.header_fault(f"the rows of a table must fill a grid, but none has {place}.")
    points = [axis.tolist() for axis in axes]
    return {"points": points, "values": values[first].reshape(shape).tolist(), "arguments": titles}


def _inline(table: Mapping[str, Any]) -> TableEntry:
    """A table that is given by its lists or arrays."""
    try:
        points = table["points"]
        if set(table) - {"points", "values", "arguments", *_NOTES} or isinstance(points, str):
            raise TypeError
        axes = [np.asarray(axis, float) for axis in (points if len(points) and np.ndim(points[0]) else [points])]
        values = np.asarray(table["values"], float)
        if any(axis.ndim != 1 for axis in axes) or len(axes) > limits.FUNCTION_ARGUMENTS:
            raise TypeError
    except (LookupError, TypeError, ValueError, OverflowError):
        raise ProblemError(_FORMS) from None
    shape = tuple(len(axis) for axis in axes)
    if values.shape != shape or not values.size:
        counts = [" x ".join(map(str, sizes or [1])) for sizes in (shape, values.shape)]
        raise ProblemError(f"this table has {counts[0]} points and {counts[1]} values.")

    def fault(message: str, index: int) -> ProblemError:
        return ProblemError(f"entry {index + 1} of this table: {message}")

    for numbers in (*axes, values):
        if (is_missing := ~np.isfinite(numbers)).any():
            raise fault("a number is missing. Fill it in, or remove the row.", int(is_missing.argmax()))
    notes = {key: str(table[key]) for key in _NOTES if key in table}
    if len(axes) == 1:
        return _curve(axes[0], values, fault) | notes
    if not all(len(axis) > 1 and ((np.diff(axis) > 0).all() or (np.diff(axis) < 0).all()) for axis in axes):
        raise ProblemError("each argument of a table needs two or more points that rise or fall steadily.")
    orders = [np.argsort(axis) for axis in axes]
    points = [axis[order].tolist() for axis, order in zip(axes, orders)]
    arguments = {"arguments": list(map(str, table["arguments"]))} if "arguments" in table else {}
    return {"points": points, "values": values[np.ix_(*orders)].tolist()} | arguments | notes

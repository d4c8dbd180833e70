"""The key `data`: which column of a file, a DataFrame, a Dataset or a dict holds what, and in which unit.

Readings are measured values. Observable names are those of fields and defined expressions. A long table has one
reading a row, with one column that names what was observed and one for its value. A label is a cell that tells which
experiment, or which observed quantity, a row belongs to. A deviation is a column that the formula for the noise's
standard deviation mentions. The `system` is the coherent system of units in which the problem counts all its
numbers.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from pdsl.language import limits
from pdsl.language.array_columns import columns_of_arrays, titled_arrays
from pdsl.language.columns import (
    Columns,
    FileOptions,
    columns_below,
    find_header,
    is_path,
    missing_column,
    unit_of,
)
from pdsl.language.errors import ProblemError, suggestion
from pdsl.language.headers import advice_on_columns, bare, find_title, listed_titles, match_titles, unit_in
from pdsl.language.readings import Floats, Readings
from pdsl.language.sheet import count_values, read_sheets
from pdsl.language.text import origin_of
from pdsl.language.time_columns import holds_times, refuse_date_options, times_of
from pdsl.language.units import Unit, UnitSystem, is_same_dimension

_LONG_KEYS = ("observed", "value")


@dataclass(frozen=True)
class ColumnNames:
    """The names that a column may have, by their roles, and the units in which the problem counts them."""

    coordinates: Sequence[str]
    observable: Sequence[str]
    parameters: Sequence[str] = ()
    system: UnitSystem | None = None
    written_in: Mapping[str, Unit] = field(default_factory=dict)  # the units that parameters carry
    labels: Sequence[str] = ()  # that separate experiments, and may hold words
    deviations: Sequence[str] = ()  # that the noise mentions

    @property
    def all(self) -> list[str]:
        return [*self.coordinates, *self.observable, *self.parameters, *self.labels, *self.deviations]


def read_data(value: Any, names: ColumnNames, folder: Path | None) -> Readings:
    """The readings of a source of columns, which may stand under `file` with its options beside it."""
    if isinstance(value, Readings):
        return value
    file = value.get("file") if isinstance(value, Mapping) else None
    has_options = is_path(file) or hasattr(file, "columns") or isinstance(file, Mapping)
    return _DataReader(value if has_options else {"file": value}, names).read(folder)


class _DataReader:
    """Reads one entry of `data`. In a long table, `observed` titles the column that names each row's `value`."""

    def __init__(self, entry: Mapping[str, Any], names: ColumnNames) -> None:
        """Checks the entry's options. `_chosen` holds the titles that its key `columns` gives to names."""
        self._source = entry["file"]
        self._names = names
        self._options = FileOptions.of(entry, ("columns", *_LONG_KEYS))
        self._chosen = _chosen_titles(entry.get("columns") or {}, names.all)
        self._long = [str(entry[key]) for key in _LONG_KEYS if entry.get(key) is not None]
        if len(self._long) == 1:
            raise ProblemError("a long table needs both 'observed' and 'value', each the title of a column.")
        # In a long table, what is observed is named in cells, and the rest by titles.
        self._titled = [name for name in names.all if not self._long or name not in names.observable]
        self._notes: list[str] = []
        self._start = ""
        self._labels: dict[str, tuple[str, ...]] = {}
        self._has_converted_readings = False

    def read(self, folder: Path | None) -> Readings:
        """Returns the columns under the problem's names and in its units. A file's path is relative to `folder`."""
        columns = self._from_file((folder or Path()) / self._source) if is_path(self._source) else self._from_arrays()
        found = self._matched(columns.titles)
        self._check_chosen(columns, [title for name, title in self._chosen.items() if name in self._titled])
        if "t" not in found:
            refuse_date_options(columns, self._options)
        deviations = {name: index for name, index in found.items() if name in self._names.deviations}
        values = {name: self._values(columns, index, name) for name, index in found.items() if name not in deviations}
        taken = [*found.values(), *self._long_columns(columns.titles)]
        unused = [title for index, title in enumerate(columns.titles) if title and index not in taken]
        if self._long:
            self._check_chosen(columns, self._long)
            values |= self._from_long_table(columns, unused)
        values |= {name: self._deviations(columns, index) for name, index in deviations.items()}
        file = columns.sheet.file if columns.sheet else None
        return Readings(values, columns.lines, file, tuple(unused), tuple(self._notes), self._start, self._labels)

    def _matched(self, titles: Sequence[str]) -> dict[str, int]:
        """Returns the index of the column of each name that has one."""
        chosen = {name: title for name, title in self._chosen.items() if name in self._titled}
        long = self._long_columns(titles)
        return match_titles(["" if i in long else title for i, title in enumerate(titles)], self._titled, chosen)

    def _long_columns(self, titles: Sequence[str]) -> list[int]:
        """The columns of a long table that hold the names and the values, and any that holds their units."""
        wanted = [*self._long, "unit", "units"] if self._long else []
        return [index for title in wanted if (index := find_title(title, titles)) is not None]

    def _count_known(self, titles: Sequence[str]) -> int:
        """How many of the titles the problem can use, which scores a row as the header."""
        return len(self._matched(titles)) + len(self._long_columns(titles))

    def _from_file(self, path: Path) -> Columns:
        """Returns the file's columns, below the header row that names the most of what the problem knows."""
        sheet, header = find_header(read_sheets(path, limits.DATA_BYTES), self._options, self._count_known)
        line, titles = header
        if not self._count_known(titles) and (count_values(titles) >= 2 or not self._chosen):
            names = self._names.all
            advice = advice_on_columns(names, titles) if count_values(titles) < 2 else ""
            raise sheet.fault(f"no header above the numbers names the columns after {', '.join(names)}.{advice}", line)
        return columns_below(sheet, header)

    def _from_arrays(self) -> Columns:
        """Returns the columns of a DataFrame, a Dataset or a dict. Only those that are used are filled."""
        items = titled_arrays(self._source)
        titles = [title for title, _, _ in items]
        needed = [*self._matched(titles).values(), *self._long_columns(titles)]
        if not needed:
            names = self._names.all
            advice = advice_on_columns(names, titles)
            raise ProblemError(f"no column of the data is named after any of {', '.join(names)}.{advice}")
        return columns_of_arrays(items, needed)

    def _check_chosen(self, columns: Columns, wanted: Sequence[str]) -> None:
        """Raises ProblemError if one of the wanted titles heads no column."""
        for title in wanted:
            if find_title(title, columns.titles) is None:
                raise missing_column(columns, title)

    def _values(self, columns: Columns, index: int, name: str) -> Floats:
        """One column as values of a name."""
        if name in self._names.labels:
            return self._numbered(columns, index, name)
        if name == "t" and (holds_times(columns, index) or self._options.dates):
            times, self._start = times_of(columns, index, self._options, self._names.system)
            if self._start:
                self._notes.append(f"t is counted from {self._start}.")
            return times
        if name == "t":
            refuse_date_options(columns, self._options)
        return self._converted(columns, index, name, columns.numbers(index))

    def _numbered(self, columns: Columns, index: int, name: str) -> Floats:
        """A column that separates experiments. Unless it holds only numbers, its words are numbered as they come."""
        try:
            return columns.numbers(index)
        except ProblemError:
            words = list(map(str, columns.cells[index]))
        is_filled = columns.is_filled(index)
        self._labels[name] = tuple(dict.fromkeys(word for word, filled in zip(words, is_filled) if filled))
        numbers = {word: float(number) for number, word in enumerate(self._labels[name])}
        return np.array([numbers.get(word, np.nan) for word in words])

    def _deviations(self, columns: Columns, index: int) -> Floats:
        """A column that the noise mentions, converted as the readings are. A temperature is a difference."""
        system = self._names.system
        title = columns.titles[index]
        is_counted = system and any(name in system.declared for name in self._names.observable)
        unit = unit_of(columns, index, None, title in self._chosen.values()) if is_counted else None
        if system and unit:
            return np.asarray(system.converted(columns.numbers(index), unit, is_difference=True))
        if self._has_converted_readings:
            raise columns.header_fault(f"the readings are converted, so give the column '{title}' its units too.")
        return columns.numbers(index)

    def _converted(self, columns: Columns, index: int, name: str, numbers: Floats) -> Floats:
        """The numbers of a column in the unit of its name. Where that is not known, a note says so."""
        system = self._names.system
        title = columns.titles[index]
        own = (system.declared.get(name) or self._names.written_in.get(name)) if system else None
        unit = unit_of(columns, index, own, self._chosen.get(name) == title) if own else None
        if system and own and unit:
            if not is_same_dimension(own.dimension, unit.dimension):
                raise columns.header_fault(
                    f"the units differ in dimension: the column '{title}' is in {unit.text}, and {name} in {own.text}."
                )
            is_rescaled = system.converted(1.0, unit, is_difference=True) != 1
            self._has_converted_readings |= is_rescaled and name in self._names.observable
            return np.asarray(system.converted_for(name, numbers, unit))
        if system and own:
            _refuse_suffixed_unit(columns, title, own, system)
        if system and own and not system.counts_in(own):
            raise columns.header_fault(
                f"{name} is written in {own.text}, while a bare number is in {system.label(own)}. "
                f"Give the column its units, as in '{bare(title)} ({own.text})'."
            )
        if columns.units[index] not in ("", "-"):
            self._notes.append(
                f"the column '{title}' was taken as it stands, not converted from {columns.units[index]}."
            )
        return numbers

    def _from_long_table(self, columns: Columns, unused: list[str]) -> dict[str, Floats]:
        """A column for each name that the rows observe. What else they observe is added to `unused`."""
        naming, value, *of_units = self._long_columns(columns.titles)
        labels = np.array([str(cell) for cell in columns.cells[naming]], object)
        units = np.array([str(cell) for cell in columns.cells[of_units[0]]] if of_units else [""] * len(labels), object)
        distinct = list(dict.fromkeys(labels))
        chosen = {name: label for name, label in self._chosen.items() if name in self._names.observable}
        found = match_titles(distinct, self._names.observable, chosen)
        if absent := [label for name, label in chosen.items() if name not in found]:
            message = f"no row observes '{absent[0]}'. The rows observe {listed_titles(distinct)}."
            raise columns.header_fault(message)
        unused += [label for index, label in enumerate(distinct) if label and index not in found.values()]
        result = {name: np.full(len(labels), np.nan) for name in found}
        for name, index in found.items():
            for unit in dict.fromkeys(units[labels == distinct[index]]):
                rows = (labels == distinct[index]) & (units == unit)
                text = unit or unit_in(distinct[index]) or columns.units[value]
                own = replace(columns, titles=[distinct[index]], units=[text], cells=[columns.cells[value]]).only(rows)
                result[name][rows] = self._converted(own, 0, name, own.numbers(0))
        return result


def _refuse_suffixed_unit(columns: Columns, title: str, own: Unit, system: UnitSystem) -> None:
    """Raises ProblemError if a title's suffix reads as a unit that would change the numbers.

    A suffix, as in 'T_F', may be a unit or may name a probe.
    """
    stem, _, suffix = title.rpartition("_")
    suffixed = replace(columns, titles=[title], units=[suffix])
    unit = unit_of(suffixed, 0, own, is_named_in_full=True) if stem else None
    if unit and is_same_dimension(unit.dimension, own.dimension) and not system.counts_in(unit):
        raise columns.header_fault(
            f"the column '{title}' may be in {suffix}, or in {system.label(own)}. Say which, as in '{stem} ({suffix})'."
        )


def _chosen_titles(entry: Any, names: Sequence[str]) -> dict[str, str]:
    """The key `columns`, checked."""
    if not isinstance(entry, Mapping) or not all(isinstance(title, str | int | float) for title in entry.values()):
        raise ProblemError("'columns' gives names their titles, as in {t: Time, T: Probe 1}.")
    for name, title in entry.items():
        if str(name) not in names:
            hint = f" Write {title}: {name}." if title in names else suggestion(str(name), names)
            raise ProblemError(f"'{name}' in 'columns' is not a name of this problem.{hint}", origin_of(name))
    return {str(name): str(title) for name, title in entry.items()}

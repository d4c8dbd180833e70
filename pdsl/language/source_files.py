"""Reads the data and the tables that a source names, in the light of its other keys.

A source is the mapping of an equation file's keys to their values.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pdsl.language.data import ColumnNames, read_data
from pdsl.language.each import grouping_columns
from pdsl.language.errors import ProblemError, blaming
from pdsl.language.quantities import columns_in_noise, split_quantity
from pdsl.language.readings import MODE, Readings
from pdsl.language.tables import read_table
from pdsl.language.text import Text, origin_of
from pdsl.language.units import Unit, UnitSystem, read_unit, unit_system


def _unit_system(source: Mapping[str, Any]) -> UnitSystem | None:
    """The system of units that the key `units` fixes, or None without that key."""
    if "units" not in source:
        return None
    return replace(unit_system(source["units"]), has_quantities=bool(_units_of_parameters(source)))


def _units_of_parameters(source: Mapping[str, Any]) -> dict[str, Unit]:
    """The units that parameters are written in."""
    parameters = source.get("parameters", {}) if "units" in source else {}
    units = {}
    for name, text in parameters.items():
        if quantity := split_quantity(text, [*parameters, *source.get("unknowns", ())]):
            with blaming(origin_of(text)):
                units[str(name)] = read_unit(quantity[1])
    return units


def data_of(value: Any, source: Mapping[str, Any], coordinates: list[str], folder: Path | None) -> Readings:
    """The readings, whose columns may be named after coordinates, fields, defined names and parameters.

    `labels` are the columns that separate experiments, and `deviations` those that the formula of the noise mentions.
    """
    observable = [str(name) for key in ("fields", "define") for name in source.get(key, ())]
    observable += [str(source["eigenvalue"])] if source.get("eigenvalue") else []
    labels = [*grouping_columns(source), *([MODE] if source.get("eigenvalue") else [])]
    parameters = source.get("parameters", {})
    noise = source.get("noise", {})
    texts = noise.values() if isinstance(noise, Mapping) else [noise]
    declared = [*coordinates, *observable, *parameters, *source.get("unknowns", ()), *source.get("tables", ())]
    names = ColumnNames(
        coordinates,
        observable,
        list(map(str, parameters)),
        _unit_system(source),
        _units_of_parameters(source),
        labels=[column for column in labels if column not in declared],
        deviations=list(dict.fromkeys(name for text in texts for name in columns_in_noise(text, declared))),
    )
    return read_data(value, names, folder)


def tables_of(
    tables: dict[Text, Any], source: Mapping[str, Any], coordinates: list[str], folder: Path | None
) -> dict[Text, Any]:
    """Each table's points and values, from its file or from its lists."""
    order = [*coordinates, *source.get("fields", ())]
    for name, table in tables.items():
        with blaming(origin_of(name)):
            tables[name] = read_table(table, name, folder, _unit_system(source), order)
    return tables


def check_one_start(source: Mapping[str, Any]) -> None:
    """Files with dates must count t from the same one, or their records would be shifted against each other.

    A table's or the data's `start` is the date that t = 0 stands for. Raises ProblemError if they differ.
    """
    starts = {f"the table {name}": table.get("start") for name, table in source.get("tables", {}).items()}
    starts["the data"] = source["data"].start if "data" in source else None
    dated = {what: start for what, start in starts.items() if start}
    if len(set(dated.values())) > 1:
        listed = ", ".join(f"{start} in {what}" for what, start in dated.items())
        raise ProblemError(f"t = 0 would be {listed}. Give each file the same 'origin: {min(dated.values())}'.")

"""The units of whole arrays: xarray's attribute `units`, and quantities of pint's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from pdsl.fields.base import Floats
from pdsl.language.data import ColumnNames, read_data
from pdsl.language.statement import Statement
from pdsl.language.units import unit_system

if TYPE_CHECKING:
    import xarray


def column_names(statement: Statement, coordinates: list[str], observable: list[str]) -> ColumnNames:
    """These names as the reader of data takes them, with the problem's units."""
    units = statement.source.get("units")
    return ColumnNames(coordinates, observable, system=unit_system(units) if units else None)


def in_problem_units(statement: Statement, name: str, array: Any) -> Floats:
    """The numbers of an array that holds values of that name, converted as a column of a fit's data would be."""
    # A NetCDF file may count time in "seconds since" some date.
    unit = str(getattr(array, "attrs", {}).get("units", "")).partition(" since ")[0]
    array = array.data if hasattr(array, "dims") else array
    if hasattr(array, "magnitude"):
        unit = f"{array.units:~C}"
        array = array.magnitude
    values = np.asarray(array, float)
    if not unit or statement.units.get(name, unit) == unit:
        return values
    import xarray

    # Every conversion is affine, so two numbers show it.
    column = xarray.Dataset({name: ("row#", [0.0, 1.0], {"units": unit})})
    zero, one = read_data(column, column_names(statement, [], [name]), None).columns[name]
    return np.asarray(zero + (one - zero) * values)


def labelled(statement: Statement, dataset: xarray.Dataset, meanings: Mapping[str, str]) -> xarray.Dataset:
    """The Dataset, with the unit of each variable that has one. `meanings` says whose, where the name does not."""
    for title, variable in dataset.variables.items():
        if unit := statement.units.get(meanings.get(str(title), str(title))):
            variable.attrs["units"] = str(unit)
    return dataset

"""Columns from Python: a DataFrame, an xarray Dataset or a dict of arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pdsl.language.columns import Columns
from pdsl.language.errors import ProblemError
from pdsl.language.headers import unit_in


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

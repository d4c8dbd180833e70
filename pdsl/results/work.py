"""A solver's work in hand, to and from the records of the container.

The work is the state from which a solve is resumed. The container is pdsl's NetCDF file, and a record is one stored
object in it, with named arrays.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from pdsl.fields.base import Field, Floats, Record

Work = Mapping[str, Any]  # nested dicts and lists of JSON, float arrays and fields; tuples come back as lists


def flattened(work: Work, fields: dict[str, Field]) -> tuple[Any, Record]:
    """The work as JSON and one record of its arrays. Its fields are added to `fields`, unless they are there."""
    names = {id(field): name for name, field in fields.items()}
    arrays = dict[str, Floats]()

    def plain(item: Any) -> Any:
        """The item as JSON, in which a field or an array is replaced by the name that it is stored under."""
        if isinstance(item, Field):
            name = names.setdefault(id(item), f"work/{len(fields)}")
            fields[name] = item
            return {"field": name}
        if isinstance(item, np.ndarray):
            arrays[name := str(len(arrays))] = item
            return {"array": name}
        if isinstance(item, Mapping):
            return {"items": {key: plain(value) for key, value in item.items()}}
        return [*map(plain, item)] if isinstance(item, list | tuple) else item

    return plain(work), Record("arrays", {}, arrays)


def unflattened(item: Any, arrays: Record, field: Callable[[str], Field]) -> Any:
    """The work that `flattened` made this JSON of. `field` gives each field by its name."""
    if not isinstance(item, dict):
        return [unflattened(part, arrays, field) for part in item] if isinstance(item, list) else item
    if "items" in item:
        return {key: unflattened(value, arrays, field) for key, value in item["items"].items()}
    return field(item["field"]) if "field" in item else arrays.arrays[item["array"]]

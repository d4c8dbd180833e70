"""Unknowns with one value for each experiment, as in `ka: {range: [0.3, 30], each: Subject}`.

Such an unknown is written out as one ordinary unknown for each value of its column. Each is marked as a `member`:
{of: ka, column: Subject, label: 2}. The name `ka` becomes a parameter, which an experiment sets to its own member.

A source is the mapping of an equation file's keys to their values. A label is a value of such a column, and so names
one experiment. A member is the unknown of one label.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from pdsl.language import limits
from pdsl.language.errors import ProblemError
from pdsl.language.headers import advice_on_columns
from pdsl.language.readings import Readings
from pdsl.language.text import Text, origin_of

Label = int | float | str


def grouping_columns(source: Mapping[str, Any]) -> list[str]:
    """The columns that separate experiments for the sake of some unknown."""
    entries = source.get("unknowns", {}).values()
    columns = (entry.get("each") or entry.get("member", {}).get("column") for entry in entries)
    return list(dict.fromkeys(str(column) for column in columns if column))


def label_of(data: Readings, column: str, number: float) -> Label:
    """What a number in such a column was written as."""
    if column in data.labels:
        return data.labels[column][int(number)]
    return int(number) if number.is_integer() else number


def with_members(source: dict[str, Any]) -> dict[str, Any]:
    """The source with its unknowns for each experiment written out. Outside an experiment, the first one's hold."""
    data = source.get("data")
    if data is None or not any("each" in entry for entry in source.get("unknowns", {}).values()):
        return source
    unknowns: dict[str, Any] = {}
    parameters = dict(source.get("parameters", {}))
    for name, entry in source["unknowns"].items():
        if "each" not in entry:
            members = {name: entry}
        else:
            members = _members(name, entry, data)
            parameters[name] = next(iter(members))
        for member in members:
            if member in unknowns:
                raise ProblemError(f"two unknowns would be named {member}. Rename one.", origin_of(name))
        unknowns |= members
    return source | {"unknowns": unknowns, "parameters": parameters}


def _members(name: str, entry: Mapping[str, Any], data: Readings) -> dict[str, Any]:
    """An entry for each value of the column that has a reading, under a name such as ka_Subject_2."""
    column = str(entry["each"])
    origin = origin_of(name)
    if column not in data.columns:
        advice = advice_on_columns([column], data.unused)
        raise ProblemError(f"{name} has a value for each {column}, but the data have no such column.{advice}", origin)
    numbers = np.unique(data.columns[column][~np.isnan(data.columns[column])])
    if not 0 < len(numbers) <= limits.EXPERIMENTS:
        raise ProblemError(f"the column {column} must have from 1 to {limits.EXPERIMENTS} different values.", origin)
    shared = {key: item for key, item in entry.items() if key != "each"}
    members: dict[str, Any] = {}
    for number in numbers.tolist():
        label = label_of(data, column, number)
        spelled = re.sub(r"\W", "_", f"{name}_{column}_{label}")
        while spelled in members:  # as the labels 'A+' and 'A-' would be
            spelled += "_"
        member = {"of": str(name), "column": column, "label": label}
        members[Text(spelled, origin.file, origin.line)] = shared | {"member": member}
    return members


def members_for(source: Mapping[str, Any], labels: Mapping[str, Label]) -> dict[str, str]:
    """For each name that stands for members, the one that has these labels."""
    members = {name: entry["member"] for name, entry in source.get("unknowns", {}).items() if "member" in entry}
    return {member["of"]: name for name, member in members.items() if labels.get(member["column"]) == member["label"]}

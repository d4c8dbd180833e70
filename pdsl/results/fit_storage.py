"""A fit, its data and its functions, to and from the records of the container.

The container is pdsl's NetCDF file, and a record is one stored object in it: JSON settings and named arrays. A column
is one observed quantity. An identified function is stored as its cosine series, an `Expansion`.
"""

from collections.abc import Mapping
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

import numpy as np

from pdsl.fields.base import Floats, Record
from pdsl.language.build import build_statement
from pdsl.language.readings import Readings
from pdsl.language.statement import Frozen, Statement
from pdsl.numerics.cosines import Expansion, Span
from pdsl.results.fit import FitResult, FittedColumn, ParameterEstimate


def fit_records(statement: Statement, fit: FitResult) -> dict[str, Record]:
    """The records that a fit adds to a solution's file. They hold the data, so that it opens without their file."""
    data = statement.data
    assert data
    settings = {key: getattr(fit, key) for key in ("spent", "misfit", "faults", "notes", "details")}
    settings["parameters"] = {name: astuple(estimate)[:-2] for name, estimate in fit.parameters.items()}
    sides = np.array([estimate.sides for estimate in fit.parameters.values()])
    records = {
        "fit": Record("fit", settings, {"root": fit.root, "lines": data.lines.astype(float), "sides": sides}),
        "data": Record(
            "data",
            {"file": data.file and Path(data.file).name, "unused": data.unused, "labels": data.labels},
            data.columns,
        ),
    }
    for name, column in fit.columns.items():
        arrays = {"fitted": column.fitted, "deviations": column.deviations}
        arrays |= {} if column.errors is None else {"errors": column.errors}
        records[f"column/{name}"] = Record("column", {"noise": column.noise}, arrays)
    for name, expansion in statement.expansions.items():
        spans = [astuple(span) for span in expansion.spans]
        records[f"function/{name}"] = Record("cosines", {"spans": spans}, {"coefficients": expansion.coefficients})
    return records


def restore_fit(source: Mapping[str, Any], records: Mapping[str, Record]) -> tuple[Statement, FitResult]:
    """The statement with its data and functions, and the fit. The source holds the estimates as its guesses.

    `source` is the problem as its file states it, and `records` are those of `fit_records`. "root" times its transpose
    is the covariance of the unknowns. "lines" has each row's line in the data file, "unused" names the columns that
    were ignored, and "labels" has the words of each column of text.
    """
    fit = records["fit"]
    table = records["data"]
    lines = fit.arrays["lines"].astype(np.intp)
    labels = {name: tuple(words) for name, words in table.settings.get("labels", {}).items()}
    data = Readings(table.arrays, lines, table.settings["file"], tuple(table.settings["unused"]), labels=labels)
    statement = build_statement({**source, "data": data})
    expansions = {name: _expansion(records[f"function/{name}"]) for name in statement.functions}
    columns = {name: _column(records[f"column/{name}"], data.columns[name]) for name in statement.observed}
    settings: dict[str, Any] = {
        **fit.settings,
        "parameters": _estimates(fit),
        "faults": tuple(fit.settings["faults"]),
        "notes": tuple(fit.settings["notes"]),
    }
    result = FitResult(root=fit.arrays["root"], columns=columns, **settings)
    return replace(statement, expansions=Frozen(expansions)), result


def _expansion(record: Record) -> Expansion:
    spans = tuple(Span(*span) for span in record.settings["spans"])
    return Expansion(spans, record.arrays["coefficients"])


def _column(record: Record, readings: Floats) -> FittedColumn:
    arrays = record.arrays
    return FittedColumn(
        readings, arrays["fitted"], arrays["deviations"], record.settings["noise"], arrays.get("errors")
    )


def _estimates(fit: Record) -> dict[str, ParameterEstimate]:
    """The constants' estimates in a fit's record. Older files have no `sides`, and their intervals are symmetric."""
    estimates = {name: ParameterEstimate(*parts) for name, parts in fit.settings["parameters"].items()}
    if "sides" in fit.arrays:
        for name, sides in zip(estimates, fit.arrays["sides"].tolist()):
            estimates[name] = replace(estimates[name], sides=tuple(sides))
    for name in fit.settings["details"].get("open", ()):
        estimates[name] = replace(estimates[name], determined=False)
    return estimates

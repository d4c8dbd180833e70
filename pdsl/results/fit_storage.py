"""A fit, its data and its functions, to and from the records of the container."""

from collections.abc import Mapping
from dataclasses import astuple, replace
from typing import Any

import numpy as np

from pdsl.fields.base import Record
from pdsl.language.build import build_statement
from pdsl.language.readings import Readings
from pdsl.language.statement import Frozen, Statement
from pdsl.numerics.cosines import Expansion, Span
from pdsl.results.fit import FitResult, FittedColumn, ParameterEstimate


def fit_records(statement: Statement, fit: FitResult) -> dict[str, Record]:
    data = statement.data
    assert data
    settings = {key: getattr(fit, key) for key in ("spent", "misfit", "faults", "notes", "details")}
    settings["parameters"] = {name: astuple(estimate)[:-1] for name, estimate in fit.parameters.items()}
    sides = np.array([estimate.sides for estimate in fit.parameters.values()])
    records = {
        "fit": Record("fit", settings, {"root": fit.root, "lines": data.lines.astype(float), "sides": sides}),
        "data": Record("data", {"file": data.file, "unused": data.unused}, data.columns),
    }
    for name, column in fit.columns.items():
        arrays = {"fitted": column.fitted, "deviations": column.deviations}
        records[f"column/{name}"] = Record("column", {"noise": column.noise}, arrays)
    for name, expansion in statement.expansions.items():
        spans = [astuple(span) for span in expansion.spans]
        records[f"function/{name}"] = Record("cosines", {"spans": spans}, {"coefficients": expansion.coefficients})
    return records


def restore_fit(source: Mapping[str, Any], records: Mapping[str, Record]) -> tuple[Statement, FitResult]:
    """The source holds the estimates as its guesses."""
    fit, table = records["fit"], records["data"]
    data = Readings(
        table.arrays, fit.arrays["lines"].astype(np.intp), table.settings["file"], (*table.settings["unused"],)
    )
    statement = build_statement({**source, "data": data})
    expansions, columns = {}, {}
    for name in statement.functions:
        record = records[f"function/{name}"]
        spans = tuple(Span(*span) for span in record.settings["spans"])
        expansions[name] = Expansion(spans, record.arrays["coefficients"])
    for name in statement.observed:
        record = records[f"column/{name}"]
        columns[name] = FittedColumn(
            data.columns[name], record.arrays["fitted"], record.arrays["deviations"], **record.settings
        )
    settings: dict[str, Any] = dict(fit.settings) | {key: tuple(fit.settings[key]) for key in ("faults", "notes")}
    estimates = [ParameterEstimate(*parts) for parts in fit.settings["parameters"].values()]
    if "sides" in fit.arrays:
        estimates = [
            replace(estimate, sides=tuple(row)) for estimate, row in zip(estimates, fit.arrays["sides"].tolist())
        ]
    settings["parameters"] = dict(zip(fit.settings["parameters"], estimates))
    return replace(statement, expansions=Frozen(expansions)), FitResult(
        root=fit.arrays["root"], columns=columns, **settings
    )

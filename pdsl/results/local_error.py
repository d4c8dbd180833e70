"""The error of an expression at a point, estimated from the solution's second approximation."""

from collections.abc import Iterator, Mapping

import numpy as np
from sympy import Expr

from pdsl.compiler.evaluation import coordinates_of, evaluate
from pdsl.fields.base import Floats
from pdsl.language.statement import Statement
from pdsl.language.symbols import Slot, nonlocal_terms, slots
from pdsl.results.report import Report
from pdsl.results.sampling import Fields, breaks_along, masked_values

_WIDEST_REACH = 0.02  # of an interval


def local_error(
    statement: Statement,
    fields: Fields,
    companion: Fields | None,
    report: Report,
    expression: Expr,
    points: Mapping[str, Floats],
) -> Floats:
    """An absolute error per point: inf without a companion, and NaN where the expression has no value."""
    values = masked_values(statement, expression, fields, points)
    if companion is None:
        return np.where(np.isnan(values), np.nan, np.inf)
    with np.errstate(invalid="ignore"):
        gap = np.abs(values - evaluate(statement, expression, companion, points, careful=True))
        # Two approximations cross each other often, and there they agree by chance.
        for nearby in _neighbours(statement, fields, expression, points):
            ours, theirs = (masked_values(statement, expression, each, nearby) for each in (fields, companion))
            gap = np.maximum(gap, np.nan_to_num(np.abs(ours - theirs), posinf=0.0))
        error = report.factor * gap + np.finfo(float).eps * np.abs(values)
        if nonlocal_terms(expression):
            error += 2 * np.abs(evaluate(statement, expression, fields, points, coarse=True, careful=True) - values)
        for slot in slots(expression) if report.margin else []:
            shifted = slot.symbol + report.margin * _size(statement, fields, report, slot)
            moved = expression.xreplace({slot.symbol: shifted})
            error += np.abs(evaluate(statement, moved, fields, points, careful=True) - values)
    return np.where(np.isnan(error) & ~np.isnan(values), np.inf, error)


def _neighbours(
    statement: Statement, fields: Fields, expression: Expr, points: Mapping[str, Floats]
) -> Iterator[dict[str, Floats]]:
    for name in coordinates_of(statement, expression):
        breaks = breaks_along(statement, fields, name)
        cell = np.diff(breaks)[np.clip(breaks.searchsorted(points[name]), 1, len(breaks) - 1) - 1]
        reach = np.minimum(cell / 4, _WIDEST_REACH * statement.length(name))
        for step in (-1, -0.4, 0.4, 1):
            yield {**points, name: np.clip(points[name] + step * reach, *statement.domain[name])}


def _size(statement: Statement, fields: Fields, report: Report, slot: Slot) -> float:
    """What the margin, a relative error, is relative to."""
    if not slot.derivative:
        return report.scales[slot.field]
    random = np.random.default_rng(0)
    spread = {name: random.uniform(*bounds, 256) for name, bounds in statement.domain.items()}
    values = masked_values(statement, Slot(slot.field, slot.derivative).symbol, fields, spread)
    least = report.scales[slot.field] / np.prod([statement.length(name) for name in slot.derivative])
    return float(max(least, np.sqrt(np.nansum(values**2) / max(1, np.isfinite(values).sum()))))

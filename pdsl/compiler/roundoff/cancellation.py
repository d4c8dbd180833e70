"""Refuses an answer that the rounding of the user's own formulas has spoilt.

A residual is a difference by design, so its rounding is measured against what an error of `tol` in the fields would do
to it. A running bound picks the suspects, and an evaluation in many digits decides.
"""

from collections.abc import Mapping
from functools import lru_cache

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.evaluation import evaluate, inside
from pdsl.compiler.kernel import Kernel
from pdsl.compiler.probes import scattered
from pdsl.compiler.roundoff.multiprecision import precise_values
from pdsl.compiler.roundoff.running_error import may_cancel, rounded
from pdsl.compiler.series import written_out
from pdsl.fields.base import Field, Floats
from pdsl.language.errors import ProblemError
from pdsl.language.statement import Relation, Statement
from pdsl.language.symbols import Integral, JetVariable, jet_variables, nonlocal_terms, symbol

_POINTS = 16  # rounding is no local matter: to spoil the answer, it must be large over much of the domain
_SHARE = 0.5  # of tol, that rounding may take


def check_cancellation(
    statement: Statement, fields: Mapping[str, Field] | None, scales: Mapping[str, float] | None, tol: float
) -> None:
    """Raises a ProblemError that cites the line. Without `fields`, they are taken to be of their size in the equations.

    `scales` are what each field's error is divided by.
    """
    for relation in filter(_is_suspect, statement.relations):
        with np.errstate(all="ignore"):
            error = _relative_rounding(statement, relation, fields, scales or {}, _SHARE * tol)
        if error > _SHARE * tol:
            loss = "all its digits" if error >= 0.1 else f"all but {-np.log10(error):.0f} of its digits"
            advice = "" if error >= 0.1 else f", or allow a tol of {10 ** np.ceil(np.log10(error / _SHARE)):.0e}"
            raise ProblemError(
                f"this loses {loss} by cancellation: it subtracts nearly equal numbers. Rewrite the difference so that "
                f"it is small by itself, as 2*sin(x/2)^2 is for 1 - cos(x), or by a few terms of its series{advice}.",
                relation.origin,
            )


def _is_suspect(relation: Relation) -> bool:
    return _has_other_differences(relation.residual)


@lru_cache(maxsize=1024)
def _has_other_differences(residual: Expr) -> bool:
    """Whether there is more to it than a sum of multiples of fields, and one other term."""
    terms = sympy.Add.make_args(residual)
    linear = [term for term in terms if any(f.is_Symbol and JetVariable.of(f) for f in sympy.Mul.make_args(term))]
    return len(terms) - len(linear) > 1 or any(map(may_cancel, terms))


def _relative_rounding(
    statement: Statement,
    relation: Relation,
    fields: Mapping[str, Field] | None,
    scales: Mapping[str, float],
    enough: float,
) -> float:
    """The relative error in the fields that would change the residual as much as its rounding does."""
    residual = written_out(statement, relation.residual)
    inputs, steps = _state(statement, relation, fields, scales)
    if not all(np.size(values) for values in inputs.values()):
        return 0.0
    bound = rounded(statement, residual, inputs)
    response = _typical(bound.change(steps))
    if _typical(np.where(bound.is_avoidable(inputs), bound.error, 0.0), True) <= enough * response:
        return 0.0
    (values,) = Kernel(statement, [residual], list(inputs))(*inputs.values())
    truth = precise_values(statement, residual, inputs)
    error = _typical(np.where(np.isfinite(truth), np.nan_to_num(values - truth, nan=np.inf, posinf=np.inf), 0.0), True)
    return float(np.divide(error, response)) if error else 0.0


def _state(
    statement: Statement, relation: Relation, fields: Mapping[str, Field] | None, scales: Mapping[str, float]
) -> tuple[dict[Expr, Floats], dict[Expr, Floats]]:
    """The residual's inputs at some points of its place, and the change in them that is a relative error of one."""
    points = _points(statement, relation)
    terms = nonlocal_terms(relation.residual)
    local = relation.residual.xreplace({term: sympy.Dummy() for term in terms})
    inputs = {symbol(name): values for name, values in points.items()}
    steps = {}
    for jet in jet_variables(local):
        lengths = np.prod([statement.length(name) for name in jet.derivative])
        if fields is None:
            inputs[jet.symbol], step = _without_solution(statement, jet, len(next(iter(points.values()))))
            steps[jet.symbol] = step / lengths
            inputs[jet.symbol] /= lengths
            continue
        field, at = fields[jet.field], dict(jet.at)
        places = [np.full_like(points[name], at[name]) if name in at else points[name] for name in field.coordinates]
        values = inputs[jet.symbol] = field.at(places, jet.derivative)
        if jet.field in scales and (values.any() or not _is_zero(statement, field)):
            step = scales[jet.field] / lengths
            steps[jet.symbol] = np.maximum(step, np.abs(values)) if jet.derivative else step
        else:  # the scale of a field that came out as zero is a guess, and zero is what total cancellation gives
            steps[jet.symbol] = np.abs(values)
    for term in terms:  # an integral's digits are recovered where it is evaluated
        if term.func == Integral and (fields is not None or not jet_variables(term)):
            # Only the size of a field's integral matters here, and a multiple one is costly at every point.
            some = {name: values[:1] for name, values in points.items()} if jet_variables(term) else points
            inputs[term] = evaluate(statement, term, fields or {}, some)
        else:
            inputs[term] = np.ones(1)
        steps[term] = np.abs(inputs[term]) * bool(jet_variables(term))
    return inputs, steps


def _points(statement: Statement, relation: Relation) -> dict[str, Floats]:
    points = _scattered(statement) | {name: np.full(_POINTS, value) for name, value in relation.fixed.items()}
    if statement.regions and (kept := inside(statement, points)).any():
        return {name: values[kept] for name, values in points.items()}
    return points


@lru_cache(maxsize=8)
def _scattered(statement: Statement) -> dict[str, Floats]:
    return scattered(statement, _POINTS)


def _is_zero(statement: Statement, field: Field) -> bool:
    return not field.at([_scattered(statement)[name] for name in field.coordinates]).any()


def _without_solution(statement: Statement, jet: JetVariable, count: int) -> tuple[Floats, Floats]:
    from pdsl.compiler.scales import field_scales

    scale = field_scales(statement)[jet.field]
    spread = scale.size * np.linspace(0.1, 0.9, count)
    return spread + (0.0 if jet.derivative else scale.offset), np.array(scale.size)


def _typical(values: Floats, with_infinite: bool = False) -> float:
    """The mean size. Where an entry has no value, it counts as zero."""
    return float(np.mean(np.nan_to_num(np.abs(values), posinf=np.inf if with_infinite else 0.0)))

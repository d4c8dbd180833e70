"""The error of an expression at a point, estimated from the solution's second approximation.

That approximation is the companion. The solve's report says how to scale their difference: the error is its `factor`
times that, plus the effect of a relative error of `margin` in each field. A jet variable is a field or one of its
derivatives.
"""

from collections.abc import Iterator, Mapping

import numpy as np
from sympy import Expr, Pow

from pdsl.compiler.discontinuities.breaks import is_jump
from pdsl.compiler.domain import domain_of
from pdsl.compiler.evaluation import coordinates_of, evaluate, taken_as_limits
from pdsl.compiler.integrals import as_plain_integrals
from pdsl.compiler.on_meshes.values import finest_field
from pdsl.fields.base import Floats
from pdsl.kernel.running_error import EPSILON, FIELD_ROUNDING
from pdsl.language.impulse_limits import pulse_duration
from pdsl.language.statement import NEARNESS, TIME, Statement
from pdsl.language.symbols import If, JetVariable, SpaceIntegral, jet_variables, nonlocal_terms, symbol
from pdsl.numerics.bisection import Flags
from pdsl.results.data import SAMPLES, SolutionData
from pdsl.results.measure import is_in_absolute_norm
from pdsl.results.readings.extrapolation import singular_errors
from pdsl.results.readings.fronts import front_error
from pdsl.results.readings.singular import singular_at
from pdsl.results.report import POLLUTION
from pdsl.results.sampling import Fields, cell_widths, masked_values, read_values

_SHIFT = symbol("shift#")
_PLACING = 10 * NEARNESS  # of an integral: its surface, and the ends of that, are placed only so closely
_GROWTH = 1.25  # from one grid to the next, of what is infinite at a jump. The slope of a smeared contact grows least.
_INTEGRAL_SAFETY = 2.5  # for fv, since an integral converges erratically across a front, or only at order one half
_LATITUDE = 10  # times its estimated error, beyond which a number is surely not zero
_UNSEEN = 0.25  # of a field's estimated error: well above the tenth that has been seen at a disc's centre
_ROUNDING = 1e-9  # of its usual size, in a derivative of a field
_STEPS = (-1, -0.4, 0.4, 1)  # of the reach: no two are a whole period of an error's ripple apart
_WIDEST_REACH = 0.02  # of an interval


def local_error(solution: SolutionData, expression: Expr, points: Mapping[str, Floats]) -> Floats:
    """An absolute error per point: inf without a companion or at a singularity, and NaN where there is no value."""
    statement = solution.statement
    values = masked_values(statement, expression, solution.fields, points)
    error = smooth_error(solution, expression, points, values)
    if solution.companion is None or not values.size:
        return error
    is_smeared = any(map(is_in_absolute_norm, solution.fields.values()))
    if is_smeared:
        # The error of finite volumes at a singular point is in `front_error`. Only their integrals extrapolate.
        if not nonlocal_terms(expression):
            return error
        theirs = read_values(statement, expression, solution.companion, points)
        error = np.where(grows_at_a_jump(solution, expression, points, theirs), np.inf, _INTEGRAL_SAFETY * error)
    with np.errstate(invalid="ignore"):
        for item, amount in singular_errors(statement, solution.fields, solution.companion, expression, points):
            if is_smeared and not nonlocal_terms(item):
                continue
            moved = as_plain_integrals(statement, expression).xreplace({item: item + _SHIFT})
            shifted = {**points, _SHIFT.name: np.nan_to_num(amount, posinf=0.0)}
            error = error + np.abs(read_values(statement, moved, solution.fields, shifted) - values)
            if np.isinf(amount).any():
                error = np.where(np.isinf(amount) & ~_is_masked(solution, moved, points), np.inf, error)
        error = np.where(_is_false_limit(solution, expression, points), np.inf, error)
    if found := singular_at(solution, expression, points):
        error = np.where(found[1].any(axis=-1), np.inf, error)
    return np.where(np.isnan(values), np.nan, np.nan_to_num(error, nan=np.inf, posinf=np.inf))


def _is_masked(solution: SolutionData, moved: Expr, points: Mapping[str, Floats]) -> Flags:
    """Where an `if` leaves out the part of an expression that is shifted. A factor of zero does not: 0*inf is open."""
    if nonlocal_terms(moved) or any(term.args[0].has(_SHIFT) for term in moved.atoms(If)):
        return np.zeros((), bool)
    unknown = {**points, _SHIFT.name: np.full((), np.nan)}
    return np.asarray(np.isfinite(read_values(solution.statement, moved, solution.fields, unknown)))


def smooth_error(
    solution: SolutionData, expression: Expr, points: Mapping[str, Floats], values: Floats | None = None
) -> Floats:
    """The error as far as the companion shows it, which is too little at a singularity.

    It is the largest difference at and near each point, scaled, plus terms for rounding, for the quadrature of any
    integrals, and for the report's margin. `values` are the expression's at the points, if already known.
    """
    statement = solution.statement
    fields = solution.fields
    report = solution.report
    values = masked_values(statement, expression, fields, points) if values is None else values
    if solution.companion is None or not values.size:
        return np.where(np.isnan(values), np.nan, np.inf)
    with np.errstate(invalid="ignore"):
        gap = np.abs(values - read_values(statement, expression, solution.companion, points))
        size = np.abs(values)
        # Two approximations cross each other often, and there they agree by chance.
        for nearby in _neighbours(statement, fields, expression, points):
            ours = masked_values(statement, expression, fields, nearby)
            theirs = masked_values(statement, expression, solution.companion, nearby)
            gap = np.maximum(gap, np.nan_to_num(np.abs(ours - theirs), posinf=0.0))
            size = np.maximum(size, np.nan_to_num(np.abs(ours), posinf=0.0))
        safety = 1.0 if nonlocal_terms(expression) else report.point_safety
        error = safety * report.factor * gap
        error += FIELD_ROUNDING * size if jet_variables(expression) else EPSILON * np.abs(values)
        if any(jet.derivative for jet in jet_variables(expression)):
            error = np.maximum(error, POLLUTION * min(max(report.errors.values()), report.tol) * size)
        error = np.maximum(error, front_error(solution, expression, points, values))
        if nonlocal_terms(expression):
            error += 2 * np.abs(read_values(statement, expression, fields, points, coarse=True) - values)
        if expression.has(SpaceIntegral) or (finest_field(fields) and nonlocal_terms(expression)):
            # The end of a slender body takes in a sliver of its sides, whose width goes with its length.
            lengths = [statement.length(name) for name in statement.space] or [1.0]
            error += _PLACING * max(lengths) / min(lengths) * np.abs(values)
        for jet in jet_variables(expression) if report.margin else []:
            raised = jet.symbol + safety * report.margin * _size(solution, jet)
            if report.open_ends:  # what a cut or a gap changes is in proportion to the field, however steep that is
                raised += report.margin * If(jet.symbol, jet.symbol, -jet.symbol)
            moved = expression.xreplace({jet.symbol: raised})
            error += np.abs(read_values(statement, moved, fields, points) - values)
        error = np.maximum(error, _unseen_error(solution, expression, np.abs(values)))
        error += _switching_error(solution, expression, points, values)
        error += _pulse_error(solution, expression, points, values)
        for part in _eigenvalue_parts(statement, expression):
            moved = expression.xreplace({part: part + report.eigenvalue_error})
            error += np.abs(read_values(statement, moved, fields, points) - values)
    return error


def _unseen_error(solution: SolutionData, expression: Expr, size: Floats) -> Floats | float:
    """The least error at a point: a part of the mean error, for the expression's own variation.

    The coarser approximation may be lucky over a whole stretch, and is then no worse than the answer. On a grid, errors
    fade where the expression does, so its `size` there caps the variation. On a mesh they do not: there the passes may
    be one degree apart, and share their error in an element where the solution is even or odd.
    """
    report = solution.report
    errors = [report.errors.get(jet.field, 0.0) for jet in jet_variables(expression)]
    if not errors or nonlocal_terms(expression):
        return 0.0
    values = solution.scattered_values(expression)
    variation = float(values.std()) if values.size else 0.0
    scale = variation if finest_field(solution.fields) else np.minimum(variation, size)
    return _UNSEEN * min(max(errors), report.tol) * scale


def _switching_error(solution: SolutionData, expression: Expr, points: Mapping[str, Floats], values: Floats) -> Floats:
    """The most that the expression changes if the fields that set off its jumps are moved by their estimated errors.

    A solution may rest on a switch, as a thermostat's does. Two approximations can then lie on the same side by chance.
    """
    statement = solution.statement
    fields = solution.fields
    jumps = [term for term in expression.atoms(If) if jet_variables(term.args[0]) and is_jump(statement, term)]
    error = np.zeros(values.shape)
    for jet in {jet for term in jumps for jet in jet_variables(term.args[0])}:
        doubt = solution.report.errors[jet.field] * _size(solution, jet)
        changes = []
        for shift in (-doubt, doubt) if np.isfinite(doubt) else ():
            shifted = {jet.symbol: jet.symbol + shift}
            moved = {term: If(term.args[0].xreplace(shifted), *term.args[1:]) for term in jumps}
            changes.append(np.abs(read_values(statement, expression.xreplace(moved), fields, points) - values))
        error += np.nan_to_num(changes, posinf=0.0).max(axis=0, initial=0.0)
    return error


def _pulse_error(solution: SolutionData, expression: Expr, points: Mapping[str, Floats], values: Floats) -> Floats:
    """The effect of spreading an impulse over a short pulse, which both approximations share.

    The answer lags by half the pulse, and the pulse's area is right only to the rounding of its ends.
    """
    statement = solution.statement
    if not (duration := pulse_duration(statement)):
        return np.zeros(())
    start, end = statement.domain[TIME]
    error = np.spacing(max(abs(start), abs(end))) / duration * np.abs(values)
    if TIME in points:
        nearby = {**points, TIME: points[TIME] + np.where(points[TIME] + duration <= end, duration, -duration)}
        error = error + np.abs(read_values(statement, expression, solution.fields, nearby) - values)
    return np.asarray(error)


def grows_at_a_jump(
    solution: SolutionData, expression: Expr, points: Mapping[str, Floats], theirs: Floats | float
) -> Flags:
    """Where a reading of derivatives has outgrown the companion's, `theirs`, as the slope of a smeared jump does.

    Growth that an error of tol in the derivatives would explain does not count, since noise may grow too.
    """
    statement = solution.statement
    fields = solution.fields
    slopes = [jet for jet in jet_variables(expression) if jet.derivative]
    if not slopes:
        return np.zeros((), bool)
    ours = read_values(statement, expression, fields, points)
    is_growing = np.asarray(np.abs(ours) > _GROWTH * np.abs(theirs))
    if not is_growing.any():
        return is_growing
    report = solution.report
    raised = {jet.symbol: jet.symbol + report.tol * _size(solution, jet) for jet in slopes}
    noise = np.abs(read_values(statement, expression.xreplace(raised), fields, points) - ours)
    return np.asarray(is_growing & (np.abs(ours - theirs) > _LATITUDE * noise))


def _eigenvalue_parts(statement: Statement, expression: Expr) -> list[Expr]:
    """The symbols of the real and the imaginary part of a mode's eigenvalue, as far as the expression holds them."""
    names = (statement.eigenvalue, f"im({statement.eigenvalue})") if statement.eigenvalue else ()
    return [symbol(name) for name in names if expression.has(symbol(name))]


def _is_false_limit(solution: SolutionData, expression: Expr, points: Mapping[str, Floats]) -> Flags:
    """Where a quotient was taken for a removable 0/0, although its numerator is not zero within its own error."""
    statement = solution.statement
    fields = solution.fields
    divides = any(power.exp.is_negative and power.base.free_symbols for power in expression.atoms(Pow))
    if not divides or nonlocal_terms(expression):
        return np.zeros((), bool)
    is_limit = taken_as_limits(statement, expression, fields, points)
    if not is_limit.any() or (numerator := expression.as_numer_denom()[0]) == expression:
        return np.zeros((), bool)
    return np.asarray(is_limit & ~may_be_zero(solution, numerator, points))


def may_be_zero(solution: SolutionData, expression: Expr, points: Mapping[str, Floats]) -> Flags:
    """Where the expression cannot be told from zero, given its estimated error and its rounding."""
    statement = solution.statement
    spread = domain_of(statement).sample(SAMPLES, np.random.default_rng(0))
    size = np.nan_to_num(np.abs(evaluate(statement, expression, solution.fields, spread))).max()
    doubt = _LATITUDE * local_error(solution, expression, points) + _ROUNDING * size
    return np.asarray(~(np.abs(evaluate(statement, expression, solution.fields, points)) > doubt))


def _neighbours(
    statement: Statement, fields: Fields, expression: Expr, points: Mapping[str, Floats]
) -> Iterator[dict[str, Floats]]:
    """The points, moved along each coordinate in turn by parts of the cells that they lie in."""
    on_mesh = finest_field(fields)
    for name in coordinates_of(statement, expression):
        if on_mesh and name in statement.space and nonlocal_terms(expression):
            continue  # each section of a mesh is dear, and averages over many cells as it is
        cell = cell_widths(statement, fields, name, points)
        reach = np.minimum(cell / 4, _WIDEST_REACH * statement.length(name))
        for step in _STEPS:
            yield {**points, name: np.clip(points[name] + step * reach, *statement.domain[name])}


def _size(solution: SolutionData, jet: JetVariable) -> float:
    """The typical size of a jet variable, to which the report's margin, a relative error, applies."""
    statement, report = solution.shown, solution.report
    if not jet.derivative:
        return report.scales[jet.field]
    values = solution.scattered_values(JetVariable(jet.field, jet.derivative).symbol)
    least = report.scales[jet.field] / np.prod([statement.length(name) for name in jet.derivative])
    return float(max(least, np.sqrt(np.sum(values**2) / max(1, values.size))))

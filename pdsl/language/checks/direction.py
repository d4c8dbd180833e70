"""Diffusion must not run backwards, judged in the direction in which the data march.

A field marches if all its conditions in time are given at one time, from which it is integrated. A jet variable is
the symbol for a field or one of its derivatives, such as u or u_xx. A rate is a jet variable with a derivative in
time. `factor_of` is the derivative of a residual by a jet variable, and `coefficient` evaluates that at a point.
"""

from pdsl.language.coefficients import coefficient, factor_of
from pdsl.language.errors import ProblemError
from pdsl.language.printing import place_text
from pdsl.language.probing import domain_points, examples
from pdsl.language.statement import TIME, Relation, Statement
from pdsl.language.symbols import JetVariable, jet_variables, nonlocal_terms

_SAMPLES = 16  # points that are tried before enclosures search for one


def marching_directions(statement: Statement, field: str) -> tuple[int, ...]:
    """The directions in time (1 is forward) in which the field is found from its data; none if it does not march."""
    if TIME not in statement.fields[field] or TIME in statement.periodic:
        return ()
    start, end = statement.domain[TIME]
    times = {
        dict(jet.at).get(TIME, condition.fixed.get(TIME))
        for condition in statement.conditions_of[field]
        for jet in jet_variables(condition.residual)
        if jet.field == field and TIME not in condition.free
    }
    if len(times) != 1 or not isinstance(time := times.pop(), float):
        return ()
    return (1,) if time == start else (-1,) if time == end else (1, -1)


def check_direction(statement: Statement) -> None:
    """Checks each equation that gives the rate of one field by its own derivatives in space.

    Raises ProblemError for backward diffusion. An equation with several rates, or with an integral, is not judged.
    """
    evolving = {
        jet.field for equation in statement.equations for jet in jet_variables(equation.residual) if jet.order(TIME)
    }
    for equation in statement.equations:
        used = jet_variables(equation.residual)
        rates = [jet for jet in used if jet.order(TIME)]
        if len(rates) != 1 or rates[0] != JetVariable(rates[0].field, (TIME,)) or nonlocal_terms(equation.residual):
            continue
        # Another field may bring in higher derivatives, which would decide instead.
        others = [jet for jet in used if jet.field != rates[0].field and not jet.at]
        if not any(jet.derivative or jet.field not in evolving for jet in others):
            for name in statement.space:
                _check_along(statement, equation, rates[0], name)


def _check_along(statement: Statement, equation: Relation, rate: JetVariable, name: str) -> None:
    """Raises ProblemError if the highest derivative along a coordinate makes short waves grow anywhere."""
    order = max(jet.order(name) for jet in jet_variables(equation.residual) if not jet.at)
    top = JetVariable(rate.field, (name,) * order)
    if not order or order % 2 or any(jet_variables(factor_of(equation, jet)) for jet in (rate, top)):
        return
    capacity = coefficient(statement, equation, rate)
    spreading = coefficient(statement, equation, top)
    narrow = statement.with_parameters_of(equation.residual)
    for direction in marching_directions(statement, rate.field):
        # With a*u_t + b*u_x...x = 0, the mode exp(ikx) grows at the rate -(b/a)*(-1)^(order/2)*k^order.
        sign = -direction * (-1) ** (order // 2)
        growth = sign * factor_of(equation, rate) * factor_of(equation, top)
        for point in domain_points(narrow, {}, _SAMPLES) + examples(narrow, {}, None, [growth]):
            if sign * capacity(point) * spreading(point) > 0:
                term = f"{rate.field}_{name * order}"
                place = place_text({coordinate: point[coordinate] for coordinate in equation.free})
                remedy = f"Check the sign of the {term} term"
                remedy += "." if direction > 0 else f", or give {rate.field} at the first time instead."
                raise ProblemError(
                    f"this is diffusion backwards in time (at {place}, for one): as {TIME} "
                    f"{'rises' if direction > 0 else 'falls'} from the data, the finest ripples grow fastest, "
                    f"so no answer can be trusted. {remedy}",
                    equation.origin,
                )

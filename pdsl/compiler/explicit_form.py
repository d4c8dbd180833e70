"""Equations in time, solved for their highest rates, as explicit steps need them.

The plan pairs fields with equations. Its `march` is the stepping in time, with each field's order in time, and the
highest of those as `depth`. Its `grid` lists the other coordinates. A jet variable is a field or one of its
derivatives, taken as a plain symbol.
"""

import sympy
from sympy import Expr

from pdsl.compiler.orders import Unsupported
from pdsl.compiler.plan import Plan
from pdsl.language.symbols import JetVariable, jet_variables, nonlocal_terms, partial


def highest_rates(plan: Plan) -> dict[str, Expr]:
    """Each field's highest derivative in time, in terms of the lower ones. Raises Unsupported without such a form."""
    march = plan.march
    if march is None or 0 in march.orders.values():
        raise Unsupported("explicit steps need an initial-value problem with no algebraic field")
    if any(field.coordinates != plan.grid for field in plan.fields.values()):
        raise Unsupported("explicit steps need all fields to have the same coordinates")
    rates = {}
    for equation in plan.lowered.equations:
        tops = [
            jet for jet in jet_variables(equation.residual) if jet.order(march.coordinate) >= march.orders[jet.field]
        ]
        alone = len(tops) == 1 and set(tops[0].derivative) == {march.coordinate} and not tops[0].at
        if (
            not alone
            or tops[0].field in rates
            or (mass := partial(equation.residual, tops[0].symbol)).has(tops[0].symbol)
        ):
            raise Unsupported(f"{equation.origin.cite()} does not give one derivative in time explicitly")
        rates[tops[0].field] = -equation.residual.xreplace({tops[0].symbol: sympy.S.Zero}) / mass
    return {name: rates[name] for name in plan.fields}


def solved_for_rates(plan: Plan) -> dict[str, Expr]:
    """`highest_rates`, if all fields are of one order, so that the state and its derivatives have one shape."""
    if plan.march is None or set(plan.march.orders.values()) != {plan.march.depth}:
        raise Unsupported("explicit steps need an initial-value problem whose fields are all of one order in time")
    return highest_rates(plan)


def first_order(plan: Plan) -> dict[JetVariable, Expr]:
    """A system of ODEs as the rate of each of its variables: the fields, and then their lower derivatives.

    Raises Unsupported for anything else. The plan's `surplus` are conditions that a solution is only checked against.
    """
    rates, march = highest_rates(plan), plan.march
    if march is None or plan.grid or plan.surplus or any(map(nonlocal_terms, rates.values())):
        raise Unsupported("it is not a plain system of ODEs")
    variables = [
        JetVariable(name, (march.coordinate,) * order) for name in rates for order in range(march.orders[name])
    ]
    return {
        jet: rates[jet.field]
        if len(jet.derivative) == march.orders[jet.field] - 1
        else jet.differentiated(march.coordinate).symbol
        for jet in sorted(variables, key=lambda jet: len(jet.derivative))
    }

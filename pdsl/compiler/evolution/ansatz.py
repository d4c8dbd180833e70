"""Builds the values given on faces into trial functions, known + factor * network, and leaves the rest as rows.

A face is a side of the box. A condition that is not built in becomes rows of a penalty in the normal equations. A
`Scale` has a field's typical level, `offset`, and its typical variation about that, `size`.
"""

from dataclasses import dataclass, replace

import sympy
from sympy import Expr

from pdsl.compiler.discontinuities.breaks import switches
from pdsl.compiler.enclosure.zeros import coordinate_box, largest_magnitude
from pdsl.compiler.evolution.form import EvolutionForm, solved_for_value
from pdsl.compiler.residuals.boundary_functionals import NoTrialFunction
from pdsl.compiler.residuals.trial import trial_functions
from pdsl.compiler.scales import Scale
from pdsl.language.statement import TIME, Relation, Statement
from pdsl.language.symbols import JetVariable, jet_variables, nonlocal_terms, partial


@dataclass(frozen=True)
class Ansatz:
    """A field as `known + factor * network`, which meets the conditions `built_in` whatever the network is.

    `factor` does not depend on time, and its largest magnitude is about `size`.
    """

    known: Expr
    factor: Expr
    size: float
    built_in: tuple[Relation, ...] = ()


def ansatz(form: EvolutionForm, name: str, scale: Scale) -> Ansatz:
    """The ansatz of one field. Where its values on faces cannot be built in smoothly, it is only a scaled network."""
    statement = form.statement
    walls = tuple(item for item in form.conditions if _gives_a_face(statement, item, name))
    plain = Ansatz(sympy.Float(scale.offset), sympy.Float(scale.size), scale.size)
    if not walls:
        return plain
    # Without an equation to look at, the trial function keeps its product form even where corners are rough.
    blank = replace(form.equations[name], residual=sympy.S.Zero, written=sympy.S.Zero)
    alone = replace(statement, fields={name: statement.fields[name]}, equations=(blank,), conditions=walls, guess={})
    try:
        expression = trial_functions(alone)[name].expression
    except NoTrialFunction:
        return plain
    network = JetVariable(name)
    if jet_variables(expression) != [network] or any(s.depends_on != {TIME} for s in switches(statement, expression)):
        return plain  # no point would see a kink in the known part, and the answer would be wrong
    factor = partial(expression, network.symbol)
    factor *= scale.size / largest_magnitude(statement, factor, coordinate_box(statement))
    return Ansatz(expression.xreplace({network.symbol: sympy.S.Zero}), factor, scale.size, walls)


def _gives_a_face(statement: Statement, relation: Relation, name: str) -> bool:
    """Whether the condition gives this field's value, as a plain formula, on one whole face of the box."""
    given = solved_for_value(relation)
    on_a_face = len(relation.fixed) == 1 and all(v in statement.domain[c] for c, v in relation.fixed.items())
    return bool(given and given[0] == name and on_a_face and relation.where == 1 and not nonlocal_terms(given[1]))

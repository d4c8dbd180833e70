"""Impulses, or Dirac deltas. Each is held as the unexpanded derivative of a step, `Diff(step, x)`."""

from collections.abc import Sequence

from sympy import Expr

from pdsl.language.symbols import Diff, Floor, If, is_kink, jet_variables


def holds_point_source(written: Expr, space: Sequence[str]) -> bool:
    """Whether one term has impulses along two or more coordinates of space, as delta(x)*delta(y) does."""
    if len(space) < 2 or not written.has(If, Floor):
        return False
    return any(len(along.intersection(space)) > 1 for along in impulse_directions(written))


def impulse_directions(written: Expr) -> set[frozenset[str]]:
    """For each term of the expression multiplied out, the coordinates along which it differentiates a step."""
    if written.func == Diff:
        operand, coordinate = written.args
        steps = [step for step in operand.atoms(If, Floor) if step.args[0].has(coordinate) and not is_kink(step)]
        own = {coordinate.name} if steps and not jet_variables(operand) else set()
        return {along | own for along in impulse_directions(operand)}
    found = {frozenset[str]()}
    for part in written.args:
        inner = impulse_directions(part)
        found = {first | second for first in found for second in inner} if written.is_Mul else found | inner
    return found

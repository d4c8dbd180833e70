"""Which fields are the velocity of a flow, or the displacement of a solid. The equations tell, and no name does.

A jet variable is a field or one of its derivatives, and its `derivative` lists the coordinates of differentiation.
"""

from dataclasses import dataclass
from functools import lru_cache

from sympy import Expr

from pdsl.language.build import parse_components
from pdsl.language.errors import ProblemError
from pdsl.language.statement import Statement
from pdsl.language.symbols import JetVariable, jet_variables


@dataclass(frozen=True)
class VectorField:
    """An expression for each coordinate of space, and the user's `text` for them all."""

    text: str
    components: tuple[Expr, ...]

    @classmethod
    def parse(cls, statement: Statement, text: str) -> "VectorField":
        """The vector that a user's text stands for. Raises ProblemError for a scalar or a tensor."""
        components = parse_components(statement, text)
        if not isinstance(components, tuple) or any(isinstance(part, tuple) for part in components):
            raise ProblemError(f"'{text}' is not a vector, such as grad(T) or [u, v].")
        return cls(text, components)


def velocity_of(statement: Statement) -> VectorField | None:
    """The fields that an equation of continuity holds: each differentiated along its own coordinate, and no other."""
    for equation in statement.equations if len(statement.space) > 1 else ():
        jets = jet_variables(equation.residual)
        along = {jet.derivative: jet.field for jet in jets if jet.derivative}
        names = [along.get((coordinate,)) for coordinate in statement.space]
        is_divergence = sum(bool(jet.derivative) for jet in jets) == len(names) == len(set(names) - {None})
        if is_divergence and all(jet.field in names for jet in jets):
            return _vector_of(statement, [str(name) for name in names])
    return None


def displacement_of(statement: Statement) -> VectorField | None:
    """The fields that the equations couple by mixed second derivatives, as those of elasticity do: one a coordinate."""
    space = statement.space
    if len(space) < 2 or velocity_of(statement):
        return None
    mixed = set()
    for equation in statement.equations:
        jets = jet_variables(equation.residual)
        mixed |= {jet.field for jet in jets if len(set(jet.derivative) & set(space)) == 2}
    if len(mixed) != len(space):
        return None
    for components in statement.tensors.values():
        names = [jet.field for jet in map(_as_field, components) if jet]
        if set(names) == mixed:
            return _vector_of(statement, names)
    return _vector_of(statement, [name for name in statement.fields if name in mixed])


@lru_cache(maxsize=8)
def vector_groups(statement: Statement) -> list[list[str]]:
    """The fields of each vector whose components are plain fields, which therefore share their unit."""
    if len(statement.space) < 2 or len(statement.fields) < 2:
        return []
    found = [own.components for own in (velocity_of(statement), displacement_of(statement)) if own]
    groups = [[*map(_as_field, components)] for components in (*found, *statement.tensors.values())]
    return [[jet.field for jet in group if jet] for group in groups if all(group)]


@lru_cache(maxsize=8)
def pressures_of(statement: Statement) -> list[str]:
    """The fields that enforce a flow's continuity: each equation holds at most one of their slopes, and no more."""
    if velocity_of(statement) is None:
        return []
    slopes = {(name,) for name in statement.space}

    def is_pressure(name: str) -> bool:
        held = [
            {jet.derivative for jet in jet_variables(equation.residual) if jet.field == name and jet.derivative}
            for equation in statement.equations
        ]
        return set().union(*held) == slopes and all(len(own) <= 1 for own in held)

    return list(filter(is_pressure, statement.fields))


def _as_field(component: object) -> JetVariable | None:
    """The component's jet variable if it is a plain field, neither differentiated nor pinned to a place."""
    jet = JetVariable.of(component) if isinstance(component, Expr) and component.is_Symbol else None
    return jet if jet and not jet.derivative and not jet.at else None


def _vector_of(statement: Statement, fields: list[str]) -> VectorField:
    """The vector of these fields, under the name that the problem defines for it, if there is one."""
    components = tuple(JetVariable(name).symbol for name in fields)
    defined = [name for name, own in statement.tensors.items() if own == components]
    return VectorField(defined[0] if defined else f"[{', '.join(fields)}]", components)

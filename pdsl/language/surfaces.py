"""The names that may follow `on`, and the terms that have a meaning only on a surface.

Those terms are the normal and `jump(...)`. A part is a named subdomain, whose boundary has the domain on both sides.
A jump holds `outer` jet variables: symbols for a field or its derivative just outside the part. The `scope` holds
the problem's declared names and works out their values.
"""

from collections.abc import Sequence

from sympy import Expr, S

from pdsl.language.environment import Environment
from pdsl.language.errors import ProblemError, suggestion
from pdsl.language.statement import BOUNDARY, BOX
from pdsl.language.symbols import SpaceIntegral, jet_variables, normal, symbols_in


def check_surface_name(scope: Environment, name: str) -> bool:
    """Raises ProblemError unless `on` may take the name. Returns whether it is a part.

    `BOX` and `BOUNDARY` are the built-in names of the bounding box's faces and of the whole boundary. `note_placing`
    records any fitted unknowns that move the part.
    """
    mesh = scope.names.mesh
    if mesh is not None and name == BOX and name not in mesh.surfaces:
        raise ProblemError("a mesh has no box. Name a surface, or write 'on boundary where ...'.")
    if name in scope.names.boundaries:
        return False
    if (level := scope.part(name)) is not None:
        scope.used.add(name)
        scope.note_placing(level)
        return True
    if scope.names.kinds.get(name) == "defined name":
        raise ProblemError(
            f"'{name}' is not a part: that is an inequality in the coordinates of space, with no field and no t."
        )
    parts = [*scope.names.volumes, *(other for other in scope.source.get("define", ()) if _is_part(scope, other))]
    known = list(dict.fromkeys([*scope.names.boundaries, *parts]))
    hint = suggestion(name, known) or f" After 'on' comes one of: {', '.join(known)}."
    if mesh is not None and not mesh.surfaces:
        hint += f" The mesh names no surfaces, so pick one by its place: 'on {BOUNDARY} where x <= 0'."
    raise ProblemError(f"unknown boundary '{name}'.{hint}")


def _is_part(scope: Environment, name: str) -> bool:
    """Whether a defined name is a part. It serves hints, so a faulty definition gives False and no error."""
    try:
        return scope.part(name) is not None
    except ProblemError:
        return False


def holds_normals(expression: Expr, space: Sequence[str]) -> bool:
    """Whether it uses the normal of the surface on which it is taken. An integral has a surface of its own."""
    normals = set(map(normal, space))
    return any(not normals.isdisjoint(symbols_in(part)) for part in _outside_integrals(expression))


def holds_jumps(expression: Expr) -> bool:
    return any(jet.outer for part in _outside_integrals(expression) for jet in jet_variables(part))


def refuse_normals(expression: Expr, space: Sequence[str]) -> None:
    """Raises ProblemError if an expression that is not taken on a surface uses the normal."""
    if holds_normals(expression, space):
        raise ProblemError(
            "normal or dn has a meaning only in a condition on the boundary, as in 'dn(u) = 0 on boundary', "
            "or in an integral over it."
        )


def refuse_two_sided_normals(scope: Environment, surface: str, expression: Expr) -> None:
    """Raises ProblemError if the normal is used on a named surface inside a mesh, which has no outward side."""
    mesh = scope.names.mesh
    is_inner = mesh is not None and surface != BOUNDARY and surface in mesh.surfaces and mesh.is_inner(surface)
    if is_inner and holds_normals(expression, scope.names.space):
        raise ProblemError(
            f"{surface} lies inside the mesh, so its normal could point either way. "
            "After 'on', name the volume that it points out of, and narrow that with 'where' if need be."
        )


def refuse_jumps(expression: Expr) -> None:
    """Raises ProblemError if an expression that is not taken on the boundary of a part holds a jump."""
    if holds_jumps(expression):
        raise ProblemError(
            "jump has a meaning only on the boundary of a part, which is an inequality under 'define' or a volume of "
            "the mesh, as in 'jump(T) = R*k*dn(T) on liner'."
        )


def _outside_integrals(expression: Expr) -> list[Expr]:
    """Pieces that together hold all of the expression but its integrals over space."""
    if isinstance(expression, SpaceIntegral):
        return [S.Zero]
    if not expression.has(SpaceIntegral):
        return [expression]
    return [piece for part in expression.args for piece in _outside_integrals(part)]

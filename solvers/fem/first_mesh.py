"""The discretisation that a solve begins with, and the check that it leaves no field free to float.

A field floats if its level, or additive constant, is left open. A body is a connected group of the mesh's
subdomains, and a piece is a patch of its boundary or of an interface, between the subdomains `behind` and `ahead`. A
`Point` holds a batch of vectors of unknowns and of their time derivatives, with a time. A march is an integration in
time. `varying` names the parameters that a fit or a batch will change.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
from scipy.sparse.csgraph import connected_components

from pdsl.compiler.meshing import labelled_mesh
from pdsl.compiler.point import Point
from pdsl.compiler.scales import field_scales
from pdsl.compiler.weak.conditions import PENALTY
from pdsl.compiler.weak.form import WeakForm
from pdsl.compiler.weak.incompressibility import nearly_incompressible, with_pressures
from pdsl.compiler.weak.lowering import weak_form
from pdsl.compiler.weak.plan import Role, weak_plan
from pdsl.fields.base import Floats
from pdsl.language.errors import ProblemError
from pdsl.language.statement import TIME, Statement
from pdsl.language.symbols import symbols_in
from pdsl.numerics.bisection import current_watch
from pdsl.numerics.mesh.mesh import FACETS_PER_CELL
from pdsl.numerics.mesh.reference import Indices
from pdsl.solvers.fem.adaptivity import first_recipe
from pdsl.solvers.fem.discretisation import Galerkin
from pdsl.solvers.fem.mesh import MeshRecipe, RefinedMesh

_UNNOTICED = 1e-12  # of the terms of a row: a smaller change is rounding
_LOWEST_ORDER = 2  # that has a pressure


def first_form(statement: Statement, size: float, varying: Collection[str]) -> WeakForm:
    """The weak form on a coarse mesh. Raises ProblemError if the shape or the conditions are at fault.

    `size` is the largest element's, as a fraction of the domain. `current_watch` lets the deadline stop the mesher.
    """
    plan = weak_plan(statement)  # whose statement may have further fields and other conditions
    mesh = labelled_mesh(plan.statement, size, current_watch())
    solids = nearly_incompressible(plan, [subdomain.point for subdomain in mesh.subdomains])
    form = weak_form(with_pressures(plan, solids), mesh, varying)
    _check_levels(form)
    return form


def first_discretisation(form: WeakForm, tol: float, order: int | None) -> Galerkin:
    """Returns the discretisation of the first solve, with a degree and a grading that suit `tol`. `order` sets the
    degree.
    """
    recipe = first_recipe(form, tol)
    return Galerkin.on(form, replace(recipe, order=order or recipe.order, bisections=_corner_cuts(form)))


def _corner_cuts(form: WeakForm) -> tuple[Indices, ...]:
    """A round of bisection for the tetrahedra with a pressure that are held on three faces, if there are any.

    Such a cell has fewer free velocities than pressures of its own, which are then left undetermined.
    """
    if len(form.plan.grid) < 3 or not form.plan.having(Role.PRESSURE):
        return ()
    mesh = RefinedMesh(form.mesh, MeshRecipe(_LOWEST_ORDER))
    sliding = [part for part in form.equations if any(PENALTY in symbols_in(term) for term in part.terms.values())]
    pieces = {name for part in (*form.constraints, *sliding) for name in part.regions}
    held = np.intersect1d(mesh.facets_on(pieces), mesh.cells.boundary) if pieces else np.empty(0, np.intp)
    corners = mesh.converter.elements[np.bincount(held // FACETS_PER_CELL, minlength=len(mesh.cells)) >= 3]
    return (corners,) if len(corners) else ()


def _check_levels(form: WeakForm) -> None:
    """Raises if a constant can be added to a field, in one of the separate bodies, and no row would notice.

    On the coarse mesh, it compares the Jacobian's response to such a constant with that to a random change of the same
    unknowns.
    """
    suspects = list(_unanchored(form))
    if not suspects:
        return
    statement = form.plan.statement
    system = Galerkin.on(form, MeshRecipe(_LOWEST_ORDER))
    state = np.zeros((1, system.size))
    if not system.linear:  # at a state in general position, since a coefficient may vanish at a plain one
        scales = field_scales(statement)
        state += system.uniform({name: scale.offset for name, scale in scales.items()})
        sizes = system.spread({name: scale.size for name, scale in scales.items()})
        state += sizes * np.random.default_rng(0).uniform(0, 0.1, system.size)
    rates = form.plan.march.depth + 1 if form.plan.march else 1
    jacobian = system.linearise(Point([state] * rates, sum(statement.domain.get(TIME, (0.0,))) / 2))
    uneven = np.random.default_rng(0).uniform(size=system.size)
    for name, body in suspects:
        level = _one_in(system, name, body)
        change, usual = (np.abs(jacobian.product([own[None]] * rates)).max() for own in (level, level * uneven))
        if change <= _UNNOTICED * usual:
            raise _floating(form, name, body)


def _unanchored(form: WeakForm) -> Iterator[tuple[str, list[int]]]:
    """Each field, with the subdomains of a body on which no condition gives its value.

    These are only suspects, since a Robin condition or a source may fix the level too. In a march the initial state
    does, for all fields but a pressure.
    """
    subdomains = form.mesh.subdomains
    touches = np.eye(len(subdomains))
    for piece in form.mesh.pieces:
        touches[subdomains.index(piece.behind), subdomains.index(piece.ahead or piece.behind)] = 1
    count, bodies = connected_components(touches, directed=False)
    held = {(name, bodies[subdomains.index(piece.behind)]) for piece in form.mesh.pieces for name in form.given(piece)}
    steady = form.plan.having(Role.PRESSURE) if form.plan.march else form.plan.having(Role.DIFFUSING, Role.PRESSURE)
    for name in steady:
        for body in range(count):
            if (name, body) not in held and name in form.plan.statement.fields:  # a solid's own pressure never floats
                yield name, np.flatnonzero(bodies == body).tolist()


def _one_in(system: Galerkin, name: str, body: list[int]) -> Floats:
    """The state in which a field is 1 in these subdomains, and all else is zero."""
    basis = system.space.bases[name]
    inside = np.isin(system.mesh.subdomains[basis.inner_points.cells], body)
    state = np.zeros(system.size)
    state[system.columns[name]] = basis.one * basis.fit(inside[None].astype(float))[0].round()
    return state


def _floating(form: WeakForm, name: str, body: list[int]) -> ProblemError:
    """Returns the error for a field whose level is open in a body, with a condition that would fix it."""
    statement = form.plan.statement
    point = form.mesh.subdomains[body[0]].point
    place = ", ".join(f"{point[own]:.4g}" if own in point else own for own in statement.fields[name])
    where = "" if len(body) == len(form.mesh.subdomains) else " in a body that touches no other, and is free to move"
    return ProblemError(
        f"{name} is fixed only up to a constant{where}, since only its derivatives are prescribed. "
        f"Add a condition on its value, such as {name}({place}) = 0."
    )

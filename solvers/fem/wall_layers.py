"""Foresees the layers that grow from a wall, at the start of a march, if its condition is not the initial state's.

Such a layer begins with no width, so bisection would follow it only with very many cells.

A march is an integration in time. A wall is a piece (a named patch) of the boundary. A
`MeshRecipe` says how to make the mesh: it has `layers` of geometric grading toward corners and its `walls`. A `Point`
holds states, which are vectors of unknowns, with a time. `spread` gives each unknown the number of its field.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from pdsl.compiler.levelsets import Mask
from pdsl.compiler.meshing import Piece
from pdsl.compiler.point import Point
from pdsl.compiler.scales import field_scales
from pdsl.compiler.weak.plan import Role
from pdsl.fields.base import Floats
from pdsl.solvers.fem.mesh import MeshRecipe

if TYPE_CHECKING:
    from pdsl.solvers.fem.discretisation import Galerkin

_TELLING = 0.01  # of a field's likely size: a smaller difference at a wall makes a layer that bisection can follow
_TELLING_FLUX = 0.05  # of that size: the same for the change that a flux makes across one cell
_MORE_FOR_A_STEP = {2: 1, 3: 2}  # layers than a corner has, since a step leaves an error along the whole wall
_LAYERS_FOR_A_RAMP = 2  # a value that sets in gradually has hardly begun while its layer is thinner


def with_wall_layers(system: "Galerkin", point: Point) -> MeshRecipe | None:
    """Returns a recipe that is graded toward the walls at which layers will grow, or None if no wall needs that.

    `point` has the initial state, and a time well into the march. A wall's value may differ from that state at once (a
    step), or only later, while the state is uniform (a ramp). A sudden flux changes the value as gradually.
    """
    march = system.plan.march
    recipe = system.mesh.recipe
    if not march or not system.mesh.can_grade:
        return None
    if system.mesh.dimension == 3 and len(system.space.bases) > 1:  # NGSolve has crashed on a solid with such layers
        return None
    start = point._replace(time=np.array([march.start]))
    if sudden := _departing_walls(system, start):
        walls = (*sudden, *_forced_walls(system, start))
        return replace(recipe, walls=walls, layers=recipe.layers + _MORE_FOR_A_STEP[system.mesh.dimension])
    sizes = _likely_sizes(system)
    is_at_rest = (system.spread(system.deviations(point.states[0])) <= _TELLING * sizes).all()
    if gentle := (*(_departing_walls(system, point) if is_at_rest else ()), *_forced_walls(system, start)):
        return replace(recipe, walls=gentle, layers=min(recipe.layers, _LAYERS_FOR_A_RAMP))
    return None


def _likely_sizes(system: "Galerkin") -> np.ndarray:
    """For each unknown, how much its field is likely to vary."""
    return system.spread({name: scale.size for name, scale in field_scales(system.plan.statement).items()})


def _departing_walls(system: "Galerkin", point: Point) -> tuple[str, ...]:
    """The pieces at most of whose vertices the state is far from the value that is given at the point's time.

    A Dirichlet row's residual is compared with what a uniform change of the field by its likely size would make of it.
    """
    if not system.form.constraints:
        return ()
    unit_rows = system.linearise(point).product([(_likely_sizes(system) * system.uniform(_ones(system)))[None]])[0]
    is_off = np.abs(system.residual(point)[0]) > _TELLING * np.abs(unit_rows)
    return _pieces_with(system, is_off, system.form.given)


def _forced_walls(system: "Galerkin", point: Point) -> tuple[str, ...]:
    """The pieces through which the conditions drive a flux that is strong, and that the state does not yet carry.

    The residual at a vertex is then mostly that flux. Over the diagonal of the Jacobian, it is about the change that
    the flux will make across one cell. A wave carries such a change away, and leaves no layer. In a plane a
    higher degree meets such a layer more cheaply.
    """
    if not system.plan.march or system.plan.march.depth > 1 or system.mesh.dimension < 3:
        return ()
    fluxes = np.abs(system.assembler.surface_residual(point))
    if not fluxes.any():
        return ()
    stiffness = np.abs(system.space.scipy_matrix(system.derivatives(point).entries[0]).diagonal())
    is_unmet = np.abs(system.residual(point)[0]) > fluxes / 2
    is_off = is_unmet & (fluxes > _TELLING_FLUX * stiffness * _likely_sizes(system))
    diffusing = set(system.plan.having(Role.DIFFUSING))
    forced = {name for part in system.form.equations if part.sign is not None for name in part.regions}
    return _pieces_with(
        system, is_off, lambda piece: diffusing - system.form.given(piece) if piece.name in forced else set()
    )


def _ones(system: "Galerkin") -> Floats:
    return np.ones(len(system.columns))


def _pieces_with(system: "Galerkin", flags: Mask, fields_on: Callable[[Piece], set[str]]) -> tuple[str, ...]:
    """The pieces at most of whose vertices one of their fields is flagged."""
    is_vertex = system.uniform(_ones(system)) > 0
    mesh = system.form.mesh
    walls = []
    for piece in mesh.pieces:
        subdomain = mesh.subdomains.index(piece.behind)
        on_piece = [system.space.unknowns_on((piece.name,), name, subdomain) for name in fields_on(piece)]
        if any(flags[own[is_vertex[own]]].mean() > 1 / 2 for own in on_piece):
            walls.append(piece.name)
    return tuple(walls)

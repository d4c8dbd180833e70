"""Foresees the layers that grow from a wall, at the start of a march, when its value is not the initial state's.

Such a layer begins with no width, so bisection would follow it only with very many cells.

A march is an integration in time. A wall is a piece (a named patch) of the boundary with a Dirichlet condition. A
`MeshRecipe` says how to make the mesh: it has `layers` of geometric grading toward corners and its `walls`. A `Point`
holds states, which are vectors of unknowns, with a time. `spread` gives each unknown the number of its field.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from pdsl.compiler.point import Point
from pdsl.compiler.scales import field_scales
from pdsl.solvers.fem.mesh import MeshRecipe

if TYPE_CHECKING:
    from pdsl.solvers.fem.discretisation import Galerkin

_TELLING = 0.01  # of a field's likely size: a smaller difference at a wall makes a layer that bisection can follow
_MORE_FOR_A_STEP = {2: 1, 3: 2}  # layers than a corner has, since a step leaves an error along the whole wall
_LAYERS_FOR_A_RAMP = 2  # a value that sets in gradually has hardly begun while its layer is thinner


def with_wall_layers(system: "Galerkin", point: Point) -> MeshRecipe | None:
    """Returns a recipe that is graded toward the walls at which layers will grow, or None if no wall needs that.

    `point` has the initial state, and a time well into the march. A wall's value may differ from that state at once (a
    step), or only later, while the state is uniform (a ramp).
    """
    march = system.plan.march
    recipe = system.mesh.recipe
    if not march or not system.mesh.can_grade or not system.form.constraints:
        return None
    if system.mesh.dimension == 3 and len(system.space.bases) > 1:  # NGSolve has crashed on a solid with such layers
        return None
    if sudden := _departing_walls(system, point._replace(time=np.array([march.start]))):
        return replace(recipe, walls=sudden, layers=recipe.layers + _MORE_FOR_A_STEP[system.mesh.dimension])
    sizes = _likely_sizes(system)
    is_at_rest = (system.spread(system.deviations(point.states[0])) <= _TELLING * sizes).all()
    if is_at_rest and (ramped := _departing_walls(system, point)):
        return replace(recipe, walls=ramped, layers=min(recipe.layers, _LAYERS_FOR_A_RAMP))
    return None


def _likely_sizes(system: "Galerkin") -> np.ndarray:
    """For each unknown, how much its field is likely to vary."""
    return system.spread({name: scale.size for name, scale in field_scales(system.plan.statement).items()})


def _departing_walls(system: "Galerkin", point: Point) -> tuple[str, ...]:
    """The pieces at most of whose vertices the state is far from the value that is given at the point's time.

    A Dirichlet row's residual is compared with what a uniform change of the field by its likely size would make of it.
    """
    ones = system.uniform(np.ones(len(system.columns)))
    unit_rows = system.linearise(point).product([(_likely_sizes(system) * ones)[None]])[0]
    is_off = np.abs(system.residual(point)[0]) > _TELLING * np.abs(unit_rows)
    mesh = system.form.mesh
    walls = []
    for piece in mesh.pieces:
        subdomain = mesh.subdomains.index(piece.behind)
        on_piece = [system.space.unknowns_on((piece.name,), name, subdomain) for name in system.form.given(piece)]
        if any(is_off[own[ones[own] > 0]].mean() > 1 / 2 for own in on_piece):
            walls.append(piece.name)
    return tuple(walls)

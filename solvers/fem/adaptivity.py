"""Whether to meet the error of each cell by a higher degree, by layers or by bisection.

Cells are marked as by W. Dörfler, SIAM J. Numer. Anal. 33 (1996).

A `MeshRecipe` tells how to make a mesh from the coarse one: by rounds of bisection, then by `layers` of geometric
grading toward singular places and toward the boundary pieces in `walls`, with polynomials of degree `order`. A
cell's parent is the element that it was part of before the grading, and its depth is how many layers it lies below
that. A piece is a named patch of the boundary. `mesh.widths` has each cell's principal widths, the least first, as
shares of the domain.

A pass is one solve of the whole problem at one accuracy. An indicator is a cell's squared error over the squared
error that is allowed in all, so a sum of one is just enough. Its `layered` part is that which varies only with the
distance from one of the cell's facets, as in a boundary layer.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from pdsl.compiler.audit.defect import Defect
from pdsl.compiler.levelsets import Mask
from pdsl.compiler.weak.form import WeakForm
from pdsl.compiler.weak.plan import Role
from pdsl.fields.base import Floats
from pdsl.numerics.mesh.reference import Indices
from pdsl.solvers.fem.mesh import GRADING, NARROWEST, MeshRecipe, RefinedMesh

# By dimension. Beyond the first of these degrees, smaller cells are the cheaper way to resolve a solution. Beyond the
# second, rounding and the cost of a cell outweigh what a pass gains.
_WORTHWHILE_ORDER = {1: 8, 2: 7, 3: 6}
_HIGHEST_ORDER = {1: 14, 2: 12, 3: 8}
_WORTHWHILE_IN_EACH_STEP = 6  # for layered error, which a degree lowers little, if each step must be factorised
_MORE_IN_A_LAYER = {1: 0, 2: 2, 3: 1}  # degrees that are worthwhile there, where bisection does not help
_DOUBLE_STEP_BELOW = {1: 14, 2: 6, 3: 0}  # a pass raises a lower degree by two, since that costs little
_LAYER_STEP = {1: 0, 2: 2, 3: 1}  # at a time
_LOWEST_FIRST_ORDER = 4  # on a line or in a plane, which suits as many digits
_FIRST_SLACK = 1.5  # on the first pass's target, where a needless refinement costs as much as a further pass
_LEFT_UNMARKED = 0.4  # of the squared error that is allowed
_LEAST_MARKED = 1e-3  # of the worst indicator: a cell below it may only echo that one's error
_WIDESPREAD = {1: 0.5, 2: 0.2, 3: 0.04}  # the share of marked elements beyond which a degree costs less than bisection
_FAR_FROM_RESOLVED = 100  # the sum of the indicators, beyond which boundary layers are looked for
_LINED = 0.6  # a piece with such a layer has this share of its elements marked
_LAYERED = 0.75  # of their error, which a smooth solution seldom has by chance
_TELLING = 0.2  # of the worst element's error: a piece whose elements have less may only end in another's layer
_LEAST_LINING = 6  # elements, and
_ROUNDS_BEFORE_LAYERS = 2  # of bisection, after which the marks alone show a layer


def first_recipe(form: WeakForm, tol: float) -> MeshRecipe:
    """Returns the recipe of the first pass, which meets `tol` on most problems.

    The degree and the layers grow with the digits that are asked for. A system, in which several fields diffuse, starts
    at a degree at which a solid does not lock. In three dimensions, where they cost most, both are lower, and the pass
    may miss its target by a `slack`. A march has such room already, at early times. One that factorises at each step
    gets it all the same, since a mesh that is refined for its worst instant serves all later steps.

    Among the layers at a singular corner a degree only divides the error by three, so each digit takes two. One steady
    field in a plane starts there at once, with the same slack.
    """
    dimension = len(form.plan.grid)
    is_system = len(form.plan.having(Role.DIFFUSING)) > 1
    is_march = bool(form.plan.march)
    has_corners = len(form.mesh.singular_points) > 0
    digits = round(-math.log10(tol))
    if dimension == 3:
        order = int(np.clip(digits - 1, 3 if is_system else 2, 4))
        return MeshRecipe(order, max(digits // 2, 1), slack=1.0 if is_march else _FIRST_SLACK)
    if dimension == 2 and has_corners and digits > _LOWEST_FIRST_ORDER and not (is_system or is_march):
        return MeshRecipe(min(2 * digits - _LOWEST_FIRST_ORDER, _WORTHWHILE_ORDER[2] + 1), digits, slack=_FIRST_SLACK)
    order = int(np.clip(digits, _LOWEST_FIRST_ORDER, _WORTHWHILE_ORDER[dimension]))
    layers = max(digits, 2) if dimension == 2 else 0
    return MeshRecipe(order, layers, slack=_FIRST_SLACK if _factorises_each_step(form) else 1.0)


def _factorises_each_step(form: WeakForm) -> bool:
    """Whether it is a march in a plane whose Jacobian changes, as that of a flow does."""
    return len(form.plan.grid) == 2 and bool(form.plan.march) and not form.has_constant_matrices


def refined_recipe(mesh: RefinedMesh, indicators: Floats, layered: Floats, form: WeakForm) -> MeshRecipe | None:
    """Returns the recipe that meets these indicators by wall layers, more layers, a higher degree or bisection.

    It is None if the indicators sum to less than one, or if no cell that matters can be cut.

    Dörfler's marking leaves out the cells with the least errors, up to `_LEFT_UNMARKED` in all. The place of the worst
    cell then decides: in the last layer it asks for more layers, and in an outer one for a higher degree. If the
    form has ramps for fronts, cells along a wall may be marked for one of those, and get no wall layers.
    """
    indicators = np.where(mesh.widths[:, 0] > NARROWEST, np.nan_to_num(indicators), 0.0)
    if not indicators.sum() > 1:
        return None
    ascending = np.argsort(indicators)
    marked = np.zeros(len(indicators), bool)
    marked[ascending] = np.cumsum(indicators[ascending]) > _LEFT_UNMARKED
    marked &= indicators > _LEAST_MARKED * indicators.max()
    recipe = mesh.recipe
    if not form.unramped and (walls := _lined_pieces(mesh, indicators, layered, marked)):
        return replace(recipe, walls=(*recipe.walls, *walls))
    worst = indicators.argmax()
    depth = mesh.depths(np.array([worst]))[0]
    if depth > _innermost_depth(recipe):
        return replace(recipe, layers=recipe.layers + _layers_to_add(mesh, indicators))
    # Bisecting its parent would leave a layer as steep as it is. But the outermost along a wall holds a smooth tail.
    is_in_a_layer = depth > _innermost_depth(replace(recipe, layers=2 if recipe.walls and mesh.dimension == 2 else 1))
    is_widespread = len(np.unique(mesh.parents(marked))) > _WIDESPREAD[mesh.dimension] * mesh.parent_count
    is_poor_value = _factorises_each_step(form) and layered[worst] > _LAYERED * indicators[worst]
    worthwhile = _WORTHWHILE_IN_EACH_STEP if is_poor_value else _WORTHWHILE_ORDER[mesh.dimension]
    worthwhile += is_in_a_layer * _MORE_IN_A_LAYER[mesh.dimension]
    if (is_widespread or is_in_a_layer) and recipe.order < worthwhile:
        return replace(recipe, order=recipe.order + 1)
    return cut(mesh, marked)


def _layers_to_add(mesh: RefinedMesh, indicators: Floats) -> int:
    """How many more layers the worst cell asks for, which is in the last one.

    At a point source in three dimensions, the squared error falls only as the cell's size, and a layer has few cells.
    """
    step = _LAYER_STEP[mesh.dimension]
    if mesh.dimension < 3 or len(mesh.labelled.singular_edges):
        return step
    return int(np.clip(math.log(indicators.max()) / -math.log(GRADING), step, max(_room_for_layers(mesh) - 1, step)))


def _room_for_layers(mesh: RefinedMesh) -> int:
    """How many can be added, each `GRADING` times as wide as the last, before a cell is narrower than `NARROWEST`."""
    return math.floor(math.log(NARROWEST / mesh.widths.min()) / math.log(GRADING))


def _innermost_depth(recipe: MeshRecipe) -> float:
    """A cell that lies deeper than this below its parent is in the last layer."""
    return max(recipe.layers, 1) - 0.5


def _lined_pieces(mesh: RefinedMesh, indicators: Floats, layered: Floats, marked: Mask) -> list[str]:
    """The pieces that have boundary layers. They are looked for only in a plane, where layers are cheap.

    Most elements along such a piece are marked. Either their error is mostly layered, or bisection has not met it.
    """
    if mesh.dimension != 2 or indicators.sum() <= _FAR_FROM_RESOLVED:
        return []
    parents = mesh.parents(np.arange(len(marked)))
    marks, errors, in_layers = (np.bincount(parents, own, mesh.parent_count) for own in (marked, indicators, layered))
    has_bisected = len(mesh.recipe.bisections) >= _ROUNDS_BEFORE_LAYERS

    def is_lined(lining: Indices) -> bool:
        error = errors[lining].mean()
        is_layered = in_layers[lining].mean() > _LAYERED * error and error > _TELLING * errors.max()
        is_stubborn = has_bisected and len(lining) >= _LEAST_LINING
        return bool((is_layered or is_stubborn) and (marks[lining] > 0).mean() > _LINED)

    return [name for name, lining in mesh.linings.items() if name not in mesh.recipe.walls and is_lined(lining)]


def cut(mesh: RefinedMesh, marked: Mask) -> MeshRecipe:
    """Returns a recipe that refines the marked cells.

    It has another layer if a marked cell is in the last one, and the parents of the others are bisected.
    """
    recipe = mesh.recipe
    cells = np.flatnonzero(marked)
    is_innermost = mesh.depths(cells) > _innermost_depth(recipe)
    if is_innermost.any():
        recipe = replace(recipe, layers=recipe.layers + 1)
    if not is_innermost.all():
        recipe = replace(recipe, bisections=(*recipe.bisections, np.unique(mesh.parents(cells[~is_innermost]))))
    return recipe


def cells_at_defects(mesh: RefinedMesh, defects: Sequence[Defect]) -> Mask:
    """The cells that overlap the boxes in which an answer failed to balance.

    A defect's `cells` has the ends of its boxes along each coordinate, as (boxes, 2). One on a boundary lies at the
    coordinate that its relation fixes.
    """
    lower, upper = mesh.cells.cell_bounds
    marked = np.zeros(len(lower), bool)
    for defect in defects:
        overlaps = np.ones((len(lower), 1), bool)
        for axis, name in enumerate(mesh.labelled.statement.space):
            fixed = defect.relation.fixed.get(name)
            ends = defect.cells.get(name, None if fixed is None else np.full((1, 2), fixed))
            if ends is not None:
                overlaps = overlaps & (lower[:, axis, None] <= ends[:, 1]) & (ends[:, 0] <= upper[:, axis, None])
        marked |= overlaps.any(axis=1)
    return marked


def too_coarse(mesh: RefinedMesh, waves: Mapping[str, float]) -> Mask:
    """The cells that cannot show so many waves across the domain. A polynomial needs about pi nodes to a wave."""
    statement = mesh.labelled.statement
    lower, upper = mesh.cells.cell_bounds
    per_length = [waves.get(name, 0.0) / statement.length(name) for name in statement.space]
    return np.asarray(np.pi * ((upper - lower) * per_length).max(axis=1) > mesh.recipe.order)


def finer_recipe(mesh: RefinedMesh, smooth: bool) -> MeshRecipe:
    """Returns a recipe that is finer everywhere, with more layers if there is room for them.

    The degree rises if the solution is `smooth` and a higher one is allowed. Otherwise all elements are bisected.

    It is for the next pass, against which the last one is checked.
    """
    recipe = mesh.recipe
    more = 1 if recipe.walls else _LAYER_STEP[mesh.dimension]  # a layer along a wall has many cells
    recipe = replace(recipe, layers=recipe.layers + int(np.clip(_room_for_layers(mesh), 0, more)))
    order = recipe.order + (2 if recipe.order < _DOUBLE_STEP_BELOW[mesh.dimension] else 1)
    if smooth and order <= _HIGHEST_ORDER[mesh.dimension]:
        return replace(recipe, order=order)
    return replace(recipe, bisections=(*recipe.bisections, np.arange(mesh.parent_count)))

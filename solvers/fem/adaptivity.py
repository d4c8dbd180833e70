"""Where the error is, and whether to meet it by a higher degree, by more layers or by bisection.

A cell's error is extrapolated from the decay of its highest orthogonal modes (C. Mavriplis, Comput. Methods Appl. Mech.
Eng. 116, 1994). Cells are marked as by W. Dörfler, SIAM J. Numer. Anal. 33 (1996).
"""

import math
from dataclasses import replace

import numpy as np

from pdsl.compiler.levelsets import Mask
from pdsl.fields.base import Floats
from pdsl.solvers.fem.mesh import GRADING, MeshRecipe, RefinedMesh

# By dimension. Beyond the first of these degrees, smaller cells are the cheaper way to resolve a solution. Beyond the
# second, rounding and the cost of a cell outweigh what a pass gains.
_WORTHWHILE_ORDER = {1: 8, 2: 8, 3: 5}
_HIGHEST_ORDER = {1: 14, 2: 12, 3: 7}
_ORDER_STEP = {1: 2, 2: 2, 3: 1}  # from pass to pass. In space one degree already doubles the unknowns.
_LAYER_STEP = {1: 0, 2: 2, 3: 1}
_NARROWEST = 1e-10  # of the domain: a cell that is narrower keeps too few digits of its own shape
_FASTEST_DECAY = 0.05  # the least that a degree is taken to leave of the squared modes before it
_LEFT_UNMARKED = 0.4  # of the squared error that is allowed
_LEAST_MARKED = 1e-3  # of the worst indicator: a cell below it may only echo that one's error
_WIDESPREAD = 0.4  # if this share of the domain is marked, a higher degree is cheaper than bisection


def first_recipe(dimension: int, tol: float, is_system: bool) -> MeshRecipe:
    """One that meets `tol` on most problems. A system starts at a degree at which a solid does not lock."""
    digits = -math.log10(tol)
    if dimension == 3:
        return MeshRecipe(int(np.clip(round(digits) - 1, 3 if is_system else 2, 4)), round(digits / 2))
    order = int(np.clip(round(digits), 4, _WORTHWHILE_ORDER[dimension]))
    return MeshRecipe(order, round(digits) if dimension == 2 else 0)


def cell_errors(spectra: Floats) -> Floats:
    """The squared error of each cell, from its squared modes by degree."""
    highest, below = spectra[:, -1], spectra[:, -2]
    with np.errstate(all="ignore"):
        decay = np.clip(np.nan_to_num(highest / below), _FASTEST_DECAY, 1.0)
    # By symmetry, every other degree may be absent.
    return np.asarray(decay * np.maximum(highest, _FASTEST_DECAY * below * (spectra.shape[1] > 3)))


def refined_recipe(mesh: RefinedMesh, indicators: Floats) -> MeshRecipe | None:
    """None if the indicators sum to less than one, or if no cell that matters can be cut."""
    indicators = np.where(mesh.widths[:, 0] > _NARROWEST, np.nan_to_num(indicators), 0.0)
    if not indicators.sum() > 1:
        return None
    ascending = np.argsort(indicators)
    marked = np.zeros(len(indicators), bool)
    marked[ascending] = np.cumsum(indicators[ascending]) > _LEFT_UNMARKED
    marked &= indicators > _LEAST_MARKED * indicators.max()
    recipe = mesh.recipe
    is_widespread = mesh.volumes[marked].sum() > _WIDESPREAD * mesh.volumes.sum()
    if is_widespread and recipe.order < _WORTHWHILE_ORDER[mesh.dimension]:
        return replace(recipe, order=recipe.order + 1)
    return cut(mesh, marked)


def cut(mesh: RefinedMesh, marked: Mask) -> MeshRecipe:
    """With another layer if a marked cell is in the last one, and with the parents of the others bisected."""
    recipe = mesh.recipe
    cells = np.flatnonzero(marked)
    is_innermost = mesh.depths(cells) > max(recipe.layers - 0.5, 0.5)
    if is_innermost.any():
        recipe = replace(recipe, layers=recipe.layers + 1)
    if not is_innermost.all():
        recipe = replace(recipe, bisections=(*recipe.bisections, np.unique(mesh.parents(cells[~is_innermost]))))
    return recipe


def finer_recipe(mesh: RefinedMesh, smooth: bool) -> MeshRecipe:
    """Finer everywhere: of a higher degree if the solution is `smooth` and there is one, and otherwise halved."""
    recipe = mesh.recipe
    room = math.floor(math.log(_NARROWEST / mesh.widths.min()) / math.log(GRADING))
    recipe = replace(recipe, layers=recipe.layers + int(np.clip(room, 0, _LAYER_STEP[mesh.dimension])))
    order = recipe.order + _ORDER_STEP[mesh.dimension]
    if smooth and order <= _HIGHEST_ORDER[mesh.dimension]:
        return replace(recipe, order=order)
    return replace(recipe, bisections=(*recipe.bisections, np.arange(mesh.parent_count)))

"""Where theory rules out a singularity, so that a steep but smooth peak is not taken for one.

An elliptic system's solution is as smooth as its coefficients, its data and its boundary are nearby (S. Agmon,
A. Douglis and L. Nirenberg, Comm. Pure Appl. Math. 17, 1964). At a corner or an edge it is a smooth function plus the
powers of the wedge, provided that the conditions on the walls are compatible there, and otherwise it has a logarithm
too (P. Grisvard, Elliptic Problems in Nonsmooth Domains, Pitman, 1985).

A ridge is a vertex of a plane mesh or an edge of a solid one, and its fan is the cells around it. A wall is a facet on
the boundary or between two materials. `Balances` has the equations as div(flux) + source = 0, with any pressures and
their constraints. A jet variable is a field or one of its derivatives, taken as a plain symbol.
"""

from dataclasses import replace

import numpy as np
from sympy import Expr, Pow, S

from pdsl.compiler.on_meshes.compatibility import are_compatible
from pdsl.compiler.on_meshes.corners import Wedges, wedges_of
from pdsl.compiler.on_meshes.creases import STRAIGHT
from pdsl.compiler.on_meshes.linearised import Balances, array_of, balances_of
from pdsl.compiler.on_meshes.values import MeshEvaluator, lowered
from pdsl.fields.base import Floats
from pdsl.language.statement import NEARNESS, TIME
from pdsl.language.symbols import Diff, JetVariable, expand_derivatives, jet_variables, partial, symbol
from pdsl.numerics.intervals import variables
from pdsl.numerics.mesh.location import Mask
from pdsl.numerics.mesh.mesh import FACETS_PER_CELL, CurvedMesh
from pdsl.numerics.mesh.quadrature import cell_rule
from pdsl.numerics.mesh.reference import Indices
from pdsl.numerics.mesh.ridges import Fans

_APEX = np.radians(10)  # a wedge that opens by so much more or less at an end of its edge has the tip of a cone there
_MARGIN = 0.01  # of a cell's size, around its box, so that what lies on its border is within
_SAMPLED_DEGREE = 2  # of the rule at whose points the range of a field in a cell is taken


def assured_powers(evaluator: MeshEvaluator, jet: JetVariable, cells: Indices) -> Floats:
    """For each of these cells, a power of the distance that bounds the changes of the jet variable in it.

    It is infinite where the solution is smooth, and not positive where nothing is assured. The cells are in rising
    order, and the evaluator's time is one number.
    """
    balances = balances_of(evaluator.statement)
    if balances is None or not balances.has_all_sources:
        return np.zeros(len(cells))
    if evaluator.mesh.dimension == 1 or not _smooths_at_once(evaluator, balances):
        return np.zeros(len(cells))
    wedges = wedges_of(evaluator, balances)
    at_vertices = _at_vertices(evaluator, balances, wedges, cells)
    exponents = at_vertices[_corners(evaluator.mesh)[cells]].min(axis=1)
    powers = exponents - (len(jet.derivative) - jet.order(TIME)) - (jet.field in balances.pressures)
    return np.where((exponents > 1) & _have_smooth_data(evaluator, balances, cells), powers, 0.0)


def _smooths_at_once(evaluator: MeshEvaluator, balances: Balances) -> bool:
    """Whether all fields diffuse, and have had time to. A wave or a stream may carry a singularity anywhere."""
    statement = evaluator.statement
    of_space = {name for name, coordinates in statement.fields.items() if set(coordinates) - {TIME}}
    has_waves = any(jet.order(TIME) > 1 for source in balances.sources for jet in jet_variables(source))
    is_start = TIME in statement.domain and evaluator.fixed[TIME] <= statement.domain[TIME][0]
    return of_space == {*balances.fields, *balances.pressures} and not has_waves and not is_start


def _corners(mesh: CurvedMesh) -> Indices:
    """The vertices of each cell, some of them repeated so that all rows are equally long."""
    most = max(block.vertices.shape[1] for block in mesh.blocks)
    return np.concatenate([block.vertices[:, np.arange(most) % block.vertices.shape[1]] for block in mesh.blocks])


def _at_vertices(evaluator: MeshEvaluator, balances: Balances, wedges: Wedges, cells: Indices) -> Floats:
    """For each vertex of these cells, the least exponent of the ridges that end there. Other vertices may lack some."""
    mesh = evaluator.mesh
    is_asked = np.zeros(mesh.vertex_count, bool)
    is_asked[_corners(mesh)[cells]] = True
    exponents = np.full(mesh.vertex_count, np.inf)
    fans = wedges.fans
    ends = _end_vertices(fans)
    ridges = np.unique(fans.ridges[is_asked[ends].any(axis=1)])
    if len(ridges):
        by_ridge = wedges.least_exponents
        ridges = ridges[by_ridge[ridges] > 1]
        by_ridge[ridges[~are_compatible(evaluator, balances, wedges, ridges)]] = 0.0
        np.minimum.at(exponents, ends, by_ridge[fans.ridges, None])
        exponents[ends[_are_apexes(fans)]] = 0.0
    left_out = wedges.false_ridges
    exponents[_end_vertices(left_out)[~_cross_the_axis_squarely(evaluator, left_out)]] = 0.0
    return exponents


def _end_vertices(fans: Fans) -> Indices:
    """The vertices at the two ends of each row's ridge."""
    vertices = np.zeros((len(fans), 2), np.intp)
    for block, slots, local in fans.mesh.by_block(fans.cells):
        corners = np.linalg.norm(fans.ends[slots, :, None] - block.shape.corners, axis=-1).argmin(axis=-1)
        vertices[slots] = np.take_along_axis(block.vertices[local], corners, axis=1)
    return vertices


def _are_apexes(fans: Fans) -> Mask:
    """For each row and each end of its ridge, whether that is the tip of a cone, which no wedge describes."""
    materials = np.unique([fans.ridges, fans.mesh.subdomains[fans.cells]], axis=1, return_inverse=True)[1].ravel()

    def openings(places: Fans) -> Floats:
        """The angle that each row's material takes up around its ridge."""
        cosines = (places.on_facet(0).normals * places.on_facet(1).normals).sum(axis=1)
        return np.bincount(materials, np.arccos(np.clip(-cosines, -1, 1))).astype(float)[materials]

    at_ends = [openings(replace(fans, ends=fans.ends[:, [end, end]])) for end in (0, 1)]
    return np.asarray(~(np.abs(at_ends - openings(fans)) < _APEX).T)


def _cross_the_axis_squarely(evaluator: MeshEvaluator, fans: Fans) -> Mask:
    """For each row, whether its ridge is on the axis of a body of revolution, and its walls make no cone there."""
    statement = evaluator.statement
    mesh = fans.mesh
    if statement.system == "cartesian" or set(statement.space) != {"r", "z"} or not len(fans):
        return np.zeros(len(fans), bool)
    radial = statement.space.index("r")
    is_square = fans.middles.positions[:, radial] <= NEARNESS * statement.length("r")
    for side in (0, 1):
        opposite = mesh.opposite[fans.facets[:, side]]
        is_wall = (opposite < 0) | (mesh.subdomains[opposite // FACETS_PER_CELL] != mesh.subdomains[fans.cells])
        outward = np.abs(fans.on_facet(side).normals[:, radial])
        is_square &= ~is_wall | (outward < np.sin(STRAIGHT)) | (outward > 1 - NEARNESS)  # the latter is the axis
    return is_square


def _have_smooth_data(evaluator: MeshEvaluator, balances: Balances, cells: Indices) -> Mask:
    """In which of the cells all terms have bounded slopes and no diffusivity vanishes, as enclosures show.

    Each condition is tried in all cells, which can only make the answer more cautious.
    """
    statement = evaluator.statement
    labels = evaluator.mesh.subdomains[cells]
    diffusivities = [
        partial(flux, JetVariable(name, (along,)).symbol)
        for name, fluxes in zip(balances.fields, balances.fluxes)
        for along, flux in zip(statement.space, fluxes)
    ]
    terms = [*balances.sources, *balances.constraints, *(flux for fluxes in balances.fluxes for flux in fluxes)]
    for condition in (own for own in statement.conditions if TIME not in own.fixed):
        operands = [term.args[0] for term in condition.written.atoms(Diff)]  # where an impulse shows as a step
        terms += [expand_derivatives(part, statement.fields) for part in (condition.written, *operands)]
    is_smooth = np.zeros(len(cells), bool)
    for label in np.unique(labels).tolist():
        own = [evaluator.materials.settled(part, label) for part in (*diffusivities, *terms)]
        kernel, inputs = lowered(statement, tuple(_without_the_metric(evaluator, part) for part in own))
        with np.errstate(all="ignore"):
            bounds = kernel.enclose(*variables(*_ranges(evaluator, inputs, cells[labels == label])))
        tests = [part.regular & part.bounded for part in bounds]
        tests += [~part.contains(0.0) for part in bounds[: len(diffusivities)]]
        is_smooth[labels == label] = np.all(np.broadcast_arrays(*tests), axis=0)
    return is_smooth


def _without_the_metric(evaluator: MeshEvaluator, expression: Expr) -> Expr:
    """The expression without its divisions of a field by the radius, which are regular on the axis."""
    if evaluator.statement.system == "cartesian":
        return expression
    quotients = {power: S.One for power in expression.atoms(Pow) if power.base == symbol("r") and power.exp in (-1, -2)}
    data = expression.xreplace({jet.symbol: S.Zero for jet in jet_variables(expression)})
    return expression.xreplace(quotients) + (data if data.has(*quotients) else 0)


def _ranges(evaluator: MeshEvaluator, inputs: list[Expr], cells: Indices) -> tuple[Floats, Floats]:
    """The lower and the upper end of each input's range over each cell, generously, as (cells, inputs)."""
    statement = evaluator.statement
    mesh = evaluator.mesh
    points = cell_rule(mesh, _SAMPLED_DEGREE, cells).points
    owners = cells.searchsorted(points.cells)
    lower = np.full((len(cells), len(inputs)), np.inf)
    upper = -lower
    for column, item in enumerate(inputs):
        jet = JetVariable.of(item) if item.is_Symbol else None
        if item.is_Symbol and item.name in statement.space:
            axis = statement.space.index(item.name)
            lower[:, column] = mesh.cell_bounds[0][cells, axis] - _MARGIN * mesh.sizes[cells]
            upper[:, column] = mesh.cell_bounds[1][cells, axis] + _MARGIN * mesh.sizes[cells]
        elif item.is_Symbol and not jet and item.name != TIME:  # a component of the normal
            lower[:, column] = -1.0
            upper[:, column] = 1.0
        else:
            values = array_of(evaluator, [replace(jet, outer=False).symbol if jet else item], points)[:, 0]
            np.minimum.at(lower[:, column], owners, values)
            np.maximum.at(upper[:, column], owners, values)
            width = upper[:, column] - lower[:, column]
            lower[:, column] -= width
            upper[:, column] += width
    return lower, upper

"""The greatest value of an expression of mesh fields: samples in every cell, and a shrinking search about the best.

The fields are polynomials in each cell, so a lattice finer than their order shows every peak. The search is a
pattern search on a full lattice (V. Torczon, SIAM J. Optim. 7, 1997), which needs no continuity.

A `Section` is the expression as a function of its free coordinates, with the others fixed, and a height is its value. A
cell's cube is the unit cube that is mapped onto it. An instant is a value of the coordinates other than space.
"""

from collections.abc import Callable
from itertools import product

import numpy as np
from sympy import Pow

from pdsl.compiler.evaluation import evaluate, mesh_evaluator
from pdsl.compiler.on_meshes.values import finest_field
from pdsl.fields.base import Floats
from pdsl.language.symbols import jet_variables, symbol
from pdsl.numerics.mesh.jacobian_bounds import distorted_cells
from pdsl.numerics.mesh.location import Mask
from pdsl.numerics.mesh.mapping import CellPoints
from pdsl.numerics.mesh.mesh import CurvedMesh, MeshPoints
from pdsl.numerics.mesh.quadrature import Elements
from pdsl.numerics.mesh.reference import Indices
from pdsl.numerics.threads import one_blas_thread
from pdsl.results.readings.section import Section
from pdsl.results.sampling import breaks_along

Heights = Callable[[Indices, Floats], Floats]  # of searches, by number, at points of their unit cubes

_CANDIDATES = 12  # cells or samples from which to search: their peaks may be in any order
_ROUNDS = 18  # each halves the pattern. Near a smooth peak the value then has ten digits.
_STEPS = 4  # of a pattern along each axis: the next spans the two beside its best point
_SAMPLES = 400_000  # in all cells, at one instant
_INWARDS = np.array([0, *np.geomspace(1e-8, 1e-1, 8)])  # shares of the way to a point well within the cell
_WELL_WITHIN = 0.3  # of a cell's cube
_PINCHED = 0.05  # of its mean: a cell whose Jacobian determinant falls so low is nearly flat somewhere
_FLAT = 0.3  # of the mean determinant: below it, slopes in such a cell are not read
_ROUNDING = 1e-9  # of a cell: a coordinate that is smaller is zero
_INSTANTS = 120  # at most, at which all cells are sampled
_SECTION_POINTS = {1: 4000, 2: 150, 3: 36}  # along each free coordinate, by their number


def highest_on_mesh(section: Section) -> tuple[Floats, float] | None:
    """The free coordinates of the section's maximum, and its value. None if it has no value anywhere."""
    is_whole = finest_field(section.fields) and set(section.statement.space) <= set(section.free)
    with one_blas_thread(), np.errstate(all="ignore"):
        return _in_cells(section) if is_whole else _on_grid(section)


def highest_elsewhere(section: Section, singular_cells: Indices) -> tuple[Floats, float] | None:
    """The highest local peak that is not in one of these cells, nor on the slope up to them."""
    if not set(section.statement.space) <= set(section.free):
        return None
    with one_blas_thread(), np.errstate(all="ignore"):
        return _in_cells(section, singular_cells)


def _in_cells(section: Section, avoided: Indices | None = None) -> tuple[Floats, float] | None:
    """The place and the value of the maximum, by searches in the cells with the highest samples.

    Each search keeps to one cell, so it ends exactly on a curved boundary, and on one side of an interface. With
    `avoided` cells, only local peaks away from those count.
    """
    statement = section.statement
    field = finest_field(section.fields)
    assert field
    mesh = field.mesh
    cells = Elements(mesh, np.arange(len(mesh)))
    others = [name for name in section.free if name not in statement.space]
    instants = list(product(*(_instants(section, name) for name in others)))
    per_cell = _SAMPLES / len(mesh) / np.sqrt(len(instants))
    order = int(np.clip(per_cell ** (1 / mesh.dimension), 2, field.order + 2))
    nodes = mesh.nodes(order)
    starts = np.flatnonzero(np.diff(nodes.cells, prepend=-1))
    has_slopes = any(set(jet.derivative) & set(statement.space) for jet in jet_variables(section.expression))
    pinched = distorted_cells(mesh, _PINCHED) if has_slopes else np.empty(0, np.intp)
    is_flat = _are_flat(nodes, pinched)

    def heights_in_cells(instant: tuple[float, ...]) -> Floats:
        fixed = {name: np.asarray(value) for name, value in (*section.fixed.items(), *zip(others, instant))}
        return np.fmax.reduceat(np.where(is_flat, np.nan, _heights(section, fixed, nodes)), starts)

    peaks = _ranked(np.array([heights_in_cells(instant) for instant in instants]))
    if avoided is not None:
        peaks[:, avoided] = np.inf
        peaks = np.array([_only_local_peaks(mesh, row) for row in peaks])
        peaks[:, avoided] = -np.inf
    count = min(_CANDIDATES, np.count_nonzero(peaks > -np.inf))
    if not count:
        return None
    when, chosen = np.unravel_index(np.argsort(-peaks, axis=None)[:count], peaks.shape)
    spans = np.array([_around(section, name, np.array(instants)[when, k]) for k, name in enumerate(others)])

    def placed(searches: Indices, cube: Floats) -> tuple[dict[str, Floats], Floats]:
        """The other coordinates, and the points in the cells' own cubes."""
        shares = cube[:, mesh.dimension :].T
        times = {n: s[0, searches] + share * (s[1] - s[0])[searches] for n, s, share in zip(others, spans, shares)}
        return times, cube[:, : mesh.dimension]

    def heights(searches: Indices, cube: Floats) -> Floats:
        times, within = placed(searches, cube)
        fixed = {name: np.asarray(value) for name, value in section.fixed.items()} | times
        points = cells.at(chosen[searches], within).points
        return np.where(_are_flat(points, pinched), np.nan, _heights(section, fixed, points))

    search, cube, height = _pattern_search(heights, len(chosen), mesh.dimension + len(others), field.order + 2)
    if height == -np.inf:
        return None
    times, within = placed(np.array([search]), cube[None])
    # A curved cell's side may lie just beyond the true boundary, where the user could read nothing. A point on an
    # interface may be read in the other material.
    inwards = within + _INWARDS[:, None] * (_WELL_WITHIN - within)
    places = times | dict(
        zip(statement.space, cells.at(np.full(len(inwards), chosen[search]), inwards).points.positions.T)
    )
    free = np.clip(np.column_stack(np.broadcast_arrays(*(places[name] for name in section.free))), *section.extent.T)
    positions = free[:, [section.free.index(name) for name in statement.space]]
    located = mesh_evaluator(statement, section.fields, {}).materials.locate(positions).cells
    is_readable = np.isfinite(section.values(free))
    is_same_side = is_readable & (mesh.subdomains[located] == mesh.subdomains[chosen[search]])
    return free[(is_same_side if is_same_side.any() else is_readable).argmax()], height


def _heights(section: Section, fixed: dict[str, Floats], points: MeshPoints) -> Floats:
    """The expression at points of the mesh, and its limit where it divides by a coordinate that is zero.

    There a quotient such as the hoop strain u/r would be one of rounding errors. `fixed` has the other coordinates.
    """
    statement = section.statement
    values = mesh_evaluator(statement, section.fields, fixed).values((section.expression,), points)[0]
    divisors = [power.base for power in section.expression.atoms(Pow) if power.exp.is_negative]
    is_divisor = [any(symbol(name) in own.free_symbols for own in divisors) for name in statement.space]
    if not any(is_divisor):
        return values
    is_zero = is_divisor & (np.abs(points.positions) < _ROUNDING * points.mesh.sizes[points.cells, None])
    if (chosen := is_zero.any(axis=1) | np.isinf(values)).any():
        places = fixed | dict(zip(statement.space, np.where(is_zero, 0.0, points.positions).T))
        there = {name: np.broadcast_to(own, len(values))[chosen] for name, own in places.items()}
        values[chosen] = evaluate(statement, section.expression, section.fields, there)
    return values


def _are_flat(points: MeshPoints, pinched: Indices) -> Mask:
    """Which points lie where one of the `pinched` cells has next to no volume, as at a cusp.

    Slopes are divided by the Jacobian determinant, so there they show the cell's shape and not the field.
    """
    if not len(pinched):
        return np.zeros(len(points), bool)

    def shares(group: CellPoints, _: Indices) -> Floats:
        centres = CellPoints(group.block, group.cells, group.block.shape.centre[None, None])
        return np.broadcast_to(group.determinants / centres.determinants, group.positions.shape[:2])

    return np.isin(points.cells, pinched) & (points.collect(shares) < _FLAT)


def _only_local_peaks(mesh: CurvedMesh, heights: Floats) -> Floats:
    """The heights of the cells that no cell with a vertex in common exceeds, and -inf for the others."""
    at_vertices = np.full(mesh.vertex_count, -np.inf)
    for block, start in zip(mesh.blocks, mesh.starts):
        np.maximum.at(at_vertices, block.vertices, heights[start : start + len(block), None])
    around = np.concatenate([at_vertices[block.vertices].max(axis=1) for block in mesh.blocks])
    return np.where(heights >= around, heights, -np.inf)


def _on_grid(section: Section) -> tuple[Floats, float] | None:
    """The place and the value of the maximum, by searches around the highest points of a grid.

    This is for a line or a plane through the mesh, and for fields without one.
    """
    count = _SECTION_POINTS.get(len(section.free), _SECTION_POINTS[3])
    lines = [
        np.union1d(np.linspace(lower, upper, count), breaks_along(section.statement, section.fields, name))
        for name, (lower, upper) in zip(section.free, section.extent)
    ]
    values = _ranked(section.on_grid(lines))
    best = np.unravel_index(np.argsort(-values, axis=None)[:_CANDIDATES], values.shape)
    lower = np.column_stack([line[np.maximum(index - 1, 0)] for line, index in zip(lines, best)])
    upper = np.column_stack([line[np.minimum(index + 1, len(line) - 1)] for line, index in zip(lines, best)])

    def heights(searches: Indices, cube: Floats) -> Floats:
        return section.values(lower[searches] + cube * (upper - lower)[searches])

    search, cube, height = _pattern_search(heights, len(lower), len(lines), _STEPS, 2 * _ROUNDS)  # an edge is a kink
    return None if height == -np.inf else (lower[search] + cube * (upper - lower)[search], height)


def _pattern_search(
    heights: Heights, count: int, dimension: int, first: int, rounds: int = _ROUNDS
) -> tuple[int, Floats, float]:
    """Runs `count` searches of the unit cube at once, and returns the best one's number, point and height.

    The first lattice has `first` steps along each axis. Each later one spans the steps beside the best point so far.
    """
    centres = np.full((count, dimension), 0.5)
    reach = 0.5
    steps = first
    for _ in range(rounds):
        pattern = np.array(list(product(np.linspace(-1, 1, steps + 1), repeat=dimension)))
        points = np.clip(centres[:, None] + reach * pattern, 0, 1)
        values = _ranked(heights(np.repeat(np.arange(count), len(pattern)), points.reshape(-1, dimension)))
        values = values.reshape(count, -1)
        centres = points[np.arange(count), values.argmax(axis=1)]
        reach *= 2 / steps
        steps = _STEPS
    winner = int(values.max(axis=1).argmax())
    return winner, centres[winner], float(values.max())


def _instants(section: Section, name: str) -> Floats:
    """The values of a coordinate such as time at which to sample: four in each step, or fewer if the steps are many."""
    breaks = breaks_along(section.statement, section.fields, name)
    count = min(_INSTANTS, 4 * len(breaks))
    return np.interp(np.linspace(0, len(breaks) - 1, count), np.arange(len(breaks)), breaks)


def _around(section: Section, name: str, values: Floats) -> Floats:
    """The instants before and after each of these, in two rows."""
    instants = _instants(section, name)
    return instants[np.clip(instants.searchsorted(values) + np.array([[-1], [1]]), 0, len(instants) - 1)]


def _ranked(values: Floats) -> Floats:
    """The values with -inf for NaN, so that what has no value ranks lowest."""
    return np.where(np.isnan(values), -np.inf, values)

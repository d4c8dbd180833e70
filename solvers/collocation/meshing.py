"""hp-adaptive meshes along each axis: first by what the statement shows, then by what each cell leaves out.

Cells are graded geometrically toward singular places and layers, and the degree is raised where the solution is smooth
(Schwab, p- and hp-Finite Element Methods, Oxford, 1998).

A cell's error, or share, is its squared error indicator over the square of the error allowed, so an axis is fine enough
when its cells' sum to one. An axis has either cells between `edges`, or equispaced nodes if it is periodic. A break is
a place or a time at which the data jump or kink. An anchor is a break or an end of the domain. Sites are the Gauss
points. A pass is one solve of the whole problem, each finer than the last. A family's coordinates are those along which
no equation couples the values.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import pairwise, product
from math import ceil

import numpy as np
import scipy  # which loads scipy.fft, slow to import, when it is first used

from pdsl.compiler.discontinuities.branch_points import singular_places
from pdsl.compiler.discontinuities.breaks import all_switches, breaks
from pdsl.compiler.grid.jacobian import GridJacobian
from pdsl.compiler.grid.mesh import Mesh
from pdsl.compiler.grid.plan import GridPlan
from pdsl.compiler.grid.system import GridEquations
from pdsl.compiler.lengthscales.bandwidth import highest_mode
from pdsl.compiler.lengthscales.features import feature_edges
from pdsl.fields.base import Floats
from pdsl.language.symbols import JetVariable
from pdsl.numerics.polynomials import subdivided
from pdsl.numerics.stencils import along
from pdsl.solvers.transient.clock import shortest_interval, with_cuts

_GRADING = 0.3  # of successive cells toward a singular place: near the best for a root, and mild enough for a layer
_HIGHEST_DEGREE = 12  # beyond it the matrices lose more digits than the degree gains
DEEP_DEGREE = 10  # at which a few cells hold smooth data to twelve digits, and a finer pass can still raise it
_FIRST_EQUISPACED = 16  # equispaced nodes: with fewer, the highest modes that judge them are the solution's own
_MOST_FIRST_EQUISPACED = 512  # data that need more have narrow features, for which cells are cheaper
_FINER_EQUISPACED = 1.2  # more such nodes from pass to pass, which at spectral accuracy halves the error at least
_REFINED_EQUISPACED = 1.4  # and when they are too few,
_FAR_TOO_COARSE = 1e4  # unless the squared error is this many times too large: then they are doubled
_NEARLY_FINE = 100.0  # below it, a grid of several axes grows only as from pass to pass, since to overshoot costs much
_NEGLIGIBLE = 0.2  # of the allowed squared error: the cells that together leave out less are not cut
_INTENSE = 1e-4  # of the most intense error: a cell with less waits for the next round
_SHORT_CELL = 0.3  # of the axis: in a longer one, the error says little about its ends
_CONCENTRATED = 10.0  # times its neighbour's: such an error comes from the cell's other end
_DEEP = 300.0  # a squared error for which one graded cut would not do
_THINNEST_LAYER = 1e-11  # of the interval, so that its nodes can be told apart
_LAYER_ROOM = 0.4  # of the interval, up to which one end's cells are graded, so that they do not meet the other's
_LAYER_APART = 0.3  # of its depth: an edge that is nearer to a graded one serves in its place
_NODES_A_WAVE = 2.5  # equispaced ones: Nyquist's two, and a band above to show that no more are needed
_NODES_ACROSS = 4  # equispaced nodes that notice a feature
_SHARED_ALIAS = 4  # times the nodes: the least wavenumber that two passes can both take for the same longer wave
_THIN_LAYER = 0.01  # of the domain; adaptation finds the thicker ones in a step or two
_BEFORE_THE_SITE = 0.1  # of the distance to the nearest site: a layer that is no thinner may be a coefficient like 1/r
_FIRST_CUTS = 3  # toward a singular place, which shrink its cell about forty times
_SLACK = 1e-9  # of a cell, so that rounding does not add one
_LAYER_DEPTHS = np.cumprod([2.0] * 6 + [8.0] * 12)  # close at first: what leaks through a layer is not damped

Errors = Mapping[str, Floats]


def first_mesh(plan: GridPlan, degree: int, tol: float, points: int | None, central: int | None) -> Mesh:
    """The coarse mesh that a solve starts from, with `degree` Gauss points in a cell.

    It has an edge at each feature of the data, or equispaced nodes along an axis that is smooth and periodic. `points`
    is the least number of nodes along an axis, and `central` is the order of central differences to use in place of
    spectral stencils.
    """
    statement = plan.statement
    edges = {}
    equispaced = {}
    switching = {name for switch in all_switches(statement) for name in switch.depends_on}
    for name in plan.grid:
        found = feature_edges(statement)[name]
        length = statement.length(name)
        modes = highest_mode(statement, name, tol) if name in statement.periodic and name not in switching else np.inf
        nodes = max(_FIRST_EQUISPACED, _NODES_A_WAVE * modes, _NODES_ACROSS * length / np.diff(found).min())
        if nodes <= _MOST_FIRST_EQUISPACED:
            edges[name] = found[[0, -1]]
            equispaced[name] = max(points or 0, fast_length(nodes))
            continue
        order = max(field.orders.get(name, 0) for field in plan.fields.values())
        cells = 1 if name in statement.family else 2
        if points:
            cells = ceil(points / (degree + order))
        counts = np.ceil(np.diff(found) / length * cells - _SLACK).astype(int).clip(1)
        edges[name] = subdivided(found, counts)
    # A singular source spoils the solution everywhere, while the cell that holds it looks smooth.
    return graded(Mesh(edges, degree, statement.periodic, equispaced, central), singular_places(statement))


def graded(mesh: Mesh, places: Mapping[str, Iterable[float]], cuts: int = _FIRST_CUTS) -> Mesh:
    """The mesh with the cells that touch these places cut ever smaller toward them."""
    edges = dict(mesh.edges)
    for name in edges.keys() - mesh.equispaced.keys():
        for place in places.get(name, ()):
            touching = np.flatnonzero(
                ((edges[name][:-1] == place) | (edges[name][1:] == place)) & _splittable(edges[name])
            )
            depths = edges[name][touching] + edges[name][touching + 1] - 2 * place
            edges[name] = np.union1d(edges[name], place + np.outer(depths, _GRADING ** np.arange(1, 1 + cuts)))
    return replace(mesh, edges=edges)


def cut_at(mesh: Mesh, cells: Mapping[str, Floats]) -> Mesh:
    """The mesh refined in these intervals, given by coordinate as (cells, 2) ends.

    An axis that would need too many equispaced nodes gets cells instead.
    """
    edges = dict(mesh.edges)
    equispaced = dict(mesh.equispaced)
    for name in edges.keys() & cells.keys():
        widths = np.ptp(cells[name], axis=1)
        if name in equispaced:
            nodes = _NODES_ACROSS * np.ptp(edges[name]) / widths[widths > 0].min(initial=np.inf)
            if nodes <= max(_MOST_FIRST_EQUISPACED, 2 * equispaced[name]):
                equispaced[name] = fast_length(max(nodes, 2 * equispaced[name]))
                continue
            edges[name] = np.linspace(edges[name][0], edges[name][-1], 2 + equispaced.pop(name) // mesh.degree)
        edges[name] = with_cuts(edges[name], cells[name])
    return replace(mesh, edges=edges, equispaced=equispaced)


def resolving(mesh: Mesh, name: str, waves: float, places: Floats) -> Mesh:
    """The mesh itself if it resolves so many `waves` along the axis, at these places, and otherwise one that does."""
    edges = mesh.edges[name]
    if name in mesh.equispaced:
        enough = mesh.equispaced[name] >= _NODES_A_WAVE * waves
        return (
            mesh if enough else replace(mesh, equispaced={**mesh.equispaced, name: fast_length(_NODES_A_WAVE * waves)})
        )
    if not waves:
        return mesh
    counts = np.ceil(np.pi * waves * np.diff(edges) / np.ptp(edges) / mesh.degree).clip(1)  # pi nodes to a wave
    counts[np.histogram(places, edges)[0] == 0] = 1
    return mesh if (counts == 1).all() else replace(mesh, edges={**mesh.edges, name: subdivided(edges, counts)})


def resolving_waves(
    plan: GridPlan, mesh: Mesh, waves: Mapping[str, float], places: Mapping[str, Floats] | None
) -> Mesh:
    """The mesh refined to resolve so many waves across the domain along each axis, at `places` or else everywhere."""
    for name, count in waves.items():
        if places is not None and name in mesh.equispaced:
            # Two passes may both take a faint ripple of the data for the same longer wave.
            seeds = mesh.remember(("seeds", name), partial(highest_mode, plan.statement, name, 0.0))
            count = max(count, seeds) if _SHARED_ALIAS * mesh.equispaced[name] < seeds < np.inf else count
        mesh = resolving(mesh, name, count, mesh.edges[name][:-1] if places is None else places[name])
    return mesh


def resolving_data(plan: GridPlan, mesh: Mesh) -> Mesh:
    """The mesh prepared to resolve every ripple in the data, however faint it is."""
    if len(mesh.edges.keys() - mesh.equispaced.keys()) > 1:
        mesh = replace(mesh, degree=max(mesh.degree, DEEP_DEGREE))
    for name in mesh.equispaced:
        if (waves := highest_mode(plan.statement, name, 0.0)) < np.inf:
            mesh = resolving(mesh, name, waves, np.empty(0))
    return mesh


def fast_length(count: float) -> int:
    """An even number of nodes, at least this, whose Fourier transform is quick."""
    return 2 * scipy.fft.next_fast_len(int(np.ceil(count / 2)), real=True)


def finer(plan: GridPlan, mesh: Mesh, by_degree: bool = True) -> Mesh:
    """A mesh that is finer everywhere: by two degrees while that is well-conditioned, or else by half the spacing."""
    mesh = graded(mesh, singular_places(plan.statement))
    if not by_degree or mesh.degree >= _HIGHEST_DEGREE:
        return halved(mesh)
    return replace(
        mesh,
        degree=mesh.degree + 2,
        equispaced={name: fast_length(_FINER_EQUISPACED * n) for name, n in mesh.equispaced.items()},
    )


def halved(mesh: Mesh) -> Mesh:
    """The mesh with half the spacing everywhere."""
    edges = {
        name: e if name in mesh.equispaced else np.union1d(e, _splittable_middles(e)) for name, e in mesh.edges.items()
    }
    return replace(mesh, edges=edges, equispaced={name: 2 * count for name, count in mesh.equispaced.items()})


def _splittable(edges: Floats) -> np.ndarray:
    """Which cells are wide enough to be cut."""
    return np.diff(edges) > shortest_interval(edges)


def _splittable_middles(edges: Floats) -> Floats:
    """The middles of the cells that are wide enough to be cut."""
    return ((edges[1:] + edges[:-1]) / 2)[_splittable(edges)]


def cell_errors(system: GridEquations, states: Floats, allowed: Floats) -> Errors:
    """For each axis, the squared share of the allowed error that each cell leaves out, in the worst field.

    It is estimated from the highest terms of the cell's series. `states` is (batch, unknowns), and `allowed` is the RMS
    error to allow in each field.
    """
    errors: dict[str, Floats] = {}
    for (name, field), limit in zip(system.plan.fields.items(), allowed):
        axes = system.axes[name]
        values = system.values(states, name) / limit
        for position, coordinate in enumerate(field.coordinates):
            tails = axes[position].tails(values, 1 + position).sum(axis=0) / len(states)
            for other in reversed(range(len(axes))):
                tails = tails if other == position else along(axes[other].shares[None], tails, other)
            errors[coordinate] = np.maximum(errors.get(coordinate, 0.0), tails.ravel())
    return errors


def refined(plan: GridPlan, mesh: Mesh, errors: Errors) -> Mesh | None:
    """The mesh with its worst cells split, or None if it is fine enough or can be made no finer."""
    edges = dict(mesh.edges)
    equispaced = dict(mesh.equispaced)
    for name, shares in errors.items():
        if name in equispaced:
            if shares.sum() > 1:
                equispaced[name] = fast_length(equispaced[name] * _equispaced_growth(shares.sum(), len(mesh.edges)))
        elif (shares := shares * _splittable(edges[name])).sum() > 1:
            # A thin cell's error can spill into wide ones, so those where it is most intense come first.
            intensity = shares * (shares > _NEGLIGIBLE / len(shares)) / np.diff(edges[name])
            marked = np.flatnonzero(intensity > _INTENSE * intensity.max()).tolist()
            anchors = {*plan.statement.domain[name], *breaks(plan.statement)[name]}
            edges[name] = np.union1d(
                edges[name], np.concatenate([_cuts(edges[name], shares, c, anchors) for c in marked])
            )
    unchanged = equispaced == mesh.equispaced and all(edges[name] is mesh.edges[name] for name in edges)
    return None if unchanged else replace(mesh, edges=edges, equispaced=equispaced)


def _equispaced_growth(excess: float, axes: int) -> float:
    """The factor on the equispaced nodes of one of so many axes, whose squared error is this many times too large."""
    if excess > _FAR_TOO_COARSE:
        return 2.0
    return _FINER_EQUISPACED if axes > 1 and excess < _NEARLY_FINE else _REFINED_EQUISPACED


def _cuts(edges: Floats, shares: Floats, cell: int, anchors: set[float]) -> Floats:
    """Where to cut a cell: at its middle, unless its error seems to come from a corner or a layer at one end.

    `shares` are all cells' errors. The result is one place, or two graded toward the anchor if the error is large.
    """
    lower = edges[cell]
    upper = edges[cell + 1]
    if (lower in anchors) != (upper in anchors) and upper - lower < _SHORT_CELL * (edges[-1] - edges[0]):
        anchor, other, neighbour = (lower, upper, cell + 1) if lower in anchors else (upper, lower, cell - 1)
        if shares[cell] > _CONCENTRATED * shares[neighbour]:
            return anchor + (other - anchor) * _GRADING ** np.arange(1, 2 + (shares[cell] > _DEEP))
    return np.array([(lower + upper) / 2])


def graded_for_layers(jacobian: GridJacobian) -> Mesh | None:
    """The mesh graded toward every end or break where a small leading coefficient makes a thin layer possible."""
    system = jacobian.system
    statement = system.plan.statement
    edges = dict(system.mesh.edges)
    for name in edges.keys() - system.mesh.equispaced.keys():
        points = system.mesh.axis(name, 0).points
        anchors = sorted({*statement.domain[name], *breaks(statement)[name]})
        sides = [*pairwise(anchors), *pairwise(anchors[::-1])]
        for (by_order, order), (anchor, other) in product(_coefficients_along(jacobian, name), sides):
            width = _layer_width(by_order, order, points, anchor, other)
            room = abs(other - anchor)
            if 0 < width < _THIN_LAYER * room:
                depths = max(width, _THINNEST_LAYER * room) * _LAYER_DEPTHS
                edges[name] = _merged(
                    edges[name], anchor + np.sign(other - anchor) * depths[depths < _LAYER_ROOM * room], anchor
                )
    return None if all(edges[name] is system.mesh.edges[name] for name in edges) else replace(system.mesh, edges=edges)


def _coefficients_along(jacobian: GridJacobian, name: str) -> Iterator[tuple[dict[int, Floats], int]]:
    """Each equation's coefficients of its field's derivatives, as (sites along the axis, others), and its order."""
    plan = jacobian.system.plan
    for number, group in enumerate(jacobian.system.layout.groups):
        if group.axis is None and (order := plan.fields[group.field].orders.get(name)):
            by_order = {}
            for term in jacobian.terms:
                jet = term.gather.jet
                if term.group == number and jet == JetVariable(group.field, (name,) * len(jet.derivative)):
                    moved = np.moveaxis(term.coefficient, 1 + plan.grid.index(name), 0)
                    by_order[len(jet.derivative)] = moved.reshape(len(moved), -1)
            yield by_order, order


def _layer_width(by_order: Mapping[int, Floats], order: int, points: Floats, anchor: float, other: float) -> float:
    """The width at which the highest derivative balances a lower one beside `anchor`, on the side of `other`.

    `by_order` holds the coefficient of each order of derivative, as (sites along the axis, others), and `points` are
    those sites. The width is infinite if no layer can form there.
    """
    inward = np.sign(other - anchor)
    site = int(np.argmin(np.where(inward * (points - anchor) > 0, np.abs(points - anchor), np.inf)))
    width = np.inf
    for lower, coefficient in by_order.items():
        if lower < order and order in by_order:
            ratio = by_order[order][site] / coefficient[site]
            if order - lower <= 2:  # the other sign grows inward, or oscillates
                ratio = ratio[ratio * (inward if order - lower == 1 else -1) > 0]
            width = min(width, np.nanmin(np.abs(ratio), initial=np.inf) ** (1 / (order - lower)))
    # A coefficient like 1/r is as thin as the nearest site is near, and is no layer.
    return width if width < _BEFORE_THE_SITE * abs(points[site] - anchor) else np.inf


def _merged(edges: Floats, more: Floats, anchor: float) -> Floats:
    """The edges with those of `more`, which are graded toward the anchor, that are not near one already."""
    apart = np.abs(edges[:, None] - more).min(axis=0) > _LAYER_APART * np.abs(more - anchor)
    return np.union1d(edges, more[apart]) if apart.any() else edges

"""Fits the mesh to the kinks that a steady solution puts into its own equations, as a beam does where it lifts off.

A kink in the gap between a cell's last node and its edge is seen by no pass of higher degree, so two would agree on
missing it. Each is found by bisection on the branch that its level selects.

A level is an expression whose value selects the branch of an `If` or the interval of a table, such as u in max(u, 0). A
pass is one solve of the whole problem, each finer than the last. A break is a place or a time at which the data jump or
kink.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray
from sympy import Expr

from pdsl.compiler.discontinuities.breaks import all_switches, breaks, depends_on_a_field
from pdsl.compiler.evaluation import coordinates_of, evaluate
from pdsl.compiler.grid.mesh import Mesh
from pdsl.fields.base import Field, Floats
from pdsl.language.statement import Statement
from pdsl.language.symbols import If, Lookup, nonlocal_terms
from pdsl.numerics.polynomials import composite_gauss, gauss
from pdsl.numerics.roots import bracketed_roots

_NEGLIGIBLE = 1e-3  # of the gap: what a kink so near to the edge hides goes as the square of this
_LINES = 5  # across each other coordinate, on most of which a kink must lie in the gap to count as hidden


def with_edges_at_kinks(statement: Statement, mesh: Mesh, fields: Mapping[str, Field]) -> Mesh:
    """The mesh with the nearest edge moved to each kink that lies between a cell's edge and its nearest node.

    An edge at an end of the domain or at a break stays, and gets another beside it.
    """
    edges = dict(mesh.edges)
    for level, values in _levels(statement):
        for name in (
            name for name in coordinates_of(statement, level) if name in edges and name not in mesh.equispaced
        ):
            branches = partial(_branches, statement, fields, level, values, name)
            own, near, far = _end_gaps(edges[name], mesh.degree)
            if (hidden := ~_alike(branches(near), branches(far))).any():
                kinks = _kinks(branches, near[hidden], far[hidden])
                movable = np.setdiff1d(own[hidden], [*statement.domain[name], *breaks(statement)[name]])
                edges[name] = np.union1d(np.setdiff1d(edges[name], movable), kinks)
            if len(mesh.edges) == 1:  # on a line an edge can follow every kink, which restores the order of the cells
                edges[name] = np.union1d(edges[name], _between_nodes(branches, edges[name], mesh.degree))
    return replace(mesh, edges=edges)


def _between_nodes(branches: Callable[[Floats], NDArray[np.intp]], edges: Floats, degree: int) -> Floats:
    """The kinks that lie between two Gauss points of one cell."""
    nodes = composite_gauss(edges, degree)[0].reshape(-1, degree)
    left = nodes[:, :-1].ravel()
    right = nodes[:, 1:].ravel()
    crossed = ~_alike(branches(left), branches(right))
    return _kinks(branches, left[crossed], right[crossed]) if crossed.any() else np.empty(0)


def _kinks(branches: Callable[[Floats], NDArray[np.intp]], starts: Floats, ends: Floats) -> Floats:
    """Between each start and end, the place at which the branch changes."""
    first = branches(starts)
    return bracketed_roots(lambda places: _alike(branches(places), first), starts, ends)


def _branches(
    statement: Statement, fields: Mapping[str, Field], level: Expr, values: Floats, name: str, places: Floats
) -> NDArray[np.intp]:
    """As (places, lines): which branch the level selects at these places along a coordinate, on a few lines.

    `values` are those at which the level switches. The lines run along `name`, through Gauss points of the other
    coordinates.
    """
    others = [other for other in coordinates_of(statement, level) if other != name]
    lines = [np.interp(gauss(_LINES)[0], (-1, 1), statement.domain[other]) for other in others]
    points = dict(zip((name, *others), np.ix_(places, *lines)))
    return np.searchsorted(values, evaluate(statement, level, fields, points)).reshape(len(places), -1)


def _alike(first: NDArray[np.intp], second: NDArray[np.intp]) -> NDArray[np.bool_]:
    """For each place, whether two arrays of (places, lines) select the same branch on at least half of the lines."""
    return np.asarray((first == second).mean(axis=1) >= 0.5)


def _levels(statement: Statement) -> Iterator[tuple[Expr, Floats]]:
    """Each level that depends on the solution, with the values at which it switches."""
    for switch in dict.fromkeys(filter(depends_on_a_field, all_switches(statement))):
        in_an_equation = any(relation.residual.has(switch.term) for relation in statement.equations)
        if nonlocal_terms(switch.level) or not in_an_equation:
            continue
        if isinstance(switch.term, Lookup):
            yield switch.level, np.array(statement.tables[int(switch.term.args[0])].points[1:-1])
        elif isinstance(switch.term, If):
            yield switch.level, np.zeros(1)


def _end_gaps(edges: Floats, degree: int) -> Floats:
    """The gaps between each cell's edges and its nodes, as (3, gaps): the edge, a place just inside, and the node."""
    first = (1 + gauss(degree)[0][0]) / 2 * np.diff(edges)
    starts = np.concatenate([edges[:-1], edges[1:]])
    depths = np.concatenate([first, -first])
    return starts + np.outer([0, _NEGLIGIBLE, 1], depths)

"""Finds the cells and steps whose nodes do not show what a term of the solution does between them.

A term such as an apparent heat capacity may peak between two nodes, and no error estimate from the nodes would see
that. So its interval enclosure over each gap is compared with its values at the nodes. Arrays here are (steps, stages,
*sites), and places within a cell or a step lie on [-1, 1].

A block is a list of expressions (its `form`) on one mesh, and its sites are the places where those are evaluated. A gap
lies between neighbouring nodes, and a line is the nodes along one array axis. The march is the stepping along one
coordinate, usually time. A step's stages are the times within it at which an implicit Runge-Kutta method has states. A
`Point` is not a place: it holds the time, the parameters, and a batch of states with their time derivatives. A break is
a value of one coordinate at which the data jump or kink. A ramp is a narrow linear stand-in for a jump that the
solution sets off.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pdsl.compiler.discontinuities.breaks import nudge
from pdsl.compiler.grid.axis_mesh import GAUSS, AxisSites, cell_nodes
from pdsl.compiler.grid.blocks import Block, unit_rule
from pdsl.compiler.orders import Unsupported
from pdsl.compiler.point import Point
from pdsl.fields.base import Floats
from pdsl.kernel.evaluator import Array
from pdsl.language.symbols import symbol
from pdsl.numerics.bisection import Flags
from pdsl.numerics.polynomials import Nodes, exact_basis

_NO_STEP = (0.0,)  # the one stage of a steady state
_STEP_START = -1 + 1e-9  # just inside the step, so as to be on its own side of a break
_BESIDE = 1e-9  # of half a cell from its end: a peak is as high there as at the end, and a pole is not
_PEAK_FACTOR = 100.0  # times its values at the nodes: more than extrapolation makes of a smooth term, or of noise
_POLE_GROWTH = 4.0  # from beside the end to the end itself

Unresolved = dict[str, NDArray[np.bool_]]


class _Line(NamedTuple):
    """The nodes along one array axis, with the ends of the line among them."""

    coordinate: str | None  # None for the variable of an integral that runs along no coordinate
    positions: Floats
    cells: NDArray[np.intp]  # of each node


def unresolved_cells(blocks: Iterable[Block], point: Point, stages: Nodes = _NO_STEP) -> Unresolved:
    """Flags the cells that must be cut, by coordinate.

    A step counts as one cell of the march, whose `stages` are the point's batch. The batch may hold several steps. An
    equispaced axis counts as one cell too.
    """
    found: Unresolved = {}
    for outer in blocks:
        for block, inputs in outer.inputs_to_check(point):
            values = _by_step(block, inputs, stages)
            for name, cut in _peaks_at_the_ends(block, values, stages):
                if block.mesh is outer.mesh or name not in block.mesh.edges:
                    found[name] = found.get(name, False) | cut
            if block.screen.clears(inputs):
                continue
            values, lines = _on_lines(block, values, stages)
            if block.mesh is not outer.mesh:  # projected data have cells of their own
                lines = {axis: line for axis, line in lines.items() if line.coordinate not in block.mesh.edges}
            for axis, gaps in _hiding_gaps(block, values, lines).items():
                if (line := lines[axis]).coordinate is None:
                    raise Unsupported("an integral around another has a peak that is too narrow to follow")
                cut = np.zeros(line.cells[-1] + 1, bool)
                cut[line.cells[:-1][gaps]] = cut[line.cells[1:][gaps]] = True
                found[line.coordinate] = found.get(line.coordinate, False) | cut
    return found


def _hiding_gaps(block: Block, values: list[Array], lines: Mapping[int, _Line]) -> dict[int, Flags]:
    """For each array axis that needs more nodes, flags for the gaps between its nodes in which a term may peak."""
    check = block.form.nonlinearities.check
    positions = {axis: line.positions for axis, line in lines.items()}
    if not lines or not (boxes := check.hidden(values, positions)).any():
        return {}
    # A ridge shows on the lines that cross it. A spot shows on none, and needs more nodes along every axis.
    on_lines = {axis: check.hidden(values, {axis: positions[axis]}) for axis in lines} if len(lines) > 1 else {}
    flagged = {axis: gaps for axis, gaps in on_lines.items() if gaps.any()} or dict.fromkeys(lines, boxes)
    others = {axis: tuple(other for other in range(boxes.ndim) if other != axis) for axis in flagged}
    return {axis: np.asarray(gaps.any(others[axis])) for axis, gaps in flagged.items()}


def _by_step(block: Block, inputs: list[Array], stages: Nodes) -> list[Array]:
    """The inputs as (steps, stages, *sites)."""
    values = [np.array(part, float, ndmin=1 + len(block.form.dimensions), copy=None) for part in inputs]
    return [part.reshape(-1, len(stages) if len(part) > 1 else 1, *part.shape[1:]) for part in values]


def _peaks_at_the_ends(block: Block, values: list[Array], stages: Nodes) -> Iterator[tuple[str, Flags]]:
    """Each coordinate with the cell at whose outer end a term peaks, and has died away by the nearest node.

    exp(-u/1e-6) does so beside a wall where u = 0, although it is monotonic and has no peak between nodes.
    """
    form = block.form
    mesh = block.mesh
    stepping = stages[0] > _STEP_START and not form.plan.ramps  # the stepper itself finds the ends of a ramp
    if form.plan.march and stepping and _peaks_at(block, values, 1, stages, -1.0):
        yield form.plan.march.coordinate, np.ones(1, bool)
    along = [name if form.sites.get(name) == GAUSS else None for name in form.plan.grid]
    along += [name for _, name in form.bound]
    for axis, name in enumerate(along, 2):
        if not name or name in mesh.equispaced:
            continue
        for end in (-1.0, 1.0):
            if _peaks_at(block, values, axis, cell_nodes(mesh.degree, 0), end):
                cut = np.zeros(len(mesh.edges[name]) - 1, bool)
                cut[-1 if end > 0 else 0] = True
                yield name, cut


def _peaks_at(block: Block, values: list[Array], axis: int, nodes: Nodes, end: float) -> bool:
    """Whether, at the `end` (-1 or 1) of an array axis, a term far exceeds its values at that cell's nodes, yet has no
    pole.

    `values` are the inputs of the block's nonlinear terms, and `nodes` the places of one cell's nodes along `axis`. The
    inputs are extrapolated from those nodes to the end.
    """
    if all(part.shape[axis] == 1 for part in values):
        return False
    weights = exact_basis(nodes, (end, end * (1 - _BESIDE), *nodes), 0).T
    cell = (*[slice(None)] * axis, slice(-len(nodes), None) if end > 0 else slice(len(nodes)))
    lines = [part[cell].swapaxes(axis, -1) for part in values]
    with np.errstate(all="ignore"):
        # Along the last axis: at the end, just beside it, and at each node.
        inputs = [part @ weights if part.shape[-1] > 1 else part for part in lines]
        for term in block.form.nonlinearities.kernel(*inputs):
            if np.ndim(term) and term.shape[-1] > 1:
                at_end = np.abs(term[..., 0])
                beside = np.abs(term[..., 1])
                at_nodes = np.abs(term[..., 2:]).max()
                if np.any((beside > _PEAK_FACTOR * at_nodes) & (at_end < _POLE_GROWTH * beside)):
                    return True
    return False


def _on_lines(block: Block, values: list[Array], stages: Nodes) -> tuple[list[Array], dict[int, _Line]]:
    """The values extended to the ends of each axis along which they vary, and those lines of nodes by array axis."""
    form = block.form
    mesh = block.mesh
    shape = np.broadcast_shapes(*(part.shape for part in values))
    lines = {}
    if form.plan.march and shape[1] > 1:
        positions = np.array(stages)
        if stages[0] > _STEP_START:
            values, positions = _from_the_start(values, stages)
        lines[1] = _Line(form.plan.march.coordinate, positions, np.zeros(len(positions), np.intp))
    read = [form.inputs[index] for index in form.nonlinearities.used]
    along = [*((name, form.sites.get(name)) for name in form.plan.grid), *((name, GAUSS) for _, name in form.bound)]
    for axis, (name, sites), variable in zip(range(2, len(shape)), along, form.dimensions):
        if sites is None or sites.kind != "nodes" or shape[axis] == 1:
            continue
        if name is None:
            lines[axis] = _Line(None, unit_rule(mesh)[0], np.zeros(shape[axis], np.intp))
            continue
        extend = _around_the_period if name in mesh.equispaced else _to_the_ends
        values, lines[axis] = extend(block, values, axis, name, sites)
        if symbol(variable) in read:  # exactly, so that no end strays across a break
            across = [-1 if other == axis else 1 for other in range(len(shape))]
            values[read.index(symbol(variable))] = lines[axis].positions.reshape(across)
    return values, lines


def _from_the_start(values: list[Array], stages: Nodes) -> tuple[list[Array], Floats]:
    """The values and the positions along a step's stages, extended so that the gap before the first is checked too.

    The check measures a gap against the values at the nodes around it. No equation holds at the step's start, so what a
    term does there must not be among those alone. The path therefore runs from the start through stages 0, 1, 0 and
    then through all of them. The two neighbouring copies of stage 0 are so far apart that the parabola which the check
    draws between them has its apex at the start.
    """
    lead = stages[0] - _STEP_START
    spacing = stages[1] - stages[0]
    turn = 2 * lead + 2 * np.sqrt(lead * (lead + spacing))
    positions = np.cumsum([0, lead, spacing, spacing, turn, *np.diff(stages)])
    path = [0, 1, 0, *range(len(stages))]
    return [
        _joined(_extrapolated(part, 1, stages, _STEP_START), part.take(path, 1), axis=1) if part.shape[1] > 1 else part
        for part in values
    ], positions


def _to_the_ends(
    block: Block, values: list[Array], axis: int, name: str, sites: AxisSites
) -> tuple[list[Array], _Line]:
    """The values with those extrapolated to each end of an axis of cells, unless a node lies there already."""
    edges = block.mesh.edges[name]
    nodes = cell_nodes(block.mesh.degree, int(sites.value))
    positions = block.mesh.points(name, sites)
    cells = np.arange(len(positions)) // len(nodes)
    inset = nudge(edges[0], edges[-1])
    if nodes[0] > -1:
        values = [_joined(_extrapolated(part, axis, nodes, -1.0), part, axis=axis) for part in values]
        positions = np.append(edges[0] + inset, positions)
        cells = np.append(0, cells)
    if nodes[-1] < 1:
        values = [_joined(part, _extrapolated(part, axis, nodes, 1.0), axis=axis) for part in values]
        positions = np.append(positions, edges[-1] - inset)
        cells = np.append(cells, cells[-1])
    return values, _Line(name, positions, cells)


def _around_the_period(
    block: Block, values: list[Array], axis: int, name: str, _: AxisSites
) -> tuple[list[Array], _Line]:
    """The values with those of the first node repeated a period later, so that the last gap is checked too."""
    positions = block.mesh.points(name, GAUSS)
    positions = np.append(positions, positions[0] + np.ptp(block.mesh.edges[name]))
    values = [_joined(part, part.take([0], axis) if part.shape[axis] > 1 else None, axis=axis) for part in values]
    return values, _Line(name, positions, np.zeros(len(positions), np.intp))


def _extrapolated(values: Floats, axis: int, nodes: Nodes, end: float) -> Floats | None:
    """The values at the outer end of the first cell (-1) or the last (1). None if they do not vary along the axis."""
    if values.shape[axis] == 1:
        return None
    cell = values.take(np.arange(len(nodes)) - len(nodes) * (end > 0), axis)
    nearest = cell.take([-1 if end > 0 else 0], axis)
    change = np.moveaxis(cell - nearest, axis, -1) @ exact_basis(nodes, (end,), 0).T
    return np.asarray(nearest + np.moveaxis(change, -1, axis))


def _joined(*parts: Floats | None, axis: int) -> Floats:
    """Concatenates the parts that are not None."""
    return np.concatenate([part for part in parts if part is not None], axis)

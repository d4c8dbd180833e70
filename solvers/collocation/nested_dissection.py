"""Nested dissection of a grid: halves of halves, cut between cells (George, SIAM J. Numer. Anal. 10, 1973).

A family's coordinates are those along which no equation couples the values. Each of their values is a member.
`system.partners` pairs each row with the unknown at its place, and `tick` reports progress and enforces the deadline.
"""

from collections.abc import Mapping

import numpy as np

from pdsl.compiler.grid.jacobian import GridJacobian
from pdsl.compiler.grid.system import GridEquations
from pdsl.numerics.multifrontal import Dissection, Index, Parts, Tick

_LEAF = 200  # unknowns, below which one dense front is quicker than two

Box = Mapping[str, range]  # of cells along each axis


def can_dissect(system: GridEquations) -> bool:
    """Whether nested dissection suits the grid.

    A band suits one axis of cells better. In a family, a field that lacks a coordinate would have to be eliminated with
    each member.
    """
    plan = system.plan
    on_grid = [field.coordinates == plan.grid for field in plan.fields.values()]
    in_family = not set(plan.grid).isdisjoint(plan.statement.family)
    return (len(plan.grid) > 1 or bool(system.mesh.equispaced)) and (all(on_grid) if in_family else any(on_grid))


def dissection_of(jacobian: GridJacobian, tick: Tick) -> Dissection:
    """The elimination tree of the Jacobian's pattern. Raises LinAlgError if that is structurally singular.

    Fields that lack a coordinate of the grid form the border, which is eliminated last.
    """
    system = jacobian.system
    pattern = jacobian.pattern
    grid = system.plan.grid
    cells = {name: _cell_count(system, name) for name in grid}
    inner = [name for name, field in system.plan.fields.items() if field.coordinates == grid]
    numbers = [np.arange(system.size)[system.columns[name]].reshape(system.shapes[name]) for name in inner]

    def unknowns_in(box: Box) -> Index:
        """The numbers of the unknowns in a box of cells, without those of the border."""
        parts = []
        for field in numbers:
            spans = (
                slice(box[name].start * nodes // cells[name], box[name].stop * nodes // cells[name])
                for name, nodes in zip(grid, field.shape)
            )
            parts.append(field[tuple(spans)].ravel())
        return np.concatenate(parts)

    def split(box: Box, size: float) -> Parts:
        """Halves a box of about `size` unknowns along its longest axis, again and again."""
        divisible = [name for name in grid if len(box[name]) > 1]
        if size <= _LEAF or not divisible:
            return unknowns_in(box)
        # No equation joins the members of a family, so cuts between them are free.
        name = max(divisible, key=lambda name: (name in system.plan.statement.family, len(box[name])))
        halves = box[name][: len(box[name]) // 2], box[name][len(box[name]) // 2 :]
        return tuple(split({**box, name: half}, size * len(half) / len(box[name])) for half in halves)

    whole = {name: range(count) for name, count in cells.items()}
    last_equations = np.flatnonzero(np.isin(system.partners, unknowns_in(whole), invert=True))
    return Dissection(pattern.rows, pattern.columns, system.size, split(whole, system.size), last_equations, tick)


def _cell_count(system: GridEquations, name: str) -> int:
    """How many pieces an axis can be cut into. An equispaced one has pieces as wide as a stencil."""
    mesh = system.mesh
    if name not in mesh.equispaced:
        return len(mesh.edges[name]) - 1
    if not mesh.central:  # a spectral stencil spans the whole axis
        return 1
    return max(mesh.equispaced[name] // (mesh.central + 1), 1)

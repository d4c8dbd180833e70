"""The error of a pass, from the observed order of convergence."""

import math
from collections.abc import Mapping
from itertools import combinations, pairwise, product

import numpy as np

from pdsl.compiler.discontinuities.breaks import all_switches, breaks, is_jump
from pdsl.compiler.discontinuities.smoothness import singular_places
from pdsl.compiler.grid.convolution import kernel_error
from pdsl.fields.axes import CellAxis
from pdsl.fields.base import Field
from pdsl.fields.grid import GridField
from pdsl.language.statement import TIME, Statement
from pdsl.numerics.polynomials import to_legendre
from pdsl.numerics.stencils import along
from pdsl.results.measure import differences
from pdsl.solvers.base import Comparison, Stalled

# Ratios of successive errors: the least that are assumed, whatever is observed,
_SMOOTH_RATIO = 0.5
_HALVING_RATIO = 0.6  # for a scheme of first order,
_SLOW_RATIO = 0.75  # and at a singularity.
_WORST_RATIO, _WORST_SLOW_RATIO = 0.9, 0.97  # Changes that do not fall are noise, unless the solution is singular.
_SLOW_DECAY = 0.3  # of a cell's Legendre terms over two degrees. At the square root of a crack's tip it is about 0.45.
_NOISE = 1e-9  # of a field's range
_ROUNDING_LEVEL = 1e-8
_PROGRESS = 0.7  # by which the changes must fall within a few passes
_USEFUL = 0.1  # the loosest tol that is worth advising


class Estimator:
    """If each pass leaves a ratio r of the error before it, what is left is r / (1 - r) times the last change."""

    def __init__(self, statement: Statement, halving: bool) -> None:
        self.statement, self.halving = statement, halving
        loose = [switch for switch in all_switches(statement) if switch.along(statement) is None]
        # Raising the degree gains little on singular data, which an earlier pass's smooth error can hide.
        self.singular = any(singular_places(statement).values()) or bool(loose)
        self.rough = bool(loose)
        self.jumps = any(
            is_jump(statement, switch.term) and switch.depends_on <= set(statement.domain) for switch in loose
        )
        self.margin = kernel_error(statement)
        self.recent: list[dict[str, Field]] = []
        self.changes: list[float] = []
        self.best = math.inf  # of the estimates that the driver has made

    def compare(self, fields: dict[str, Field], trusted: bool) -> Comparison | None:
        self.recent = [*self.recent[-1:], fields]
        if len(self.recent) < 2:
            return None
        margin, corners = self.margin, bool(singular_corners(self.statement, fields))
        ratio = _SLOW_RATIO if self.singular or corners else _SMOOTH_RATIO
        ratio = _HALVING_RATIO if self.halving else ratio
        if self.changes:
            self._measure()
            # At a singular corner, one change can be small because errors of two kinds cancel.
            recent = self.changes[-3 if corners else -2 :]
            observed = [after / before for before, after in pairwise(recent) if 0 < before < 1]
            ratio = min(max([ratio, *observed[-1:]]), _WORST_SLOW_RATIO if corners else _WORST_RATIO)
            ratio = max([ratio, *(min(earlier, _WORST_RATIO) for earlier in observed[:-1])])
            if self.rough:  # a switch inside a cell makes errors erratic, and two passes can agree by chance
                margin += self.changes[-2] / 2
        elif self.rough:
            return None
        factor = ratio / (1 - ratio)
        return Comparison(self.recent[0], "a solution on a coarser grid", factor, margin) if trusted else None

    def _measure(self) -> None:
        self.changes.append(max(differences(self.statement, self.recent[1], self.recent[0])[0].values()))

    def check_progress(self) -> None:
        """Called when a candidate was not good enough."""
        if len(self.recent) == 2 and not self.changes:
            self._measure()
        changes = self.changes
        patience = 3 if changes and min(changes) < _ROUNDING_LEVEL else 5
        if len(changes) > patience and min(changes[-patience:]) > _PROGRESS * min(changes[:-patience]):
            raise self.stall()

    def advice(self) -> str:
        """A sentence on the tol that has been met, or nothing if there is no useful one."""
        if not 0 < self.best < _USEFUL:
            return ""
        unit = 10.0 ** math.floor(math.log10(self.best))
        return f" Allow a looser tol: it has met {math.ceil(self.best / unit) * unit:.0e}."

    def stall(self) -> Stalled:
        if min(self.changes, default=0.0) < _ROUNDING_LEVEL:
            return Stalled(f"Rounding errors keep it from doing better.{self.advice()}")
        causes = "singular, or the problem ill-posed."
        if TIME in self.statement.domain:
            causes = f"{causes} Or it is chaotic over so long a span, and the domain must end earlier."
        return Stalled(f"Its answers do not settle as the grid is refined. The solution may be {causes}{self.advice()}")


def singular_corners(statement: Statement, fields: Mapping[str, Field]) -> dict[str, set[float]]:
    """By coordinate, the corners of the box and of the parts between breaks at which a field is not smooth.

    There the Legendre terms of the corner's cell fall only as a power of their degree (Mavriplis, Comput. Methods
    Appl. Mech. Eng. 116, 1994). Such a cell spoils the solution everywhere, by far more than it leaves out itself.
    """
    found: dict[str, set[float]] = {}
    for field in fields.values():
        if not isinstance(field, GridField):
            continue
        cells = {
            position: _end_cells(statement, name, axis)
            for position, (name, axis) in enumerate(zip(field.coordinates, field.axes))
            if name in statement.space and isinstance(axis, CellAxis) and len(axis.nodes) > 5
        }
        for pair in combinations(cells, 2):
            slow = _decays_slowly(field, {position: list(cells[position]) for position in pair})
            for is_slow, places in zip(slow.ravel(), product(*(cells[position].values() for position in pair))):
                for position, own in zip(pair, places) if is_slow else ():
                    found.setdefault(field.coordinates[position], set()).update(own)
    return found


def _end_cells(statement: Statement, name: str, axis: CellAxis) -> dict[int, set[float]]:
    """The cells that touch a bound or a break, each with those that it touches."""
    touched = np.isin(axis.edges, [*statement.domain[name], *breaks(statement)[name]])
    cells = np.flatnonzero(touched[:-1] | touched[1:]).tolist()
    return {cell: set(axis.edges[cell : cell + 2][touched[cell : cell + 2]].tolist()) for cell in cells}


def _decays_slowly(field: GridField, cells: Mapping[int, list[int]]) -> np.ndarray:
    """For each pair of these cells along two axes, whether the terms that vary along both fall slowly."""
    series = np.moveaxis(field.values, list(cells), [0, 1]) / (np.ptp(field.values) or 1.0)
    for place, (position, chosen) in zip((0, 2), cells.items()):
        axis = field.axes[position]
        assert isinstance(axis, CellAxis)
        split = series.reshape(*series.shape[:place], axis.cells, -1, *series.shape[place + 1 :]).take(chosen, place)
        series = along(to_legendre(axis.nodes), split, place + 1)
    energy = np.square(series).reshape(*series.shape[:4], -1).mean(axis=-1)
    rows, columns = (np.arange(size)[::-1] for size in energy.shape[1::2])  # degrees below the highest
    below = np.minimum.outer(rows, columns)
    mixed = np.outer(rows < rows[0], columns < columns[0])
    top, before = (np.einsum("aibj,ij->ab", energy, mixed & (below // 2 == rank)) for rank in (0, 1))
    return np.asarray((top > _SLOW_DECAY**2 * before) & (top > _NOISE**2))

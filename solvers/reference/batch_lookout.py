"""Finds the runs that stride over a narrow peak, where the steps or the grid were chosen for other runs."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np
import sympy
from numpy.typing import NDArray
from sympy import Expr

from pdsl.compiler.features import narrow_terms
from pdsl.compiler.grid.blocks import Block, Point
from pdsl.compiler.grid.forms import Form
from pdsl.compiler.grid.mesh import GAUSS
from pdsl.compiler.grid.plan import Plan, placed
from pdsl.compiler.grid.system import System
from pdsl.compiler.hidden import HiddenPeaks
from pdsl.fields.axes import CellAxis
from pdsl.fields.base import Floats
from pdsl.language.symbols import Series, Slot, nonlocal_terms, slots, symbol
from pdsl.language.unknowns import linked
from pdsl.numerics.arrays import broadcast, on_host
from pdsl.numerics.cells import Cells
from pdsl.numerics.polynomials import Nodes, exact_basis

Flags = NDArray[np.bool_]

_SITES = 32
_CELLS = 2000  # of a run; of more, a sample is searched
_CLOSER = (-1.0, -1 + 1e-6, -2 / 3, -1 / 3, 0.0, 1 / 3, 2 / 3, 1 - 1e-6, 1.0)
_STILL = 1e-12  # of a value: less movement is rounding


class Lookout:
    """`HiddenPeaks` for many runs: along the march at a few sites of each, or else along every axis.

    It is false where no term is suspect, as in most problems. `inputs` are the expressions whose values it needs.
    On a grid it leaves the pulses in the data to `feature_edges`.
    """

    def __init__(self, plan: Plan, varying: Collection[str], expressions: Iterable[Expr] | None = None) -> None:
        self.plan, statement = plan, plan.statement
        along = symbol(plan.march.coordinate if plan.march else "no march")
        whole = sympy.Tuple(*(_residuals(plan) if expressions is None else expressions))
        # What holds an unknown function within its range is as smooth as its series.
        series = whole.atoms(Series)
        links = [linked(statement.unknowns[statement.functions[term.args[0]]], term) for term in series]
        atoms = {*series, *nonlocal_terms(whole), *(term for link in links for term, _ in narrow_terms(link))}
        differing, standing = {*map(symbol, (*plan.grid, *varying))}, dict[Expr, Expr]()

        def stand_in(node: Expr) -> Expr:
            fixed = not (slots(node) or node.has(along, Series))
            if not (node in atoms or (node.is_Symbol and slots(node)) or (fixed and node.free_symbols & differing)):
                return node if fixed or not node.args else node.func(*map(stand_in, node.args))
            # Only what stands in as a field is looked into. In an ODE that is all in which the runs differ.
            name = f"input#{len(standing)}"
            return standing.setdefault(node, Slot(name).symbol if slots(node) or not plan.grid else symbol(name))

        parts = sympy.Tuple(*map(stand_in, whole))
        read = HiddenPeaks(statement, parts, [along, *standing.values()]).reads
        self.inputs = [node for node, name in standing.items() if name in read]
        self._peaks = HiddenPeaks(statement, parts, [along, *map(standing.__getitem__, self.inputs)])

    def __bool__(self) -> bool:
        return bool(self._peaks)

    def strides(self, nodes: Nodes, places: Floats, values: Floats) -> Flags:
        """Which rows miss a peak. `places` are (rows, nodes), and `values` are (inputs, rows, nodes)."""
        sizes, changes = np.abs(values[..., 0]), np.abs(values[..., 1:] - values[..., :1]).sum(-1)
        values = np.where((changes > _STILL * sizes)[..., None], values, values[..., :1])
        cells = _Rows([len(places), 1], [(0.0,), nodes])
        return (self._peaks.missed(cells, [places, *values])[:, 0] >= 0) & np.isfinite(changes).all(0)

    @cached_property
    def _form(self) -> Form:
        return Form(self.plan, self.inputs, dict.fromkeys(self.plan.grid, GAUSS))

    def _values(self, system: System, point: Point) -> list[Floats]:
        """The inputs, each as (batch, *sites)."""
        block = system.mesh.remember(("lookout", self._form), lambda: Block(self._form, system.mesh, system.columns))
        state = point.states[0]
        return [broadcast(part, (len(state), *block.shape), state) for part in block.values(point)]

    def on_sites(self, system: System, point: Point) -> Floats:
        """The inputs at a few sites that stand for all, as (inputs, batch, sites)."""
        parts = [part.reshape(len(part), -1) for part in self._values(system, point)]
        picks = np.unique(np.linspace(0, parts[0].shape[1] - 1, _SITES).round().astype(int))
        return np.array([on_host(part[:, picks]) for part in parts])

    def in_step(self, nodes: Nodes, times: Floats, values: Floats) -> Flags:
        """Which runs miss a peak. `times` are (nodes, runs or 1), and `values` are (inputs, nodes * runs, sites)."""
        values = np.moveaxis(values.reshape(len(values), len(nodes), -1, values.shape[-1]), 1, -1)
        return self._by_run(nodes, times.T[:, None], values)

    def in_cells(self, system: System, point: Point) -> Flags:
        """Which runs of a steady problem miss a peak."""
        values = np.array([on_host(part) for part in self._values(system, point)])
        found = np.zeros(values.shape[1], bool)
        for position, name in enumerate(self.plan.grid, 2):
            if isinstance(axis := system.mesh.axis(name, 0), CellAxis):
                lines = np.moveaxis(values, position, -1).reshape(*values.shape[:2], -1, len(axis.nodes))
                found |= self._by_run(axis.nodes, np.zeros(1), lines[:, :, :: 1 + lines.shape[2] // _CELLS])
        return found

    def _by_run(self, nodes: Nodes, places: Floats, values: Floats) -> Flags:
        """`values` are (inputs, runs, ..., nodes)."""
        places = np.broadcast_to(places, values.shape[1:]).reshape(-1, len(nodes))
        found = self.strides(nodes, places, values.reshape(len(values), *places.shape))
        return np.asarray(found.reshape(values.shape[1], -1).any(1))


class _Rows(Cells):
    """One cell in each row, and no row is another's neighbour."""

    def at_the_least(
        self, function: Callable[..., list[Floats]], inputs: Sequence[Floats], absolute: bool
    ) -> tuple[Floats, Flags]:
        """The search is costly, and needless where the distance only rises or falls."""
        values = np.array(inputs)
        distances = function(*(exact_basis(self.nodes[1], _CLOSER, 0) @ values[:, :, 0].mT))[1]
        rises, found = np.diff(distances, axis=0), np.full(len(inputs[0]), np.nan)
        if (turning := (rises.max(0) > 0) & (rises.min(0) < 0)).any():
            found[turning] = super().at_the_least(function, list(values[:, turning]), absolute)[0]
        return found, np.ones(len(found), bool)  # a run that may have a pole is better solved alone


def _residuals(plan: Plan) -> Iterator[Expr]:
    """Those of the equations and, in a march, of the conditions on the walls, with their places written in."""
    yield from (equation.residual for equation in plan.statement.equations)
    for condition in plan.statement.conditions:
        if plan.march and plan.march.coordinate in condition.free:
            yield placed(plan.statement, condition)

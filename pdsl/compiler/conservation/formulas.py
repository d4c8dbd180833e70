"""Traces a statement's expressions into loops over cells.

Each largest part of an expression that depends on the place alone becomes an array, which is filled once for a grid:
with its means over the cells, or with its values just inside their faces. Time and the parameters are scalars, so the
loops serve for any values of the parameters.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.conservation.cells import CellGrid, Points
from pdsl.compiler.conservation.form import ConservationForm
from pdsl.compiler.conservation.initial import evaluated
from pdsl.fields.base import Floats
from pdsl.kernel.evaluator import Kernel
from pdsl.language.statement import TIME
from pdsl.language.symbols import If, Multilinear, symbol
from pdsl.numerics import tracing
from pdsl.numerics.loops import LoopArrays, LoopProgram
from pdsl.numerics.tracing import Number

_LIBRARY: dict[str, Any] = {name: partial(tracing.call, name) for name in tracing.FUNCTIONS}
_LIBRARY |= {
    "abs": abs,
    "array": lambda value: value,
    "inf": np.inf,
    "lookup": tracing.lookup,
    "nan": np.nan,
    "power": tracing.power,
    "sign": lambda x: tracing.where(x > 0.0, 1.0, tracing.where(x < 0.0, -1.0, 0.0)),
    "sqrt": tracing.root,
    "where": tracing.where,
}


@dataclass(frozen=True)
class CellSite:
    """Where data are taken: in the cell `shift` steps along an axis, as their mean or on its lower (-1) or upper (1)
    side."""

    axis: int = 0
    shift: int = 0
    side: int = 0


CELL = CellSite()


class Formulas:
    """Traces the expressions of one problem, and remembers the arrays of data that they read."""

    def __init__(self, form: ConservationForm) -> None:
        self.form = form
        statement = form.statement
        self.coordinates = tuple(map(symbol, statement.space))
        self._space = frozenset(self.coordinates)
        self._fixed = self._space | frozenset(map(symbol, statement.parameters))
        self._parameters = {symbol(name): tracing.scalar(f"parameter {name}") for name in statement.parameters}
        self._bare = replace(statement, parameters={}, unknowns={})  # whose kernels take nothing but their inputs
        self._data: dict[Expr, Expr] = {}  # the symbol that stands for each function of the place
        self._arrays: dict[str, tuple[Expr, int, int]] = {}
        self._lifted: dict[Expr, Expr] = {}

    def __call__(
        self,
        expressions: Sequence[Expr],
        values: Mapping[Expr, Number],
        time: Number,
        site: CellSite = CELL,
        beside: CellSite | None = None,
    ) -> list[Any]:
        """The expressions at these values of their symbols. With `beside`, data are the mean of those at two sites."""
        lifted = [self._lift(sympy.S(expression)) for expression in expressions]
        used = set().union(*(expression.free_symbols for expression in lifted))
        inputs = {**values, symbol(TIME): time}
        for data, name in self._data.items():
            if name in used:
                inputs[name] = self.array(data, site)
                if beside:
                    inputs[name] = 0.5 * (inputs[name] + self.array(data, beside))
        inputs |= self._parameters
        return Kernel(self._bare, lifted, list(inputs)).bound_to(_LIBRARY)(*inputs.values())

    def array(self, data: Expr, site: CellSite = CELL) -> Number:
        """A function of the place, at a site."""
        return tracing.load(self.name_of(data, site), site.axis, site.shift)

    def name_of(self, data: Expr, site: CellSite = CELL) -> str:
        """The name of the array that holds a function of the place."""
        self._data.setdefault(data, symbol(f"data#{len(self._data)}"))
        key = (data, site.axis if site.side else 0, site.side)
        name = f"{self._data[data].name} {key[1]} {key[2]}"
        self._arrays[name] = key
        return name

    def _lift(self, node: Expr) -> Expr:
        """The expression with a symbol for each largest part that depends on the place alone."""
        if node not in self._lifted:
            self._lifted[node] = self._lift_anew(node)
        return self._lifted[node]

    def _lift_anew(self, node: Expr) -> Expr:
        if self._is_data(node):
            return self._data.setdefault(node, symbol(f"data#{len(self._data)}"))
        if isinstance(node, Multilinear):
            return self._lift(node.by_corners())
        if self._space.isdisjoint(node.free_symbols) and not node.has(Multilinear):
            return node
        parts = list(node.args)
        if (node.is_Add or node.is_Mul) and len(data := [part for part in parts if self._is_data(part)]) > 1:
            parts = [node.func(*data), *(part for part in parts if part not in data)]
        if isinstance(node, If) and self._is_data(parts[0]):  # the mean of a level would misplace a curved border
            return If(self._lift(If(parts[0], 1, -1)), self._lift(parts[1]), self._lift(parts[2]))
        return node.func(*map(self._lift, parts))

    def _is_data(self, node: Expr) -> bool:
        return node.free_symbols <= self._fixed and not self._space.isdisjoint(node.free_symbols)

    def arrays_for(self, program: LoopProgram, grid: CellGrid, device: str, compiled: bool) -> LoopArrays:
        """The program's arrays on a grid, with the data and the parameters filled in."""
        tables = [(np.array(table.points), np.array(table.values)) for table in self.form.tabulator.statement.tables]
        arrays = LoopArrays(program, grid.size, grid.strides, tables, device, compiled)
        for name, value in self.form.statement.parameters.items():
            arrays.set(f"parameter {name}", value)
        for name, values in self._values(grid, [name for name in self._arrays if name in program.arrays]):
            arrays.write(name, values)
        return arrays

    def _values(self, grid: CellGrid, names: Sequence[str]) -> Iterator[tuple[str, Floats]]:
        """Each of these arrays of data, on a grid."""
        for name in names:
            data, axis, side = self._arrays[name]
            yield name, grid.flat(self.at(data, grid.points(axis, side))) if side else self.means(data, grid)

    def means(self, data: Expr, grid: CellGrid) -> Floats:
        """A function of the place, averaged over each cell."""
        return grid.averages(lambda points: [self.at(data, points)])[0]

    def at(self, data: Expr, points: Points) -> Floats:
        """A function of the place at points, in the shape of those coordinates that it depends on."""
        known = {symbol(name): values for name, values in points.items() if data.has(symbol(name))}
        return evaluated(self.form.tabulator.statement, [data], known)[0]

    def initial_means(self, expressions: Sequence[Expr], grid: CellGrid) -> list[Floats]:
        """Expressions of the unknowns at the start, averaged over each cell."""
        return grid.averages(lambda points: self.at_start(expressions, points))

    def at_start(self, expressions: Sequence[Expr], points: Points) -> list[Floats]:
        """Expressions of the unknowns in the initial state, at points of space."""
        return evaluated(self.form.tabulator.statement, expressions, self.form.initial.known(points))

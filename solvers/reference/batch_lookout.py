"""Finds the runs that stride over a narrow peak, where the steps or the grid were chosen for other runs."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import sympy
from numpy.typing import NDArray

from pdsl.compiler.features import narrow_terms
from pdsl.compiler.grid.blocks import Block, Point
from pdsl.compiler.grid.forms import Form
from pdsl.compiler.grid.mesh import GAUSS
from pdsl.compiler.grid.plan import Plan
from pdsl.compiler.grid.system import System
from pdsl.compiler.hidden import HiddenPeaks
from pdsl.compiler.kernel import Kernel
from pdsl.fields.base import Floats
from pdsl.language.statement import Statement
from pdsl.language.symbols import If, Lookup, Series, Slot, nonlocal_terms, slots, symbol
from pdsl.language.unknowns import linked
from pdsl.numerics.arrays import broadcast, on_host
from pdsl.numerics.polynomials import Nodes, basis

Flags = NDArray[np.bool_]

_SITES = 32
_MUCH = 0.3
_STILL = 1e-12  # of a value: less movement is rounding


class Lookout:
    """`HiddenPeaks` for many runs. Each site of each run is an ODE to it, and all that differs among them a field.

    `inputs` are the expressions whose values it needs. Use `Lookout.of`, since most problems need none.
    """

    def __init__(self, plan: Plan, along: str, terms: Sequence[sympy.Expr], varying: Collection[str]) -> None:
        statement, whole = plan.statement, sympy.Tuple(*terms)
        names = {*statement.domain, *varying} - {along}
        others = [atom for atom in whole.free_symbols if atom.name in names or Slot.of(atom)]
        inputs = sorted([*whole.atoms(Series), *others], key=str)
        standing = {part: Slot(f"input#{number}").symbol for number, part in enumerate(inputs)}
        whole = whole.xreplace(standing)
        equations = tuple(replace(statement.equations[0], residual=term) for term in whole)
        statement = replace(statement, domain={along: statement.domain[along]}, equations=equations)
        self.plan, self.along, self._peaks = plan, along, HiddenPeaks(statement)
        self.inputs = [next(part for part in inputs if standing[part] == slot.symbol) for slot in self._peaks.slots]
        arguments = [symbol(along), *(slot.symbol for slot in self._peaks.slots)]
        self._screen = None if whole.has(Lookup) else _Screen(statement, whole, arguments)
        self._form: Form | None = None

    @classmethod
    def of(cls, plan: Plan, varying: Collection[str]) -> "Lookout | None":
        """Along the march, or along a steady ODE. On a grid it leaves the pulses in the data to `feature_edges`."""
        statement = plan.statement
        if not plan.march and len(plan.grid) > 1:
            return None
        along = plan.march.coordinate if plan.march else plan.grid[0]
        residuals = sympy.Tuple(*(equation.residual for equation in statement.equations))
        terms = [term for term, _ in narrow_terms(residuals)]
        terms += [term for term in sorted(residuals.atoms(Lookup), key=str) if term.args[1] == 0]
        # What holds an unknown function within its range is as smooth as its series.
        links = [linked(statement.unknowns[statement.functions[s.args[0]]], s) for s in residuals.atoms(Series)]
        terms = [term for term in terms if not any(link.has(term) for link in links)]
        known = set(map(symbol, (*statement.domain, *statement.parameters)))

        def suspect(term: sympy.Expr) -> bool:
            read = slots(term)
            if nonlocal_terms(term) or any(slot.at for slot in read):
                return False
            moves = not plan.grid and term.has(symbol(along)) and term.has(Series, *map(symbol, varying))
            return bool(read or moves) and term.free_symbols <= known | {slot.symbol for slot in read}

        terms = [*filter(suspect, dict.fromkeys(terms))]
        return cls(plan, along, terms, varying) if terms else None

    def strides(self, nodes: Nodes, places: Floats, values: Floats) -> Flags:
        """Which rows miss a peak. `places` are (rows, nodes), and `values` are (inputs, rows, nodes)."""
        both = np.concatenate([np.broadcast_to(places, values.shape[1:])[None], values])
        changes = both - both[..., :1]
        changes *= np.abs(changes) > _STILL * np.abs(both)
        found = np.isfinite(changes.sum((0, 2)))
        if self._screen:
            found &= self._screen(both[..., 0][:, None] + _closer(nodes) @ changes.mT)
        if found.any():
            found[found] = self._peaks.rows(nodes, both[0, found], dict(zip(self._peaks.slots, both[1:, found])))
        return found

    def on_sites(self, system: System, point: Point) -> Floats:
        """The inputs, as (inputs, batch, sites). In a march a few sites stand for all."""
        self._form = self._form or Form(self.plan, self.inputs, dict.fromkeys(self.plan.grid, GAUSS))
        form, state = self._form, point.states[0]
        block = system.mesh.remember(("lookout", form), lambda: Block(form, system.mesh, system.columns))
        count = min(block.size, _SITES) if self.plan.march else block.size
        picks = np.linspace(0, block.size - 1, count).round().astype(int)
        parts = (broadcast(part, (len(state), *block.shape), state) for part in block.values(point))
        return np.array([on_host(part.reshape(len(state), -1)[:, picks]) for part in parts])

    def in_step(self, nodes: Nodes, times: Floats, values: Floats) -> Flags:
        """Which runs miss a peak. `times` are (nodes, runs or 1), and `values` are (inputs, nodes * runs, sites)."""
        values = np.moveaxis(values.reshape(len(values), len(nodes), -1, values.shape[-1]), 1, -1)
        places = np.broadcast_to(times.T[:, None], values.shape[1:]).reshape(-1, len(nodes))
        found = self.strides(nodes, places, values.reshape(len(values), *places.shape))
        return np.asarray(found.reshape(values.shape[1], -1).any(1))

    def in_cells(self, system: System, point: Point) -> Flags:
        """Which runs of a steady ODE miss a peak."""
        values, axis = self.on_sites(system, point), system.mesh.axis(self.along, 0)
        if not (nodes := getattr(axis, "nodes", None)):
            return np.zeros(values.shape[1], bool)
        places = np.tile(axis.points.reshape(-1, len(nodes)), (values.shape[1], 1))
        found = self.strides(nodes, places, values.reshape(len(values), *places.shape))
        return np.asarray(found.reshape(values.shape[1], -1).any(1))


class _Screen:
    """Tells cheaply where a peak is possible at all, which is seldom: a term's distance turns, and changes by much."""

    def __init__(self, statement: Statement, terms: sympy.Tuple, arguments: Sequence[sympy.Expr]) -> None:
        # The power with which a distance's relative change counts, or None where its absolute change does.
        self._powers: dict[sympy.Expr, float | None] = {}
        levels = []
        for term, distance in narrow_terms(terms):
            if not isinstance(term, If):
                relative = term.is_Pow and not isinstance(term.base, sympy.cosh)
                self._powers[distance] = max(abs(float(term.exp)), 1) if relative else None
            elif distance not in self._powers and -distance not in self._powers:
                self._powers[distance] = 1.0
                levels.append(distance)
        self._kernel = Kernel(statement, [*self._powers, *levels], arguments)

    def __call__(self, inputs: Floats) -> Flags:
        """`inputs` are (arguments, points, rows). Two switches in a row may also be the sides of a peak."""
        parts = np.broadcast_arrays(inputs[0], *self._kernel(*inputs))[1:]
        crossings = sum((level.min(0) < 0) & (level.max(0) > 0) for level in parts[len(self._powers) :])
        found = np.zeros(inputs.shape[-1], bool) | (crossings > 1)
        for power, part in zip(self._powers.values(), parts):
            rises, much = np.diff(part, axis=0), np.abs(part).min(0) / power if power else 1.0
            found |= (rises.max(0) > 0) & (rises.min(0) < 0) & (np.ptp(part, axis=0) > _MUCH * much)
        return found


@cache
def _closer(nodes: Nodes) -> Floats:
    """Takes the values at the nodes to those at even points, and just inside the ends."""
    return basis(nodes, np.union1d(np.linspace(-1, 1, 7), [-1 + 1e-6, 1 - 1e-6]))

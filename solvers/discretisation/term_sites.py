"""Where to look for a narrow peak or a pole of a term, in a solution on a mesh that was not adapted to it.

A grid looks between its own nodes. The default knows no nodes, so it looks at every combination of values that the
term's inputs take in the domain. A term that is smooth on a coarse grid of those cannot hide anything from a mesh that
resolves the inputs themselves.

A term's inputs are the coordinates, fields and derivatives that it is a function of, and sites are the points at which
they are sampled. A run is the solution for one set of parameter values. A `Point` is not a place: it holds a batch of
states and their time derivatives, each as (batch, unknowns), with their times and parameters. A warp is one of three
slightly different spacings of the values across a range.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.point import Point
from pdsl.fields.base import Floats
from pdsl.language.calculus import dependence
from pdsl.language.symbols import jet_variables, nonlocal_terms, symbol

if TYPE_CHECKING:
    from pdsl.solvers.discretisation.interface import Discretisation

_MOST_VARYING = 3  # inputs that vary in space, since the cost grows as a power of their number
_MARGIN = 0.05  # of an input's range, added at either end for the boundary, where there are no sites
_NODES = np.linspace(0, 1, 13)  # across a range: a mesh resolves a term that so few values show
_WARPS = np.array([1.0, 0.9, 1.13])  # powers of those nodes, so that no narrow peak lies on a node of all three sets


class TermSites(Protocol):
    """Evaluates the inputs of some terms on a tensor grid."""

    lines: Mapping[int, Floats]  # the places of the sites along each axis of the values that is to be looked along

    def values(self, point: Point, times: int) -> list[Floats]:
        """Each input as (times, runs, *sites), for a batch that has every run at the first time, then at the second."""


class InputRanges:
    """`TermSites` with an axis for each input that varies in space, along which it takes all values of its range."""

    def __init__(self, system: Discretisation, inputs: Sequence[Expr], varying: Sequence[Expr]) -> None:
        """Gives an array axis to each of the `inputs` that is `varying` in space. The others get none."""
        self._sampler = system.sampler(inputs)
        first = 3  # after the axes of times, runs and warps
        self._axes = [first + varying.index(item) if item in varying else None for item in inputs]
        self._dimensions = first + len(varying)
        self.lines: Mapping[int, Floats] = dict.fromkeys(range(first, self._dimensions), _NODES)

    def values(self, point: Point, times: int) -> list[Floats]:
        """Each input as (times, runs, warps, *ranges). One that varies in space spans its range along its own axis."""
        batch = len(point.states[0])
        found = []
        for axis, sampled in zip(self._axes, self._sampler.values(point)):
            sampled = np.broadcast_to(sampled, (batch, *self._sampler.shape))
            sampled = sampled.reshape(times, batch // times, *[1] * (self._dimensions - 2), -1)
            least = sampled.min(axis=-1)
            if axis is None:
                found.append(least)
                continue
            shape = [1, 1, len(_WARPS), *(-1 if other == axis else 1 for other in self.lines)]
            shares = (1 + 2 * _MARGIN) * _NODES ** _WARPS[:, None] - _MARGIN
            found.append(least + np.ptp(sampled, axis=-1) * shares.reshape(shape))
        return found


def input_ranges(system: Discretisation, inputs: Sequence[Expr]) -> InputRanges | None:
    """The `TermSites` that span the ranges of these inputs.

    None if too many of the inputs vary in space, or if one has no value inside the domain, as a normal has none.
    """
    statement = system.plan.statement
    whole = sympy.Tuple(*inputs)
    jets = [jet.symbol for jet in jet_variables(whole) if not jet.outer]
    if nonlocal_terms(whole) or whole.free_symbols - {*jets, *map(symbol, [*statement.domain, *statement.parameters])}:
        return None
    varying = [item for item in inputs if dependence(item, system.plan.grid, statement.fields)]
    return InputRanges(system, inputs, varying) if len(varying) <= _MOST_VARYING else None

"""Keeps an algebraic field on its own root, where its equation has several.

The roots of H*(H - d) = 1e-14 come within 2e-7 of each other as d passes zero, and each then goes on as the other
came. A step would take the wrong one for the smooth continuation. But along one root the Jacobian of the algebraic
equations is regular, so its determinant keeps its sign: Kunkel and Mehrmann, Differential-Algebraic Equations (EMS,
2006), chapter 4. Where the sign changes between two nodes, the steps close in on that place until they see the bend.
From then on each step may change the determinant only by a modest factor, so that a root which falls through many
decades beside others, as in the titration of a weak acid, keeps its leading digits.

An algebraic field has no derivative in its equation. A block is a set of those whose equations are coupled. A step's
nodes are its start and its stages, and a `Point` holds the states at those as one batch. Sites are the points in space
at which the equations are sampled.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from sympy import Expr, Tuple, ordered

from pdsl.compiler.plan import Plan
from pdsl.compiler.point import Point
from pdsl.fields.base import Floats
from pdsl.language.symbols import If, JetVariable, jet_variables, nonlocal_terms, partial
from pdsl.numerics.bisection import Flags
from pdsl.solvers.discretisation.interface import Discretisation

_LARGEST_BLOCK = 200  # fields. Beyond it a determinant costs more than the step, and the roots are not followed.
_MOST_CHANGE = np.log(10)  # of the logarithm of a determinant within a step, once roots have come close
_SETTLING = 100.0  # weighs a determinant's change in an iteration, which then settles it to a thousandth


@dataclass(frozen=True)
class _Block:
    """The nonzero entries of a block's Jacobian, with their rows and columns."""

    fields: tuple[str, ...]
    entries: tuple[Expr, ...]
    rows: tuple[int, ...]
    columns: tuple[int, ...]
    levels: tuple[Expr, ...]  # of the switches in the entries, across which the determinant may jump


class RootBranches:
    """Finds where a step would change roots. It is false if no algebraic equation is nonlinear in its own fields."""

    def __init__(self, system: Discretisation) -> None:
        self._blocks = [
            (block, group.sampler(block.entries), group.sampler(block.levels) if block.levels else None)
            for group in ([] if system.linear else system.site_groups)
            for block in _nonlinear_blocks(system.plan, group.fields)
        ]
        self.fields = [name for block, *_ in self._blocks for name in block.fields]
        self._has_come_close = False
        self._may_take_decades = not system.plan.grid  # on a grid some site is always in a bend
        self._signs: list[Floats] = []  # of each block's determinants, on the root that the steps have followed

    def __bool__(self) -> bool:
        return bool(self._blocks)

    def share(self, nodes: Point, places: Floats) -> float:
        """The fraction of a step at which a determinant first changes sign or changes too much, or one.

        `places` are those of the nodes.
        """
        share = 1.0
        determinants = list(self._determinants(nodes))
        self._signs = [signs[0] for signs, _ in determinants]
        for (signs, logarithms), is_smooth in zip(determinants, self._smooth_gaps(nodes)):
            gaps, sites = np.nonzero((signs[:-1] * signs[1:] < 0) & is_smooth)
            within = 1 / (1 + np.exp(logarithms[gaps + 1, sites] - logarithms[gaps, sites]))
            share = min(share, (places[gaps] + within * np.diff(places)[gaps]).min(initial=1.0))
            self._has_come_close |= bool(len(gaps))
            if self._has_come_close and self._may_take_decades and np.all(is_smooth):
                changes = np.maximum.accumulate(np.abs(logarithms - logarithms[0]).max(axis=1))
                if _MOST_CHANGE < changes[-1] < np.inf:
                    share = min(share, np.interp(_MOST_CHANGE, changes, places))
        return float(share)

    def _smooth_gaps(self, nodes: Point) -> Iterator[Flags]:
        """For each block, as (gaps between nodes, sites): where it meets no switch, at which no step could close in."""
        count = len(nodes.states[0])
        for *_, sampler in self._blocks:
            levels = [np.broadcast_to(own, (count, *sampler.shape)) for own in sampler.values(nodes)] if sampler else []
            sides = np.reshape(levels, (len(levels), count, -1 if levels else 1)) > 0
            yield (sides[:, :-1] == sides[:, 1:]).all(axis=0)

    def moved(self, before: Point, after: Point) -> float:
        """The largest relative change of a determinant between two points, by which a step's iteration is judged."""
        largest = 0.0
        for (old_signs, old), (signs, new) in zip(self._determinants(before), self._determinants(after)):
            changes = np.abs(old_signs * signs * np.exp(old - new) - 1)
            largest = max(largest, float(np.max(changes, initial=0.0, where=np.isfinite(changes))))
        return _SETTLING * largest if self._may_take_decades else largest

    def is_on_the_same_root(self, point: Point) -> bool:
        """Whether the determinants have the signs that they had in the last step, if there was one on this mesh."""
        return all((old * signs >= 0).all() for old, (signs, _) in zip(self._signs, self._determinants(point)))

    def _determinants(self, point: Point) -> Iterator[tuple[Floats, Floats]]:
        """Each block's signs and logarithms of the determinant, as (batch, sites)."""
        count = len(point.states[0])
        for block, sampler, _ in self._blocks:
            size = len(block.fields)
            matrices = np.zeros((count, *sampler.shape, size, size))
            for row, column, values in zip(block.rows, block.columns, sampler.values(point)):
                matrices[..., row, column] = values
            yield np.linalg.slogdet(matrices.reshape(count, -1, size, size))


@lru_cache(maxsize=64)
def _nonlinear_blocks(plan: Plan, fields: tuple[str, ...]) -> list[_Block]:
    """The blocks among these fields whose Jacobian depends on the block's own values."""
    assert plan.march
    without_rates = {name for name in fields if not plan.march.orders.get(name)}
    algebraic = [name for name in fields if name in without_rates and _is_pointwise(plan, name, without_rates)]
    if not algebraic:
        return []
    numbers = {name: number for number, name in enumerate(algebraic)}
    links = [(numbers[name], numbers[other]) for name in algebraic for other in _held(plan, name) if other in numbers]
    graph = sparse.coo_array((np.ones(len(links)), tuple(zip(*links))), shape=(len(algebraic),) * 2)
    # In block triangular form the determinant is a product, and two changes of sign in it would hide each other.
    groups: dict[int, list[str]] = {}
    for name, label in zip(algebraic, connected_components(graph, connection="strong")[1]):
        groups.setdefault(label, []).append(name)
    blocks = [_block(plan, names) for names in groups.values() if len(names) <= _LARGEST_BLOCK]
    return [block for block in blocks if _has_branches(block)]


def _held(plan: Plan, name: str) -> set[str]:
    """The fields in a field's equation."""
    return {jet.field for jet in jet_variables(plan.fields[name].residual)}


def _is_pointwise(plan: Plan, name: str, without_rates: set[str]) -> bool:
    """Whether a field's equation holds it, and holds the fields without rates only by their values at the site."""
    residual = plan.fields[name].residual
    jets = [jet for jet in jet_variables(residual) if jet.field in without_rates]
    is_plain = all(jet == JetVariable(jet.field) for jet in jets) and not nonlocal_terms(residual)
    return is_plain and JetVariable(name) in jets


def _block(plan: Plan, names: Sequence[str]) -> _Block:
    """The Jacobian of these fields' equations by these fields."""
    places = [(i, j) for i, name in enumerate(names) for j, other in enumerate(names) if other in _held(plan, name)]
    entries = tuple(partial(plan.fields[names[i]].residual, JetVariable(names[j]).symbol) for i, j in places)
    rows, columns = zip(*places)
    levels = dict.fromkeys(switch.args[0] for switch in ordered(Tuple(*entries).atoms(If)))
    return _Block(tuple(names), entries, rows, columns, tuple(levels))


def _has_branches(block: _Block) -> bool:
    """Whether the block is nonlinear in its own fields, apart from any switch between linear pieces."""
    held = ((entry, jet) for entry in block.entries for jet in jet_variables(entry) if jet.field in block.fields)
    slopes = (partial(entry, jet.symbol) for entry, jet in held)
    return any(slope != 0 for slope in slopes)

"""Relations integrated over each element of a mesh: conditions as they stand, and equations with their fluxes.

A term c dF/dx is integrated by parts, to c F on the element's facets, where F is the mean of the two sides. So the
flux through a facet leaves one element as it enters the next, and a jump in it counts, within an element too.

A relation is an equation or a condition, and its defect is the integral of its residual, which should be zero. Elements
are cells or facets of the mesh, and a patch is a group of them. A `MeshSnapshot` is the computed answer over a window
of time, and all integrals are means over that. The companion is a second approximation, whose difference shows the
discretisation error. A `SettledKernel` evaluates expressions with each cell's own material. A facet's number is its
cell's times `FACETS_PER_CELL` plus its own in that cell, and `mesh.opposite` is the same facet from the other side, or
negative.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.audit.answer import EXPLAINED, LEAST_IN_CONDITIONS, LEAST_IN_EQUATIONS
from pdsl.compiler.audit.balances import derivative_terms
from pdsl.compiler.audit.defect import Defect
from pdsl.compiler.audit.mesh_samples import MeshSnapshot, SettledKernel, exact
from pdsl.compiler.audit.mesh_sources import source_sums
from pdsl.compiler.audit.ranges import RangeCheck
from pdsl.compiler.integrals import with_true_normals
from pdsl.compiler.levelsets import Indices, Mask
from pdsl.compiler.on_meshes.materials import Materials
from pdsl.compiler.point_sources import split_point_sources
from pdsl.fields.base import Floats
from pdsl.language.statement import Relation, Statement
from pdsl.language.symbols import (
    Floor,
    If,
    Lookup,
    differentiate,
    expand_derivatives,
    jet_variables,
    normal,
    outer_derivatives,
    symbol,
)
from pdsl.numerics.mesh.mesh import FACETS_PER_CELL
from pdsl.numerics.mesh.quadrature import CellRule, Elements, FacetRule

_EXTRA_DEGREE = 2  # of quadrature, beyond the fields' order: higher terms of products are as small as their own last
_CANCELLED = 1e-6  # of a facet's area: what is left of a constant's flux from both sides is less
_CHECK_DEGREE = 4  # more again, for a second rule whose difference is the first one's error


@dataclass(frozen=True)
class ElementSums:
    """Arrays of (relations, elements), but `on_facets` is (relations, facet numbers) and `limit` is (relations,).

    `allowed` is what the answer's error may make of each element's `defect`. What `on_facets` adds counts only on the
    border of a patch, since it cancels inside. `limit` is the defect that tol allows in all patches together.
    """

    defect: Floats
    allowed: Floats
    on_facets: Floats | None
    limit: Floats


class MeshBalances(ABC):
    """Relations that hold on the same elements. `expressions` begins with what is integrated over them for each."""

    def __init__(
        self, snapshot: MeshSnapshot, relations: Sequence[Relation], elements: Elements, expressions: Sequence[Expr]
    ) -> None:
        """Compiles the expressions, and sets up a check of each relation's roots, logarithms and denominators."""
        self.relations = relations
        self.elements = elements
        self.kernel = SettledKernel(snapshot.materials, expressions)
        self._degree = snapshot.order + _EXTRA_DEGREE
        self._ranges = [
            RangeCheck(snapshot.answer, replace(relation, residual=terms), self.kernel.inputs)
            for relation, terms in zip(relations, self.terms())
        ]

    @abstractmethod
    def terms(self) -> list[Expr]:
        """For each relation, a sum of all that is evaluated for it."""

    @abstractmethod
    def residual(self, row: int) -> Expr:
        """What is integrated for one relation, with its derivatives carried out."""

    @abstractmethod
    def sums(self, snapshot: MeshSnapshot) -> ElementSums:
        """The integrals over each element, as means over the snapshot's window."""

    def out_of_range(self) -> list[Defect]:
        """What `sums` has met of roots, logarithms and denominators that leave their range."""
        return [defect for ranges in self._ranges if (defect := ranges.defect())]

    def with_uncertainties(self, snapshot: MeshSnapshot, sums: ElementSums, chosen: Mask) -> ElementSums:
        """The sums, with the chosen elements also allowed what the companion and quadrature's error explain."""
        elements = self.elements[chosen]
        count = len(self.relations)
        differences = self._companion_differences(snapshot, elements)[:count]
        rules = [self._integrals(snapshot, elements, self._degree + more)[:count] for more in (0, _CHECK_DEGREE)]
        allowed = sums.allowed.copy()
        allowed[:, chosen] += EXPLAINED * (differences + np.abs(rules[0] - rules[1]))
        return replace(sums, allowed=allowed)

    def samples(self, snapshot: MeshSnapshot) -> Iterator[tuple[CellRule, Indices, list[Floats]]]:
        """The rules over the elements, each with its points' elements and the kernel's inputs there."""
        for rule, owners in snapshot.rules(self.elements, self._degree, self.kernel.nonlinear):
            inputs = snapshot.inputs(self.kernel.inputs, rule, self.kernel.nonlinear)
            if self.kernel.nonlinear:  # as any root or denominator of the solution is
                coordinates = snapshot.coordinates(rule.points)
                flat = [part.ravel() for part in np.broadcast_arrays(*inputs, *coordinates.values())]
                for ranges in self._ranges:
                    ranges.at_points(dict(zip(coordinates, flat[len(inputs) :])), flat[: len(inputs)])
            yield rule, owners, inputs

    def _integrals(self, snapshot: MeshSnapshot, elements: Elements, degree: int) -> Floats:
        """What is integrated for each relation, over each element, by a rule of this degree."""
        parts = []
        for rule, owners in snapshot.rules(elements, degree, self.kernel.nonlinear):
            values = snapshot.values(self.kernel, rule)
            parts.append(summed(values[: len(self.relations)] * rule.weights, owners, len(elements)))
        return np.sum(parts, axis=0)

    def _companion_differences(
        self, snapshot: MeshSnapshot, elements: Elements, kernel: SettledKernel | None = None
    ) -> Floats:
        """The integral over each element of how much each expression differs for the companion.

        It is taken at a few instants, since the means of two approximations may agree by chance.
        """
        kernel = kernel or self.kernel
        parts = []
        for rule, owners in snapshot.rules(elements, snapshot.order):
            for time, weight in zip(snapshot.thinned.window.times, snapshot.thinned.window.weights):
                ours, theirs = (snapshot.at(time).values(kernel, rule, companion) for companion in (False, True))
                parts.append(weight * summed(np.abs(ours - theirs) * rule.weights, owners, len(elements)))
        return np.sum(parts, axis=0)


def summed(values: Floats, owners: Indices, count: int) -> Floats:
    """Sums (..., points) over each of `count` owning elements. Values that are not finite are left to `RangeCheck`."""
    starts = np.flatnonzero(np.diff(owners, prepend=-1))  # of the runs of points that have one owner
    totals = np.zeros((count, *values.shape[:-1]))
    np.add.at(totals, owners[starts], np.add.reduceat(_finite(values), starts, axis=-1).T)
    return totals.T


class ConditionBalances(MeshBalances):
    """Conditions on facets, or in cells as initial ones are. `where` is what is left of theirs on these elements."""

    def __init__(self, snapshot: MeshSnapshot, relations: Sequence[Relation], elements: Elements, where: Expr) -> None:
        """Multiplies each residual by `where`, which is 1 where the condition holds and 0 elsewhere."""
        statement = snapshot.answer.statement
        where = where.xreplace({symbol(name): exact(name) for name in statement.space})
        expanded = [expand_derivatives(relation.written, statement.fields) for relation in relations]
        if elements.are_facets:
            expanded = [with_true_normals(statement, residual) for residual in expanded]
        self._residuals = [residual * where for residual in expanded]
        super().__init__(snapshot, relations, elements, self._residuals)

    def terms(self) -> list[Expr]:
        """Each condition's residual, times `where`."""
        return self._residuals

    def residual(self, row: int) -> Expr:
        return self._residuals[row]

    def sums(self, snapshot: MeshSnapshot) -> ElementSums:
        """Each condition's defect on each element, with the allowances that enclosures of its residual give."""
        totals = np.zeros((3, len(self.relations), len(self.elements)))
        for rule, owners, inputs in self.samples(snapshot):
            cells = rule.points.cells
            intervals = snapshot.within_error(self.kernel.inputs, inputs, cells, LEAST_IN_CONDITIONS)
            rows = [self.kernel.values(inputs, cells, snapshot.window)]
            rows += [self.kernel.widths(bounds, cells, snapshot.window) for bounds in intervals]
            totals += [summed(row * rule.weights, owners, len(self.elements)) for row in rows]
        defect, within_tol, allowed = totals
        return ElementSums(defect, allowed, None, within_tol.sum(axis=1))


@dataclass(frozen=True)
class _MeshFlux:
    """The term `factor` times the derivative of `quantity` along an axis, in the equation of that row.

    It `is_step` if the quantity is constant in each material. Then the term lies on the facets between those alone, and
    its factor may be infinite elsewhere.
    """

    row: int
    axis: int
    factor: Expr
    quantity: Expr
    is_step: bool = False


class EquationBalances(MeshBalances):
    """Equations in all the cells, each weighted by the volume element of the coordinates."""

    def __init__(self, snapshot: MeshSnapshot, relations: Sequence[Relation]) -> None:
        """Integrates each equation by parts, into sources in the cells and fluxes through their facets.

        The kernel gives the sources, then the fluxes' quantities, then their factors. `_rows`, as (equations, fluxes),
        sums each equation's fluxes.
        """
        statement = snapshot.answer.statement
        mesh = snapshot.mesh
        rests, self._point_sources = zip(*(split_point_sources(statement, relation) for relation in relations))
        split = [_by_parts(statement, rest, row, _steps(snapshot.materials, rest)) for row, rest in enumerate(rests)]
        self._weight = statement.volume_element
        self._sources = [source for source, _ in split]
        self._fluxes = [flux for _, fluxes in split for flux in fluxes]
        self._rows = np.array([[flux.row == row for flux in self._fluxes] for row in range(len(relations))], float)
        self._facets = Elements(mesh, np.sort(mesh.facets), are_facets=True)
        quantities = [flux.quantity for flux in self._fluxes]
        factors = [flux.factor for flux in self._fluxes]
        crossing = [flux.quantity * normal(statement.space[flux.axis]) for flux in self._fluxes]
        terms = [factor * through for factor, through in zip(factors, crossing)]
        self._on_facets = SettledKernel(snapshot.materials, [*crossing, *factors, *terms])
        cells = Elements(mesh, np.arange(len(mesh)))
        super().__init__(snapshot, relations, cells, [*self._sources, *quantities, *factors])

    def terms(self) -> list[Expr]:
        """For each equation, its source plus its fluxes' quantities, in which poles and peaks are sought."""
        return [
            source + sympy.Add(*(flux.quantity for flux in self._fluxes if flux.row == row))
            for row, source in enumerate(self._sources)
        ]

    def residual(self, row: int) -> Expr:
        """The residual of the equation in that row, times the volume element."""
        return self.relations[row].residual * self._weight

    def sums(self, snapshot: MeshSnapshot) -> ElementSums:
        """Each equation's defect in each cell, which is its source plus its outflows, with the allowances."""
        count = len(self.relations)
        cells = len(self.elements)
        defect = np.zeros((count, cells))
        volumes = np.zeros(cells)
        window = snapshot.window
        means: list[Any] = [0.0] * len(self.kernel.inputs)
        for rule, owners, inputs in self.samples(snapshot):
            defect += summed(
                self.kernel.values(inputs, rule.points.cells, window)[:count] * rule.weights, owners, cells
            )
            volumes += np.bincount(owners, rule.weights, cells)
            means = [mean + summed(part * rule.weights, owners, cells) for mean, part in zip(means, inputs)]
        # The allowances need no accuracy, so they are taken at each cell's mean values.
        numbers = self.elements.numbers
        inputs = [mean / volumes for mean in means]
        within_tol, allowed = (
            np.nan_to_num(self.kernel.widths(bounds, numbers, window), nan=np.inf, posinf=np.inf)
            for bounds in snapshot.within_error(self.kernel.inputs, inputs, numbers, LEAST_IN_EQUATIONS)
        )
        limit = _finite(within_tol[:count]) @ volumes
        if not self._fluxes:
            return ElementSums(defect, allowed[:count] * volumes, None, limit)
        quantities = slice(count, count + len(self._fluxes))
        factors = np.abs(_finite(self.kernel.values(inputs, numbers, window)[quantities.stop :]))
        # A defect in one place may be as large as tol allows the flux through a whole cross-section to be off.
        statement = snapshot.answer.statement
        lengths = np.array([statement.length(statement.space[flux.axis]) for flux in self._fluxes])
        limit = limit + self._rows @ (_finite(factors * within_tol[quantities]) @ volumes / lengths)
        outflows, areas = self._outflows(snapshot)
        uncertain = np.repeat(_finite(factors * allowed[quantities]), FACETS_PER_CELL, axis=1)
        on_facets = self._rows @ (uncertain * areas[[flux.axis for flux in self._fluxes]])
        defect += (self._rows @ outflows).reshape(count, cells, FACETS_PER_CELL).sum(axis=2)
        for row, sources in enumerate(self._point_sources):
            for source in sources:
                counted, touching = source_sums(snapshot, source)
                defect[row] += counted
                on_facets[row, self._facets.numbers] += touching[self._facets.cells]
        return ElementSums(defect, allowed[:count] * volumes, on_facets, limit)

    def _outflows(self, snapshot: MeshSnapshot) -> tuple[Floats, Floats]:
        """By facet number: each flux's term on the facet, and the facet's area as seen along each axis."""
        mesh = snapshot.mesh
        kernel = self._on_facets
        count = len(self._fluxes)
        size = len(mesh) * FACETS_PER_CELL
        sums = np.zeros((3 * count, size))
        areas = np.zeros((mesh.dimension, size))
        total = np.zeros(size)
        for rule, owners in snapshot.rules(self._facets, self._degree, kernel.nonlinear):
            facets = self._facets.numbers[owners]
            assert isinstance(rule, FacetRule)
            sums += summed(snapshot.values(kernel, rule) * rule.weights, facets, size)
            areas += summed(np.abs(rule.normals.T) * rule.weights, facets, size)
            total += np.bincount(facets, rule.weights, size)
        crossing, factors, own = np.split(sums, 3)
        jumps = np.where(mesh.opposite >= 0, crossing + crossing[:, mesh.opposite], 0.0)
        at_steps = np.where(np.abs(jumps) > _CANCELLED * total, -(own + own[:, mesh.opposite]) / 2, 0.0)
        is_step = np.array([[flux.is_step] for flux in self._fluxes])
        return np.where(is_step, at_steps, own - _finite(factors / total) * jumps / 2), areas

    def with_uncertainties(self, snapshot: MeshSnapshot, sums: ElementSums, chosen: Mask) -> ElementSums:
        """Also allows, on the facets of the chosen cells, what the companion's difference in the fluxes explains."""
        sums = super().with_uncertainties(snapshot, sums, chosen)
        if sums.on_facets is None:
            return sums
        terms = [
            flux.factor * flux.quantity * normal(snapshot.answer.statement.space[flux.axis]) for flux in self._fluxes
        ]
        opposite = snapshot.mesh.opposite[self._facets.numbers]
        facets = self._facets[chosen[self._facets.cells] | ((opposite >= 0) & chosen[opposite // FACETS_PER_CELL])]
        differences = self._companion_differences(snapshot, facets, SettledKernel(snapshot.materials, terms))
        on_facets = sums.on_facets.copy()
        on_facets[:, facets.numbers] += EXPLAINED * self._rows @ differences
        return replace(sums, on_facets=on_facets)


def _finite(values: Floats) -> Floats:
    """The values, with zero for each that is not finite, as on an axis."""
    return np.where(np.isfinite(values), values, 0.0)


def _steps(materials: Materials, written: Expr) -> frozenset[Expr]:
    """What the equation differentiates that is a number in each material, as the step under a delta is."""
    operands = [term.args[0] for term in outer_derivatives(written) if term.args[0].has(If, Floor)]
    labels = materials.labels.tolist()
    return frozenset(own for own in operands if all(materials.settled(own, label).is_Number for label in labels))


@lru_cache(maxsize=64)
def _by_parts(statement: Statement, written: Expr, row: int, steps: frozenset[Expr]) -> tuple[Expr, list[_MeshFlux]]:
    """An equation as what is integrated over a cell, and the fluxes that are integrated over its facets.

    `written` is the equation's left side minus its right, with outer derivatives not yet carried out. `row` is the
    equation's number, which each flux records. `steps` are the operands that are constant in each material.
    """
    weight = statement.volume_element
    fields = statement.fields
    sources = []
    fluxes = []
    for _, term, operand, coordinate in list(derivative_terms(written, statement.space)):
        factors = [found[0] for found in derivative_terms(written, statement.space) if found[1] == term]
        if not factors or factors[0].has(term):
            continue
        factor = expand_derivatives(factors[0], fields) * weight
        quantity = expand_derivatives(operand, fields)
        axis = statement.space.index(coordinate)
        if operand in steps:
            written = _without(written, term)
            fluxes.append(_MeshFlux(row, axis, factor, quantity, is_step=True))
            continue
        is_smooth = not jet_variables(factor) and not factor.has(If, Floor, Lookup)
        if _has_pole(statement, factor) or (quantity.is_Symbol and not is_smooth and not _is_derivative(quantity)):
            continue  # as u*u_x and u_r/r: these stay as they are, with no jump to count
        written = _without(written, term)
        sources.append(-quantity * differentiate(factor, coordinate, fields))
        # A smooth factor is taken inside the flux, so that the two sides of a facet cancel exactly.
        fluxes.append(_MeshFlux(row, axis, *((sympy.S.One, factor * quantity) if is_smooth else (factor, quantity))))
    return sympy.Add(expand_derivatives(written, fields) * weight, *sources), fluxes


def _is_derivative(quantity: Expr) -> bool:
    """Whether it holds a derivative of a field."""
    return any(jet.derivative for jet in jet_variables(quantity))


def _has_pole(statement: Statement, factor: Expr) -> bool:
    """Whether it divides by a coordinate that vanishes in the domain, as on an axis."""
    axes = {symbol(name) for name in statement.space if np.prod(statement.domain[name]) <= 0}
    return any(power.base in axes and power.exp.is_negative for power in factor.atoms(sympy.Pow))


def _without(written: Expr, term: Expr) -> Expr:
    """The expression with zero for one outermost derivative. The same term inside another derivative stays."""
    hidden = {other: sympy.Dummy(real=True) for other in outer_derivatives(written) if other != term}
    return written.xreplace(hidden | {term: sympy.S.Zero}).xreplace({name: other for other, name in hidden.items()})

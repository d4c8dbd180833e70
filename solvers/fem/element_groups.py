"""Takes the Jacobian of an integral over cells to the data at its points of quadrature, which stand for its matrix.

A slot is a function's value, or its derivative along one axis. A class is the cells that share their shape functions. A
jet variable is the symbol for a field or one of its derivatives, and also names that derivative of a test function.
"""

from collections.abc import Iterator, Mapping

import numpy as np
from sympy import Expr

from pdsl.compiler.weak.algebra import jets_in
from pdsl.compiler.weak.conditions import Terms
from pdsl.compiler.weak.divergence import in_space
from pdsl.fields.base import Floats
from pdsl.language.symbols import JetVariable, symbol, symbols_in
from pdsl.numerics.element_matrix import ElementGroup
from pdsl.numerics.mesh.mapping import CellPoints
from pdsl.solvers.fem.basis import ShapeFunctions
from pdsl.solvers.fem.integrals import Integral, rule_degree
from pdsl.solvers.fem.quadrature import lagrange_table, reference_rule
from pdsl.solvers.fem.space import ProductSpace
from pdsl.solvers.fem.to_field import element_type

Partials = Mapping[JetVariable, Terms]  # for each derivative of a trial function, the factor of each test function's


def has_first_derivatives_only(partials: Partials) -> bool:
    return all(len(in_space(jet)) < 2 for trial, terms in partials.items() for jet in (trial, *terms))


def element_groups(space: ProductSpace, integral: Integral, partials: Partials) -> Iterator[ElementGroup]:
    """A group for each class that has cells in the integral's regions. All fields must have the same degree."""
    mesh = space.mesh
    coefficients = _Coefficients(space, integral, partials)
    is_inside = np.zeros(len(mesh.cells), bool)
    is_inside[np.concatenate([mesh.cells.parts[name] for name in integral.integrand.regions])] = True
    starts = np.array([space.columns[name].start for name in space.bases])
    degree = rule_degree(mesh, integral.integrand.density)
    for classes in zip(*(basis.classes for basis in space.bases.values())):
        own = classes[0]
        if not (chosen := is_inside[own.cells]).any():
            continue
        kind = element_type(own.block)
        points = CellPoints(own.block, own.in_block[chosen], reference_rule(kind, own.block.shape, degree)[0][None])
        transforms = np.zeros((*points.determinants.shape, mesh.dimension + 1, mesh.dimension + 1))
        transforms[..., 0, 0] = 1.0
        transforms[..., 1:, 1:] = points.inverse_jacobians.swapaxes(2, 3)
        kept = coefficients.slots
        yield ElementGroup(
            np.stack([each.dofs[chosen] for each in classes], axis=1) + starts[:, None],
            _table(kind, own.shapes, degree, kept.start),
            transforms[..., kept, kept] * np.sqrt(np.abs(points.determinants))[..., None, None],
            coefficients.at(points),
        )


class _Coefficients:
    """The factors of the products of slots in one integral. `slots` leaves out the value if no factor needs it."""

    def __init__(self, space: ProductSpace, integral: Integral, partials: Partials) -> None:
        """Compiles the distinct expressions, and notes the place of each term."""
        self._mesh = space.mesh
        fields = list(space.bases)
        grid = space.form.plan.grid

        def slot(jet: JetVariable) -> int:
            return sum(1 + grid.index(name) for name in in_space(jet))

        entries = {
            (slot(test), fields.index(test.field), fields.index(trial.field), slot(trial)): term
            for trial, terms in partials.items()
            for test, term in terms.items()
        }
        distinct: list[Expr] = list(dict.fromkeys(entries.values()))
        self._places = np.array(list(entries)).T
        self._numbers = [distinct.index(term) for term in entries.values()]
        self._shape = (len(grid) + 1, len(fields), len(fields), len(grid) + 1)
        self._function = integral.function_of(distinct)
        self.slots = slice(1 if self._places[[0, 3]].all() else 0, None)
        has_fields = any(jet.field in fields for jet in jets_in(*distinct))
        self._varies = has_fields or any(symbol(name) in symbols_in(term) for term in distinct for name in grid)
        self._constant: Floats | None = None

    def at(self, points: CellPoints) -> Floats:
        """The coefficients as an `ElementGroup` holds them. Constant ones are evaluated at one point, once."""
        if self._varies:
            return self._evaluated(points)
        if self._constant is None:
            self._constant = self._evaluated(CellPoints(points.block, points.cells[:1], points.reference[:, :1]))
        return self._constant

    def _evaluated(self, points: CellPoints) -> Floats:
        values = self._function(self._mesh.converter.mapped(self._mesh.cells.joined([points])))
        found = np.zeros((len(points.cells), points.reference.shape[1], *self._shape))
        test_slots, test_fields, trial_fields, trial_slots = self._places
        found[:, :, test_slots, test_fields, trial_fields, trial_slots] = values.reshape(*found.shape[:2], -1)[
            ..., self._numbers
        ]
        return np.ascontiguousarray(found[:, :, self.slots, :, :, self.slots])


def _table(kind: str, shapes: ShapeFunctions, degree: int, first_slot: int) -> Floats:
    """The shape functions' slots at a rule's points, times the roots of its weights, as (points, slots, functions)."""
    lagrange = lagrange_table(kind, shapes.cell, shapes.order, degree)[first_slot:].swapaxes(0, 1)
    roots = np.sqrt(reference_rule(kind, shapes.cell, degree)[1])
    return np.tensordot(lagrange * roots[:, None, None], shapes.at_nodes, 1)

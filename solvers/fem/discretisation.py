"""Galerkin's method with continuous elements of high order, as a `Discretisation`.

See P. G. Ciarlet, The Finite Element Method for Elliptic Problems (North-Holland, 1978).

A state is the vector of all unknowns. Arrays of states are (batch, unknowns). A `Point` is not a place: `states[k]`
holds the k-th time derivative of a batch of states, as (batch, unknowns), beside their `time` and `parameters`. A
member is one state of the batch. A march is an integration in time. A pass is one solve of the whole problem at one
accuracy. `plan.grid` names the coordinates of space. A uniform field does not depend on space, and has one unknown.
The global numbers are the values and time derivatives of the fields that do not depend on space, and the
functionals, which are integrals or point values of fields. A multiplier is a uniform field that is added so that one
more condition can be imposed.

A `MeshRecipe` tells how to make a mesh from the coarse one: by rounds of bisection, then by `layers` of geometric
grading toward singular places and toward the boundary pieces in `walls`, with polynomials of degree `order`. The
loads are the residual of the zero state.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import sparse
from sympy import Expr

from pdsl.compiler.audit.defect import Defect
from pdsl.compiler.discontinuities.breaks import Switch
from pdsl.compiler.levelsets import Mask
from pdsl.compiler.point import Point
from pdsl.compiler.weak.form import WeakForm
from pdsl.compiler.weak.plan import Role
from pdsl.fields.base import Field, Floats
from pdsl.language.statement import Statement
from pdsl.language.symbols import JetVariable, is_kink, jet_variables, nonlocal_terms
from pdsl.numerics.polynomials import Nodes
from pdsl.results.work import Work
from pdsl.solvers.discretisation.interface import Indicators, Unresolved
from pdsl.solvers.discretisation.level import Level
from pdsl.solvers.discretisation.sampling import SiteSampler
from pdsl.solvers.fem.adaptivity import (
    cells_at_defects,
    cut,
    finer_recipe,
    refined_recipe,
    too_coarse,
)
from pdsl.solvers.fem.assembly import Assembler, Derivatives
from pdsl.solvers.fem.global_sampler import FunctionalSampler
from pdsl.solvers.fem.hidden_peaks import HiddenPeaks
from pdsl.solvers.fem.indicators import beside_a_pole, cell_errors, layered_shares
from pdsl.solvers.fem.linear_solver import GalerkinSolver
from pdsl.solvers.fem.linearisation import GalerkinLinearisation, apply_derivatives
from pdsl.solvers.fem.mesh import MeshRecipe, RefinedMesh
from pdsl.solvers.fem.ramps import front_levels, with_ramps
from pdsl.solvers.fem.singular_data import has_ungraded_branch_points
from pdsl.solvers.fem.space import ProductSpace
from pdsl.solvers.fem.states import GalerkinStates
from pdsl.solvers.fem.wall_layers import with_wall_layers

_CELLS = "cells"  # the family of indicators,
_LAYERED = "layered"  # and the part of each that varies only across a boundary layer
_SLACK = 4.0  # on the target of a later pass, which is there to check the one before, and need only be well ahead of it
_MOST_FOR_WAVES = 1_000_000  # unknowns: a larger mesh is not even built, and is left to the limit on memory
_KEPT_LOADS = 16  # enough for the stages of two steps


class Galerkin(GalerkinStates):
    """The rows are tested with the functions of the basis."""

    has_costly_steps = True
    stages = (6, 6)  # each pair costs a complex factorisation, so later passes take no more

    def __init__(self, space: ProductSpace) -> None:
        """Takes the space of all fields. Nothing is assembled until it is needed."""
        super().__init__(space)
        self.has_pressure = bool(self.plan.having(Role.PRESSURE))
        self.has_nonlocal = bool(space.form.spread_integrals)
        self._kept_derivatives: tuple[object, Derivatives] | None = None
        self._loads: dict[object, Floats] = {}

    @classmethod
    def on(cls, form: WeakForm, recipe: MeshRecipe) -> Self:
        """Returns the discretisation of a weak form on the mesh that the recipe makes."""
        return cls(ProductSpace(form, RefinedMesh(form.mesh, recipe, form.clamped)))

    # The equations

    @cached_property
    def assembler(self) -> Assembler:
        return Assembler(self.space)

    @cached_property
    def linear(self) -> bool:
        return self.form.is_linear

    @cached_property
    def has_constant_jacobian(self) -> bool:
        return self.form.has_constant_matrices

    def at_values(self, statement: Statement) -> Self | None:
        """Returns the equations on the same mesh for other parameters, or None if those need a new weak form."""
        form = (self.form.unramped or self.form).at_values(statement)
        return self._with_form(form) if form else None

    def residual(self, point: Point) -> Floats:
        """Returns the residual of Galerkin's equations for each member of the batch, as (batch, unknowns)."""
        if self._takes_stages_together:
            return self.assembler.residuals(point)
        return np.array([self._residual(point.member(number)) for number in range(len(point.states[0]))])

    @cached_property
    def _takes_stages_together(self) -> bool:
        """Whether a step must integrate all its residuals anew, and numpy can do so sooner than NGSolve."""
        is_plain = not (self.space.is_large or self.plan.statement.functions)
        return bool(self.plan.march) and is_plain and not self.form.has_constant_matrices

    def _residual(self, point: Point) -> Floats:
        """Returns the residual of a batch of one, as (unknowns,).

        In a linear march it is a product with the kept matrices, plus the loads, which is quick. A steady one is
        always integrated. In a thin part that keeps many more digits, which Newton's method recovers.
        """
        if not (self.plan.march and self._kept_derivatives and self._kept_derivatives[0] == self._matrix_key(point)):
            return self.assembler.residual(point)
        key = float(np.ravel(point.time)[0]) if self.form.depends_on_time else None
        if key not in self._loads:
            if len(self._loads) >= _KEPT_LOADS:
                del self._loads[next(iter(self._loads))]
            self._loads[key] = self.assembler.residual(point._replace(states=[0 * point.states[0]]))
        return apply_derivatives(self, self._kept_derivatives[1], point.states)[0] + self._loads[key]

    def _matrix_key(self, point: Point) -> object:
        """Points with equal keys have the same derivatives, and the same loads at one time."""
        if not self.form.has_constant_matrices:
            return object()
        values = (getattr(value, "coefficients", value) for value in (point.parameters or {}).values())
        return len(point.states), tuple(point.parameters or ()), tuple(np.asarray(value).tobytes() for value in values)

    def linearise(self, point: Point) -> GalerkinLinearisation:
        """Returns the Jacobian at each member of the batch."""
        return GalerkinLinearisation(self, point)

    def derivatives(self, point: Point) -> Derivatives:
        """Returns the derivatives of the residual for a batch of one. Constant ones are assembled only once."""
        key = self._matrix_key(point)
        if not (self._kept_derivatives and self._kept_derivatives[0] == key):
            self._kept_derivatives = None  # to free its memory first
            self._kept_derivatives = key, self.assembler.derivatives(point)
            self._loads.clear()
        return self._kept_derivatives[1]

    def linear_solver(self, level: Level) -> GalerkinSolver:
        """Returns the solver for this Jacobian. `level` has the pass's target, memory budget and deadline."""
        return GalerkinSolver(level)

    @cached_property
    def mass_entries(self) -> Floats:
        """The entries of the mass matrix of the fields of space, in the sparsity pattern that all matrices share."""
        start = self.plan.march.start if self.plan.march else 0.0
        return self.assembler.mass_entries(Point([np.zeros((1, self.size))], start))

    @cached_property
    def mass(self) -> sparse.csr_array:
        """The mass matrix, with empty rows for constraints, and 1 for each uniform field that has an equation."""
        spatial = self.space.scipy_matrix(self.mass_entries)
        has_equation = self.is_uniform & ~self.is_constraint
        return sparse.csr_array(spatial + sparse.diags_array(1.0 * has_equation)) if has_equation.any() else spatial

    def weighted(self, factors: Floats, states: Floats) -> Floats:
        """Returns the product of `mass` with the states, each field times its factor. For one state that is an
        integral, which is far quicker than the matrix.
        """
        if len(states) > 1 or "mass_entries" in vars(self):
            return super().weighted(factors, states)
        state = states * self.spread(factors)
        spatial = self.assembler.mass_product(Point([state], self.plan.march.start if self.plan.march else 0.0))
        return np.where(self.is_uniform, state, spatial) * ~self.is_constraint

    @cached_property
    def is_constraint(self) -> Mask:
        """Which rows hold a Dirichlet condition, or the condition of a multiplier, in place of an equation."""
        return self.space.is_constraint | (self.spread({own.name: 1.0 for own in self.plan.multipliers}) > 0)

    @cached_property
    def is_uniform(self) -> Mask:
        """Which unknowns are uniform fields. `spread` gives each unknown the number of its field, or zero."""
        return self.spread(dict.fromkeys(self.space.bases, 1.0)) == 0

    @cached_property
    def is_own_value(self) -> Mask:
        """Which global numbers are the values of uniform fields."""
        return np.array([JetVariable.of(atom) is not None for atom in self.assembler.globals], bool)

    @cached_property
    def is_spread_integral(self) -> Mask:
        """Which global numbers are integrals that enter the equations of space."""
        return np.array([atom in self.form.spread_integrals for atom in self.assembler.globals], bool)

    @cached_property
    def is_pinned(self) -> Mask:
        """For each multiplier, a vertex's unknown near its condition. With these held, the sparse part is regular.

        Any vertex would do for a pressure, and the one with the most volume around it holds it best.
        """
        flags = np.zeros(self.size, bool)
        for multiplier in self.plan.multipliers:
            basis = self.space.bases[multiplier.field]
            fixed = multiplier.condition.fixed if multiplier.condition else {}
            place = np.array([fixed.get(name, self.plan.statement.domain[name][0]) for name in self.plan.grid])
            vertices, positions = basis.vertices
            unknowns = self.columns[multiplier.field].start + vertices
            distances = np.linalg.norm(positions - place, axis=1)
            is_alone = sum(other.field == multiplier.field for other in self.plan.multipliers) == 1
            if is_alone and self.plan.roles[multiplier.field] is Role.PRESSURE:
                distances = -basis.square_weights[vertices]  # the flow hardly feels a pressure in a corner
            flags[unknowns[np.argmin(np.where((flags | self.is_constraint)[unknowns], np.inf, distances))]] = True
        return flags

    def sampler(self, expressions: Sequence[Expr], pointwise: bool = True) -> SiteSampler:
        """Evaluates expressions at the sites, or just once. Only the latter may hold integrals."""
        if not pointwise and any(map(nonlocal_terms, expressions)):
            return FunctionalSampler(self, expressions)
        return super().sampler(expressions, pointwise)

    def for_pass(self, level: Level, earlier: Mapping[str, Field] | None) -> Self:
        """Returns the equations with ramps for the jumps that the solution sets off, as narrow as the target asks."""
        return self._with_form(with_ramps(self.form, level.target, earlier))

    def with_mesh_of(self, other: Self) -> Self:
        """Returns the other's equations without their ramps."""
        return other._with_form(other.form.unramped or other.form)

    def _with_form(self, form: WeakForm) -> Self:
        return self if form is self.form else type(self)(self.space.with_form(form))

    # Refinement

    def indicators(self, states: Floats, allowed: Floats) -> Indicators:
        """Returns each cell's squared error over the square of the RMS error `allowed` by field, for its worst
        field.

        The recipe's `slack` multiplies what is allowed. The cells beside a point where a pressure is infinite do not
        count for it.
        """
        allowances = dict(zip(self.columns, allowed * self.mesh.recipe.slack))
        scaled = {name: states[:, self.columns[name]] / allowances[name] for name in self.space.bases}
        errors = []
        for name, basis in self.space.bases.items():
            own = cell_errors(basis, scaled[name])
            errors.append(own * ~beside_a_pole(self.mesh) if self.plan.roles[name] is Role.PRESSURE else own)
        worst = np.max(errors, axis=0)
        if not worst.sum() > 1:
            return {_CELLS: worst}
        shares = [layered_shares(basis, scaled[name]) for name, basis in self.space.bases.items()]
        return {_CELLS: worst, _LAYERED: np.max(np.multiply(errors, shares), axis=0)}

    def unresolved(self, point: Point, stages: Nodes | None = None) -> Unresolved:
        """Flags the cells, or the time step, in which a term peaks between the points at which it is sampled."""
        return self._hidden_peaks.unresolved(point, stages)

    @cached_property
    def _hidden_peaks(self) -> HiddenPeaks:
        return HiddenPeaks(self.space, self.assembler, _CELLS)

    def refined(self, indicators: Indicators) -> Self | None:
        """Returns the equations on a mesh refined where the cells' errors are too large, or None if none need or can
        be.
        """
        if not indicators:
            return None
        errors = indicators[_CELLS]
        layered = indicators.get(_LAYERED, np.zeros(len(errors)))
        recipe = refined_recipe(self.mesh, errors, layered, self.form)
        return self.on(self.form, recipe) if recipe else None

    def finer(self, smooth: bool = True) -> Self:
        """Returns the equations for the next pass: of a higher degree if the solution is `smooth`, and
        else bisected.
        """
        return self.on(self.form, replace(finer_recipe(self.mesh, smooth), slack=self.mesh.recipe.slack * _SLACK))

    def _cut(self, marked: Mask) -> Self:
        """Returns the equations on a mesh in which the marked cells are refined."""
        return self.on(self.form, cut(self.mesh, marked)) if marked.any() else self

    def graded_for_layers(self, point: Point) -> Self | None:
        """Returns the equations on a mesh with layers at the walls where a march starts abruptly, or None if none
        does.
        """
        recipe = with_wall_layers(self, point)
        return self.on(self.form, recipe) if recipe else None

    def at_defects(self, defects: Sequence[Defect]) -> Self:
        """Returns the equations on a mesh refined at the defects: the boxes in which an answer failed to balance.

        In a plane, a condition that fails on a field which a stream carries shows a layer at an outlet. It gets layers.
        """
        recipe = self.mesh.recipe
        carried = {test.field for part in self.form.equations if part.active is not None for test in part.terms}
        conditions = [self.plan.statement.conditions[number] for number in self.plan.conditions]
        failed = [own for own in conditions if any(own is defect.relation for defect in defects)]
        at_outlets = [own for own in failed if any(jet.field in carried for jet in jet_variables(own.residual))]
        walls = {side.piece.name for own in at_outlets for side in self.form.mesh.pieces_of(own)} - set(recipe.walls)
        if walls and self.mesh.dimension == 2:
            return self.on(self.form, replace(recipe, walls=(*recipe.walls, *sorted(walls))))
        return self._cut(cells_at_defects(self.mesh, defects))

    def resolving(self, waves: Mapping[str, float], places: Mapping[str, Floats] | None = None) -> Self:
        """Returns the equations on a mesh that resolves so many waves across the domain along each coordinate.

        `places` is ignored, so all cells are made fine enough.
        """
        found = self
        while found.size <= _MOST_FOR_WAVES and (marked := too_coarse(found.mesh, waves)).any():
            found = found._cut(marked)
        return found

    def spacing(self, coordinate: str) -> float:
        """Returns a relative measure of the finest cell, whose collapse during a march shows a shock.

        Grading makes cells narrow where nothing happens, so only bisection counts.
        """
        return 0.5 ** len(self.mesh.recipe.bisections)

    def unfitted_switches(self) -> list[Switch]:
        """Returns the jumps and kinks of the equations that pass through cells, where convergence is slow."""
        smoothed = front_levels(self.form)
        return [
            switch
            for switch in self.form.unfitted_switches
            if switch.term.args[0] not in smoothed or is_kink(switch.term)
        ]

    @property
    def has_singular_data(self) -> bool:
        return has_ungraded_branch_points(self.mesh)

    # Reports and checkpoints

    @property
    def details(self) -> Mapping[str, Any]:
        return {"degree": self.mesh.recipe.order, "elements": len(self.mesh.cells), "layers": self.mesh.recipe.layers}

    def without_caches(self) -> Self:
        return type(self)(self.space.without_matrices())

    def saved(self) -> Work:
        """Returns the mesh's recipe for a checkpoint, from which `restored` builds the same mesh again."""
        return self.mesh.recipe.saved()

    def restored(self, saved: Work) -> Self:
        return self.on(self.form, MeshRecipe.restored(saved))

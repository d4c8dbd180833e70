"""Hands the integrands of a weak form to NGSolve, as linear forms and as the bilinear forms of their derivatives.

A jet variable is the symbol for a field or one of its derivatives, such as u or u_xx. It also names that derivative
of a test or a trial function, and an `outer` one is taken on the far side of an interface. `Terms` map each
derivative of a test function to its factor. An integrand lies on a surface if it has a `sign`, and in the volume
otherwise. One with an `active` level, as stabilisation has, counts only in the cells where that expression is
positive. A state is the vector of unknowns, and its rates are its time derivatives. NGSolve's mesh is scaled: a
physical length is `scale` times one of its own.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import ngsolve
import numpy as np
from sympy import Expr, S

from pdsl.compiler.weak.coefficients import Function, RunTimeValues, Translator, coordinates, surface_geometry
from pdsl.compiler.weak.conditions import PENALTY, Terms
from pdsl.compiler.weak.divergence import in_space
from pdsl.compiler.weak.form import NO_TEST, Integrand
from pdsl.compiler.weak.stabilisation import DEGREE, reference_gradient
from pdsl.language.statement import TIME
from pdsl.language.symbols import JetVariable
from pdsl.solvers.fem.mesh import RefinedMesh
from pdsl.solvers.fem.space import ProductSpace

# Nitsche's method is stable once its penalty exceeds the constant of the inverse trace inequality, which is below
# 3 (degree + 1)^2 / height for a simplex. The rest is a margin for curved and graded cells.
_NITSCHE = 30
_EXTRA_DEGREE = 2  # of a rule, beyond that of two shape functions. It allows for the data, but is dear in a volume.
_ELEMENT_TYPES = ("SEGM", "TRIG", "QUAD", "TET", "PRISM", "HEX", "PYRAMID")


def rule_degree(mesh: RefinedMesh, density: int) -> int:
    """The degree of the quadrature in cells, with so many times the usual points along each axis."""
    return density * (2 * mesh.recipe.order + (_EXTRA_DEGREE if mesh.dimension < 3 else 0))


class FormContext:
    """What the forms of one space read when they are assembled: a state and its rates, and the run-time `values`."""

    def __init__(self, space: ProductSpace) -> None:
        """Makes a grid function for the state and for each of its rates, and the trial and test functions."""
        self.space = space
        plan = space.form.plan
        self.values = RunTimeValues(plan.statement)
        self.states = [ngsolve.GridFunction(space.product) for _ in range(plan.march.depth + 1 if plan.march else 1)]
        self.trials, self.tests = space.product.TnT()

    def rules(self, density: int) -> dict[Any, Any]:
        """The quadrature rule for each type of element, with so many times the usual points along each axis.

        Residuals and Jacobians share it, so that the one is the other's exact derivative.
        """
        mesh = self.space.mesh
        # The first 1, 3 or 7 types are those of up to one, two or three dimensions.
        types = [getattr(ngsolve, name) for name in _ELEMENT_TYPES[: (1, 3, 7)[mesh.dimension - 1]]]
        return {kind: ngsolve.IntegrationRule(kind, rule_degree(mesh, density)) for kind in types}


class Integral:
    """One integrand on one mesh."""

    def __init__(self, context: FormContext, integrand: Integrand) -> None:
        """Sets up the translation of the integrand's expressions into NGSolve's coefficient functions."""
        self.integrand = integrand
        self._context = context
        self._space = context.space
        self._mesh = context.space.mesh
        self._statement = context.space.form.plan.statement
        self._geometry, self._measure = self._geometric_symbols()
        self._translate = Translator(self._statement, self._leaf, context.values)
        self._active = None if integrand.active is None else ngsolve.BitArray(self._mesh.source.ne)
        self._operators: dict[tuple[int, JetVariable], Function] = {}
        self._totals: dict[Expr, Any] = {}  # NGSolve's form for each expression

    def linear(self, terms: Terms) -> list[Any]:
        """The integrals of these terms, each times its derivative of a test function."""
        return [
            (self._coefficients([terms[jet] for jet in tests]) * self._vector(self._context.tests, tests)) * self._dx
            for tests in _by_field(list(terms))
        ]

    def bilinear(self, partials: Mapping[JetVariable, Terms]) -> list[Any]:
        """Returns the integrals of a Jacobian. `partials` has, for each derivative of a trial function, its terms."""
        context = self._context
        integrals = []
        for all_trials in _by_field(list(partials)):
            for tests in _by_field(list(dict.fromkeys(test for jet in all_trials for test in partials[jet]))):
                trials = [jet for jet in all_trials if any(test in partials[jet] for test in tests)]
                entries = [partials[trial].get(test, S.Zero) for test in tests for trial in trials]
                matrix = self._coefficients(entries, (len(tests), len(trials)))
                product = (matrix * self._vector(context.trials, trials)) * self._vector(context.tests, tests)
                integrals.append(product * self._dx)
        return integrals

    def function_of(self, expressions: Sequence[Expr]) -> Function:
        """The expressions as one vector, to be evaluated at points of the integrand's regions."""
        return ngsolve.CF(tuple(map(self._translate, expressions))).Compile()

    def total(self, expression: Expr) -> float:
        """The integral of an expression, with no test function."""
        if expression == 0:
            return 0.0
        if expression not in self._totals:
            counting = ngsolve.NumberSpace(self._mesh.source)
            form = self._totals[expression] = ngsolve.LinearForm(counting)
            form += (self._measure * self._translate(expression)).Compile() * counting.TestFunction() * self._dx_alone
        return float(self._totals[expression].Assemble().vec[0])

    def update_active_cells(self) -> bool:
        """Restricts the integrals to the cells in which they are not zero for the present state. False if none."""
        if self._active is None:
            return True
        mesh = self._mesh
        cells, points = self._probes
        positive = np.unique(cells[np.ravel(self._level(points)) > 0])
        self._active.Clear()
        for element in mesh.converter.elements[positive].tolist():
            self._active.Set(element)
        return bool(positive.size)

    @cached_property
    def _level(self) -> Function:
        return self._translate(self.integrand.active).Compile()

    @cached_property
    def _probes(self) -> tuple[Any, Any]:
        """The corners and the middles of the edges of the integrand's cells."""
        converter = self._mesh.converter
        nodes = converter.mesh.nodes(2)
        is_own = np.isin(nodes.cells, np.concatenate([converter.mesh.parts[name] for name in self.integrand.regions]))
        return nodes.cells[is_own], converter.mapped(nodes)[is_own]

    @cached_property
    def _dx(self) -> Any:
        return self._differential(_EXTRA_DEGREE)

    @cached_property
    def _dx_alone(self) -> Any:
        """The measure for an integrand without shape functions, which would otherwise set the degree of a surface's
        rule.
        """
        return self._differential(2 * self._mesh.recipe.order + _EXTRA_DEGREE)

    def _differential(self, extra_degree: int) -> Any:
        """Returns NGSolve's measure over the integrand's regions. `extra_degree` raises the rule on a surface."""
        integrand = self.integrand
        region = self._mesh.region(integrand.regions, is_surface=integrand.sign is not None)
        if integrand.sign is not None:
            return ngsolve.ds(region, skeleton=self._is_on_cells, bonus_intorder=extra_degree)
        only = {} if self._active is None else {"definedonelements": self._active}
        return ngsolve.dx(region, intrules=self._context.rules(integrand.density), **only)

    @property
    def _is_on_cells(self) -> bool:
        """Whether a surface is integrated as the facets of the cells behind it, which have gradients."""
        return self.integrand.needs_cells and self.integrand.outside is None

    def _coefficients(self, expressions: Sequence[Expr], shape: tuple[int, ...] | None = None) -> Function:
        """Returns the expressions, times the physical size of the measure, as one compiled vector or matrix."""
        parts = [self._measure * self._translate(part) if part != 0 else 0 for part in expressions]
        return ngsolve.CF(tuple(parts), dims=shape or (len(parts),)).Compile()

    def _vector(self, functions: Sequence[Function], jets: Sequence[JetVariable]) -> Function:
        return ngsolve.CF(tuple(self._derivative(functions, jet) for jet in jets), dims=(len(jets),))

    def _derivative(self, functions: Sequence[Function], jet: JetVariable) -> Function:
        """A jet variable's derivative in space, of the one of a product's components that holds its field here."""
        subdomain = self.integrand.outside if jet.outer else self.integrand.inside
        assert subdomain is not None
        function = functions[self._space.component(jet.field, subdomain)]
        axes = [self._statement.space.index(name) for name in in_space(jet)]
        if not axes:
            return function
        # NGSolve evaluates an operator once for each object, so its components must share one.
        key = (id(functions), JetVariable(jet.field, ("",) * len(axes), outer=jet.outer))
        if key not in self._operators:
            self._operators[key] = ngsolve.grad(function) if len(axes) == 1 else function.Operator("hesse")
        position = int(np.ravel_multi_index(axes, (self._mesh.dimension,) * len(axes)))
        return self._operators[key][position] / float(np.prod(self._mesh.labelled.scale[axes]))

    @cached_property
    def _components(self) -> list[Sequence[Function]]:
        return [state.components for state in self._context.states]

    def _leaf(self, atom: Expr) -> Function:
        """Returns the function of a symbol: a geometric quantity, a derivative of the state, or a run-time number."""
        if atom in self._geometry:
            return self._geometry[atom]
        if (jet := JetVariable.of(atom)) and jet.field in self._space.bases:
            return self._derivative(self._components[jet.order(TIME)], jet)
        return self._context.values.number(atom.name)

    def _geometric_symbols(self) -> tuple[dict[Expr, Function], Function]:
        """The functions of the symbols that depend on the mesh alone, and the size of a unit of the mesh's measure.

        In the volume they are the coordinates, and the degree and the reference coordinates' gradients, which
        stabilisation needs. On a surface they are the coordinates, the normal, and Nitsche's penalty.
        """
        labelled = self._mesh.labelled
        order = self._mesh.recipe.order
        symbols = coordinates(labelled)
        if self.integrand.sign is None:
            inverse = ngsolve.Inv(ngsolve.specialcf.JacobianMatrix(self._mesh.dimension))
            for axis in range(self._mesh.dimension):
                for along, (name, scale) in enumerate(zip(self._statement.space, labelled.scale.tolist())):
                    symbols[reference_gradient(axis, name)] = inverse[axis, along] / scale
            return symbols | {DEGREE: ngsolve.CF(order)}, float(np.prod(labelled.scale))
        normals, area = surface_geometry(labelled, 1 if self._is_on_cells else self.integrand.sign)
        height = ngsolve.specialcf.mesh_size * float(np.prod(labelled.scale)) / area
        return symbols | normals | {PENALTY: _NITSCHE * (order + 1) ** 2 / height}, area


def _by_field(jets: Sequence[JetVariable]) -> list[list[JetVariable]]:
    """In groups that belong to one component of the product, since NGSolve is quickest with one integral for each."""
    groups = defaultdict(list)
    for jet in jets:
        if jet != NO_TEST:
            groups[jet.field, jet.outer].append(jet)
    return list(groups.values())

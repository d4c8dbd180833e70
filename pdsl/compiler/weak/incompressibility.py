"""The mixed form of a nearly incompressible solid, which gives its pressure unknowns of its own.

Such a stress multiplies div(U) by a modulus that is far above the shear modulus, and with it any error in div(U). So
each normal strain is shifted by one amount, which makes the sum of the normal stresses equal to a new field. That field
has a lower degree, and its equation is that the shift is zero. For Hooke's law this is the formulation of
L. R. Herrmann, AIAA Journal 3 (1965), and the shifted strain is the B-bar of T. J. R. Hughes, Int. J. Numer. Methods
Eng. 15 (1980). It is read from the fluxes, so it does not matter how the law is written, or what else is in it.

At finite strain that shift is not linear. There the new field takes the place of the change of volume that the modulus
multiplies, such as det(F) - 1, as in T. Sussman and K.-J. Bathe, Computers and Structures 26 (1987).

The plan pairs each field with its equation, as div(flux) + source = 0. A jet variable is the symbol for a field or one
of its derivatives, such as u or u_xx. A normal strain is the slope of a component along its own coordinate. A
functional is a number that depends on a whole field, such as an integral.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

import numpy as np
from sympy import Add, Dummy, Expr, Float, S, ordered, preorder_traversal

from pdsl.compiler.scales import field_scales
from pdsl.compiler.weak.algebra import jets_in, substitute
from pdsl.compiler.weak.divergence import DivergenceForm, in_space
from pdsl.compiler.weak.functionals import IntegralFunctional, stretches
from pdsl.compiler.weak.plan import Role, WeakPlan
from pdsl.fields.base import Floats
from pdsl.kernel.evaluator import Kernel
from pdsl.language.statement import TIME, Statement
from pdsl.language.symbols import JetVariable, differentiate, expand_derivatives, partial, symbol, symbols_in
from pdsl.numerics.point_sets import kronecker_points

# A component's stiffness along its own coordinate, over that across it, at a Poisson's ratio of 0.467. Below it a
# stress loses less than a digit to the modulus, and the equations are quicker to solve without a pressure.
_STIFF = 16
_COUPLED = 0.5  # the least squared cosine between the gradients of two normal stresses, which is 1 for rubber
_MINOR = 0.2  # of the bulk modulus: a few times the shear modulus, at that stiffness
_ALIKE = 0.01  # of it too: terms that leave stiffnesses so close to each other serve equally well
_STRAIN = 0.3  # the largest component of a strain at which a law shows that it is not linear
_SAMPLES = 128  # points of the box at which stiffnesses are compared, beside one in each material


@dataclass(frozen=True)
class NearlyIncompressible:
    """A displacement, with a field along each coordinate of space. `signs` are those of the fields' equations.

    `plan` is the one without a pressure.
    """

    plan: WeakPlan
    components: tuple[str, ...]
    signs: tuple[int, ...]

    @property
    def pressure(self) -> str:
        """The name of the new field."""
        return f"pressure of {self.components[0]}#"

    @cached_property
    def strains(self) -> dict[Expr, Expr]:
        """The symbol of each normal strain, and the length of a unit step along its coordinate."""
        steps = zip(self.components, self.plan.grid, stretches(self.plan.statement))
        return {JetVariable(name, (along,)).symbol: stretch for name, along, stretch in steps}

    @cached_property
    def _normal_stresses(self) -> list[Expr]:
        return [
            sign * stretch * _own_flux(self.plan, name, axis)
            for axis, (name, sign, stretch) in enumerate(zip(self.components, self.signs, self.strains.values()))
        ]

    def _by_shift(self, expression: Expr) -> Expr:
        """The derivative of an expression by a shift of all normal strains."""
        return Add(*(stretch * partial(expression, strain) for strain, stretch in self.strains.items()))

    def _undeformed(self, expression: Expr) -> Expr:
        """The expression where the displacement is zero."""
        return substitute(expression, {j.symbol: S.Zero for j in jets_in(expression) if j.field in self.components})

    @cached_property
    def volume_change(self) -> tuple[Expr, Expr] | None:
        """At finite strain, the largest term through which most of the modulus acts, and the factor that it has.

        None if the stresses are linear in the strains, or if there is no such term.
        """
        total = Add(*self._normal_stresses)
        modulus = self._by_shift(total)
        if symbols_in(modulus).isdisjoint(self.strains):
            return None
        shared = set.intersection(*(set(preorder_traversal(stress)) for stress in self._normal_stresses))
        terms = list(ordered(term for term in shared if symbols_in(term) >= set(self.strains)))[::-1]
        shares = np.array([self._stiffness_without(term, total) for term in terms])
        if not (shares < _MINOR).any():
            return None
        term = terms[np.argmax(shares < shares.min() + _ALIKE)]
        stand_in = Dummy(real=True)
        factor = partial(total.xreplace({term: stand_in}), stand_in).xreplace({stand_in: term})
        return term, self._undeformed(factor)

    def _stiffness_without(self, term: Expr, stress: Expr) -> float:
        """The share of its stiffness that a stress keeps, under a general strain, if this term is held at rest."""
        jets = [jet for jet in jets_in(stress) if jet.field in self.components]
        strain = {jet.symbol: Float(_STRAIN / number if jet.derivative else 0) for number, jet in enumerate(jets, 1)}
        held = stress.xreplace({term: self._undeformed(term)})
        stiffnesses = [substitute(partial(held, jet.symbol), strain) for jet in jets if jet.derivative]
        sizes = np.abs(_at_rest(self.plan.statement, [self._undeformed(self._by_shift(stress)), *stiffnesses], ()))
        return float(np.min(sizes[1:].max(axis=0) / (sizes[0] + np.finfo(float).tiny)))

    @cached_property
    def measure(self) -> Expr:
        """What the new field stands for: the sum of the normal stresses, or the part that a change of volume makes."""
        if self.volume_change is None:
            return Add(*self._normal_stresses)
        term, factor = self.volume_change
        return factor * (term - self._undeformed(term))

    def shift(self, measure: Expr) -> Expr:
        """What each normal strain gains, for the measure to equal the new field, by a step of Newton's method.

        Under a linear law it falls short, so that the shear modulus still resists a change of volume, as Herrmann has
        it. Else every conformal map of a plane would cost nothing, and a free surface would ripple.
        """
        shortfall = len(self.strains) ** 2 * self._shear_modulus if self.volume_change is None else S.Zero
        return (JetVariable(self.pressure).symbol - measure) / (self._by_shift(measure) + shortfall)

    @cached_property
    def _shear_modulus(self) -> Expr:
        """The stiffness of the first component along the second coordinate, at rest."""
        name = self.components[0]
        slope = JetVariable(name, (self.plan.grid[1],)).symbol
        stretch = stretches(self.plan.statement)[1]
        return self._undeformed(self.signs[0] * stretch**2 * partial(_own_flux(self.plan, name, 1), slope))

    def exact_shift(self, measure: Expr) -> Expr:
        """The same after a second step, if one is needed."""
        first = self.shift(measure)
        if self.volume_change is None:
            return first
        return first + substitute(first, {strain: strain + unit * first for strain, unit in self.strains.items()})

    @cached_property
    def constraint(self) -> Expr:
        """The residual of the new field's equation, scaled so that a symmetric problem stays so."""
        if self.volume_change is None:
            return self.shift(self.measure)
        return (JetVariable(self.pressure).symbol - self.measure) / self.volume_change[1]

    def mixed(self, expression: Expr) -> Expr:
        """The expression in terms of the new field. Rates stay as they are, or that would need an initial state."""
        if self.volume_change is not None:
            term, factor = self.volume_change
            return expression.xreplace({term: self._undeformed(term) + JetVariable(self.pressure).symbol / factor})
        jets = [jet for jet in jets_in(expression) if not jet.outer and not jet.order(TIME)]
        return substitute(expression, {jet.symbol: jet.symbol + self.gain(jet, self.constraint) for jet in jets})

    def gain(self, jet: JetVariable, shift: Expr) -> Expr:
        """What a jet variable gains by the shift: nothing, unless it is a normal strain or a derivative of one."""
        statement = self.plan.statement
        if jet.field not in self.components:
            return S.Zero
        axis = self.components.index(jet.field)
        others = list(jet.derivative)
        if self.plan.grid[axis] not in others:
            return S.Zero
        if TIME in others and any(own.order(TIME) for own in jets_in(shift)):
            return S.Zero  # the shift has allowed for the rate as it is
        others.remove(self.plan.grid[axis])
        gain = stretches(statement)[axis] * shift
        for coordinate in others:
            gain = differentiate(gain, coordinate, {**statement.fields, self.pressure: statement.fields[jet.field]})
        return gain


def nearly_incompressible(plan: WeakPlan, points: Sequence[Mapping[str, float]] = ()) -> list[NearlyIncompressible]:
    """The displacement that needs a pressure, if any, or the real and the imaginary part of a complex one.

    It does if it is stiff at any of the `points`, or of some others all over the box.
    """
    statement = plan.statement
    if not may_be_a_solid(statement) or plan.having(Role.PRESSURE):
        return []
    diffusing = plan.having(Role.DIFFUSING)
    parts = [[name for name in diffusing if _is_imaginary(statement, name) == kind] for kind in (False, True)]
    return [solid for names in parts if len(names) >= len(plan.grid) for solid in _stiff_among(plan, names, points)]


def with_pressures(plan: WeakPlan, solids: Sequence[NearlyIncompressible]) -> WeakPlan:
    """The plan with a pressure for each solid, and with shifted strains in all its equations and conditions."""
    if not solids:
        return plan
    statement = plan.statement

    def shifted(expression: Expr) -> Expr:
        for solid in solids:
            expression = solid.mixed(expression)
        return expression

    forms = {name: form.mapped(shifted) for name, form in plan.forms.items()}
    fields = dict(plan.fields)
    for solid in solids:
        forms[solid.pressure] = DivergenceForm((S.Zero,) * len(plan.grid), solid.constraint, solid.constraint, S.One)
        orders = dict.fromkeys(plan.grid, 0)
        fields[solid.pressure] = replace(fields[solid.components[0]], residual=solid.constraint, orders=orders)
    conditions = {
        number: replace(condition, written=shifted(expand_derivatives(condition.written, statement.fields)))
        for number, condition in plan.conditions.items()
    }
    functionals = {
        atom: replace(own, integrand=shifted(own.integrand)) if isinstance(own, IntegralFunctional) else own
        for atom, own in plan.functionals.items()
    }
    return replace(
        plan,
        fields=fields,
        roles={**plan.roles, **{solid.pressure: Role.PRESSURE for solid in solids}},
        forms=forms,
        conditions=conditions,
        functionals=functionals,
        solids=tuple(solids),
    )


def may_be_a_solid(statement: Statement) -> bool:
    """Whether mixed second derivatives occur in as many fields as space has coordinates, as in elasticity."""
    jets = jets_in(*(equation.residual for equation in statement.equations))
    return len({jet.field for jet in jets if len(set(in_space(jet))) > 1}) >= len(statement.space) > 1


def _is_imaginary(statement: Statement, name: str) -> bool:
    return any(name == imaginary for _, imaginary in statement.complex_fields.values())


def _own_flux(plan: WeakPlan, name: str, axis: int) -> Expr:
    """A component of a field's flux, without what could not be read off a solution at one point.

    The shift need only have the large modulus in it. So it does without functionals and auxiliary fields, and without
    the eigenvalue and the imaginary unit, in which the equations must stay polynomials.
    """
    statement = plan.statement
    flux = plan.forms[name].flux[axis]
    eigenvalue = statement.source.get("eigenvalue")
    absent = {symbol(eigenvalue), symbol(f"im({eigenvalue})")} if eigenvalue else set()
    absent |= {atom for atom in symbols_in(flux) if "#" in atom.name}
    is_imaginary = _is_imaginary(statement, name)
    absent |= {jet.symbol for jet in jets_in(flux) if _is_imaginary(statement, jet.field) != is_imaginary}
    return substitute(flux, dict.fromkeys(absent, S.Zero))


def _stiff_among(
    plan: WeakPlan, names: Sequence[str], points: Sequence[Mapping[str, float]]
) -> Iterator[NearlyIncompressible]:
    """Yields the displacement that some of these fields make up, if it is nearly incompressible at some point.

    Then each component is far stiffer along one coordinate than across, and their fluxes along those are alike.
    """
    axes = range(len(plan.grid))
    lengths = stretches(plan.statement)

    def stiffness(name: str, axis: int, other: str, along: int) -> Expr:
        slope = JetVariable(other, (plan.grid[along],)).symbol
        return partial(_own_flux(plan, name, axis), slope) * lengths[axis] * lengths[along]

    diagonal = _at_rest(plan.statement, [stiffness(name, axis, name, axis) for name in names for axis in axes], points)
    diagonal = diagonal.reshape(len(names), len(axes), -1)
    is_stiff = np.abs(diagonal) > _STIFF * np.abs(diagonal).min(axis=1, keepdims=True)
    for point in np.flatnonzero((is_stiff.sum(axis=0) == 1).all(axis=0))[:1]:
        rows = is_stiff[:, :, point].argmax(axis=0)
        components = tuple(names[row] for row in rows)
        own = diagonal[rows, axes, point]
        pairs = list(combinations(axes, 2))
        products = [
            stiffness(components[a], a, components[b], b) * stiffness(components[b], b, components[a], a)
            for a, b in pairs
        ]
        cosines = _at_rest(plan.statement, products, points)[:, point] / [own[a] * own[b] for a, b in pairs]
        if len(set(components)) == len(axes) and (cosines > _COUPLED).all():
            yield NearlyIncompressible(plan, components, tuple(np.sign(own).astype(int).tolist()))


def _at_rest(statement: Statement, expressions: Sequence[Expr], points: Sequence[Mapping[str, float]]) -> Floats:
    """The expressions in a uniform state, as (expressions, points), at the `points` and then all over the box."""
    shares = kronecker_points(len(points) + _SAMPLES, len(statement.domain)).T
    inputs = {}
    for (name, (lower, upper)), own in zip(statement.domain.items(), shares):
        inputs[symbol(name)] = places = lower + own * (upper - lower)
        places[: len(points)] = [point.get(name, place) for point, place in zip(points, places)]
    for jet in jets_in(*expressions):
        inputs[jet.symbol] = np.array(0.0 if jet.derivative else field_scales(statement)[jet.field].offset)
    with np.errstate(all="ignore"):
        values = Kernel(statement, expressions, list(inputs))(*inputs.values())
    return np.nan_to_num([np.broadcast_to(own, shares.shape[1]) for own in values], posinf=0.0, neginf=0.0)

"""The weak form of a plan on a labelled mesh: a list of integrals, which serves every refinement and every degree.

The plan pairs each field with its equation, as div(flux) + source = 0. A labelled mesh is a coarse mesh with named
subdomains, which are material regions, and named pieces of the boundary and of interfaces. A piece has a subdomain
`behind` it, and on an interface one `ahead`. A patch is a group of
subdomains over which a field is continuous.

A jet variable is the symbol for a field or one of its derivatives, such as u or u_xx. An `outer` one is taken on the
far side of an interface. `Terms` map each derivative of a test function, named by a jet variable, to its factor. A
functional is a number that depends on a whole field: an integral, or a value at a point. A switch is a term that is
not smooth where its level, an expression, passes some value.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from sympy import Expr

from pdsl.compiler.discontinuities.breaks import Switch, all_switches, switches
from pdsl.compiler.meshing import LabelledMesh, Piece
from pdsl.compiler.weak.algebra import jets_in
from pdsl.compiler.weak.conditions import Terms
from pdsl.compiler.weak.divergence import in_space
from pdsl.compiler.weak.functionals import FUNCTIONAL, IntegralFunctional
from pdsl.compiler.weak.incompressibility import nearly_incompressible
from pdsl.compiler.weak.plan import WeakPlan
from pdsl.language.statement import TIME, Statement
from pdsl.language.symbols import If, JetVariable, partial, symbol, symbols_in

Patches = Mapping[str, tuple[int, ...]]  # for each field, a number for each subdomain
NO_TEST = JetVariable("")  # stands for the test function in the integrand of a functional


@dataclass(frozen=True, eq=False)
class Integrand:
    """The sum of `terms`, each times its derivative of a test function, integrated over some regions of the mesh."""

    terms: Terms
    regions: tuple[str, ...]  # the names of subdomains, or of pieces if there is a `sign`
    inside: int  # a subdomain whose fields these are
    outside: int | None = None  # the same for the outer ones, on an interface
    sign: int | None = None  # on a surface, that of the outward normal against NGSolve's
    active: Expr | None = None  # a level; the terms are zero in each cell where it is nowhere positive
    density: int = 1  # times as many points of quadrature along each axis as is usual, in the volume

    @cached_property
    def needs_cells(self) -> bool:
        """Whether it lies on the boundary and reads more than the fields' values there."""
        jets = [*self.terms, *jets_in(*self.terms.values())]
        return self.sign is not None and any(map(in_space, jets))

    @cached_property
    def partials(self) -> dict[Expr, Terms]:
        """The derivatives of the terms by each jet variable and functional, unless they are zero."""
        atoms = frozenset().union(*map(symbols_in, self.terms.values()))
        found = {}
        for atom in sorted(atoms, key=lambda atom: atom.name):
            if _is_unknown(atom):
                derivatives = {test: partial(term, atom) for test, term in self.terms.items()}
                found[atom] = {test: derivative for test, derivative in derivatives.items() if derivative != 0}
        return found


@dataclass(frozen=True, eq=False)
class PointLoad:
    """Terms that are concentrated at a `place`. In the volume there is one set, and else one for each of `pieces`."""

    place: Mapping[str, float]
    terms: Sequence[Terms]
    pieces: Sequence[str] = ()


@dataclass(frozen=True, eq=False)
class WeakForm:
    """A field is continuous within each of its `patches`, and has unknowns of its own in each."""

    plan: WeakPlan
    mesh: LabelledMesh
    patches: Patches
    equations: Sequence[Integrand]
    constraints: Sequence[Integrand]  # they replace the equations for the test functions that reach their pieces
    masses: Sequence[Integrand]  # each field's value, as a term of its own equation
    functionals: Mapping[Expr, Sequence[Integrand]]  # of each integral
    point_loads: Sequence[PointLoad] = ()
    fronts: tuple[Expr, ...] = ()  # heights, between 0 and 1 of which a jump that varies in space is smoothed
    unramped: "WeakForm | None" = None  # the form with the jumps, if ramps stand in for them in this one

    def at_values(self, statement: Statement) -> "WeakForm | None":
        """The same for other values of the parameters. None if they move the shape, or change a condition's kind.

        It spares a fit or a batch the lowering for each new `statement`. A parameter of a condition that is or was zero
        counts as changing its kind, as a Robin condition then becomes one on the value or the flux.
        """
        old = self.plan.statement
        changed = {symbol(name) for name, value in statement.parameters.items() if value != old.parameters[name]}
        levels = [*old.regions.values(), *old.parts.values(), *(relation.where for relation in old.relations)]
        levels += [switch.level for switch in all_switches(old) if switch.depends_on <= set(old.space)]
        levels += [own.where for own in self.plan.functionals.values() if isinstance(own, IntegralFunctional)]
        levels += [term for own in old.relations for term in own.written.atoms(If) if self.point_loads]
        same_relations = [(r.residual, r.fixed) for r in old.relations] == [
            (r.residual, r.fixed) for r in statement.relations
        ]
        if statement.domain != old.domain or not same_relations or any(changed & symbols_in(own) for own in levels):
            return None
        in_conditions = frozenset().union(*(symbols_in(condition.written) for condition in old.conditions))
        if any(0 in (old.parameters[atom.name], statement.parameters[atom.name]) for atom in changed & in_conditions):
            return None
        plan = replace(self.plan, statement=statement, lowered=statement)
        if nearly_incompressible(plan, [subdomain.point for subdomain in self.mesh.subdomains]):
            return None  # it has come to need a pressure
        return replace(self, plan=plan)

    def given(self, piece: Piece) -> set[str]:
        """The fields whose equations give way to conditions on values on a piece."""
        return {test.field for part in self.constraints if piece.name in part.regions for test in part.terms}

    @cached_property
    def clamped(self) -> frozenset[str]:
        """The pieces on which all components of a vector are given. At their rims even a right angle is singular."""
        count = len(self.plan.grid)
        return frozenset(name for part in self.constraints if len(part.terms) >= count > 1 for name in part.regions)

    @cached_property
    def spread_integrals(self) -> frozenset[Expr]:
        """The integrals that enter the rows of a field of space, and so couple all its unknowns."""
        terms = [term for part in (*self.equations, *self.constraints) for term in part.terms.values()]
        terms += self._load_terms
        return frozenset(atom for atom in self.functionals if any(atom in symbols_in(term) for term in terms))

    @property
    def _load_terms(self) -> list[Expr]:
        return [term for load in self.point_loads for terms in load.terms for term in terms.values()]

    @cached_property
    def _terms(self) -> list[Expr]:
        """Every expression that the rows are made of. Stabilisation adds nothing new in kind."""
        integrals = [part for parts in self.functionals.values() for part in parts]
        integrands = [part for part in (*self.equations, *self.constraints, *integrals) if part.active is None]
        terms = [term for part in integrands for term in part.terms.values()]
        return [*terms, *self._load_terms, *self.plan.uniform_rows.values()]

    @cached_property
    def _in_derivatives(self) -> frozenset[Expr]:
        """The symbols that the derivatives of the rows depend on, and those that decide a switch with an unknown."""
        found: set[Expr] = set()
        for term in self._terms:
            for atom in filter(_is_unknown, symbols_in(term)):
                found |= symbols_in(partial(term, atom))
            for switch in switches(self.plan.statement, term):
                found |= set(filter(_is_unknown, symbols_in(switch.level)))
        return frozenset(found)

    @cached_property
    def is_linear(self) -> bool:
        return not any(map(_is_unknown, self._in_derivatives))

    @cached_property
    def has_constant_matrices(self) -> bool:
        """Whether the derivatives are the same for every state and at every time."""
        return self.is_linear and symbol(TIME) not in self._in_derivatives

    @cached_property
    def depends_on_time(self) -> bool:
        return any(symbol(TIME) in symbols_in(term) for term in self._terms)

    @cached_property
    def unfitted_switches(self) -> list[Switch]:
        """The jumps and kinks that the mesh does not follow, unless they depend on time alone."""
        found = [switch for term in self._terms for switch in switches(self.plan.statement, term)]
        return [switch for switch in dict.fromkeys(found) if switch.depends_on != {TIME}]


def _is_unknown(atom: Expr) -> bool:
    """Whether a symbol depends on the solution, being a jet variable or a functional."""
    return bool(JetVariable.of(atom)) or atom.name.startswith(FUNCTIONAL)

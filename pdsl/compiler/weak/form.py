"""The weak form of a plan on a labelled mesh: a list of integrals, which serves every refinement and every degree.

The plan pairs each field with its equation, as div(flux) + source = 0. A labelled mesh is a coarse mesh with named
subdomains, which are material regions, and named pieces of the boundary and of interfaces. A piece has a subdomain
`behind` it, and on an interface one `ahead`. A `Side` is a piece as seen from one of those. A patch is a group of
subdomains over which a field is continuous.

A jet variable is the symbol for a field or one of its derivatives, such as u or u_xx. An `outer` one is taken on the
far side of an interface. `Terms` map each derivative of a test function, named by a jet variable, to its factor. A
functional is a number that depends on a whole field: an integral, or a value at a point. A switch is a term that is
not smooth where its level, an expression, passes some value, and it is settled when replaced by the branch that it
takes in a subdomain. Surplus conditions are not imposed, but are checked against the solution afterwards.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from sympy import Expr, S

from pdsl.compiler.discontinuities.breaks import Switch, all_switches, switches
from pdsl.compiler.meshing import LabelledMesh, MeshRegion, Piece, Side
from pdsl.compiler.weak.algebra import Simplifier, jets_in, symbols_in
from pdsl.compiler.weak.coefficients import sample_pieces
from pdsl.compiler.weak.conditions import ConditionLowering, LocalCondition, SurfaceTerms, Terms
from pdsl.compiler.weak.divergence import DivergenceForm, in_space
from pdsl.compiler.weak.functionals import FUNCTIONAL, IntegralFunctional
from pdsl.compiler.weak.plan import Role, WeakPlan
from pdsl.compiler.weak.stabilisation import streamline_terms
from pdsl.compiler.weak.surfaces import SurfaceSample
from pdsl.language.statement import TIME, Statement
from pdsl.language.symbols import JetVariable, expand_derivatives, partial, symbol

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
class WeakForm:
    """A field is continuous within each of its `patches`, and has unknowns of its own in each."""

    plan: WeakPlan
    mesh: LabelledMesh
    patches: Patches
    equations: Sequence[Integrand]
    constraints: Sequence[Integrand]  # they replace the equations for the test functions that reach their pieces
    masses: Sequence[Integrand]  # each field's value, as a term of its own equation
    functionals: Mapping[Expr, Sequence[Integrand]]  # of each integral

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
        same_relations = [(r.residual, r.fixed) for r in old.relations] == [
            (r.residual, r.fixed) for r in statement.relations
        ]
        if statement.domain != old.domain or not same_relations or any(changed & symbols_in(own) for own in levels):
            return None
        in_conditions = frozenset().union(*(symbols_in(condition.written) for condition in old.conditions))
        if any(0 in (old.parameters[atom.name], statement.parameters[atom.name]) for atom in changed & in_conditions):
            return None
        return replace(self, plan=replace(self.plan, statement=statement, lowered=statement))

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
        return frozenset(atom for atom in self.functionals if any(atom in symbols_in(term) for term in terms))

    @cached_property
    def _terms(self) -> list[Expr]:
        """Every expression that the rows are made of. Stabilisation adds nothing new in kind."""
        integrals = [part for parts in self.functionals.values() for part in parts]
        integrands = [part for part in (*self.equations, *self.constraints, *integrals) if part.active is None]
        return [*(term for part in integrands for term in part.terms.values()), *self.plan.uniform_rows.values()]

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


def weak_form(plan: WeakPlan, mesh: LabelledMesh, varying: Collection[str] = ()) -> WeakForm:
    """Returns the weak form of the plan's equations and conditions on this mesh.

    Raises ProblemError where a condition is missing, and Unsupported for one that cannot be imposed. A parameter that
    is zero can change a condition's kind, unless it is among those that are `varying`.
    """
    parameters = {name: value or float(name in varying) for name, value in plan.statement.parameters.items()}
    is_same = parameters == plan.statement.parameters
    return _Builder(plan, mesh, plan.statement if is_same else replace(plan.statement, parameters=parameters)).build()


class _Builder:
    """Collects the integrands of a weak form, subdomain by subdomain and piece by piece."""

    def __init__(self, plan: WeakPlan, mesh: LabelledMesh, sampled: Statement) -> None:
        """Settles the equations in each subdomain, sorts the conditions onto pieces, and finds each field's patches.

        `sampled` is the statement with 1 for each parameter that is zero now but will vary.
        """
        self._sampled = sampled  # whose parameters decide the kinds of the conditions
        self._plan = plan
        self._mesh = mesh
        self._number = {subdomain: number for number, subdomain in enumerate(mesh.subdomains)}
        self._forms = [self._settled_forms(subdomain) for subdomain in mesh.subdomains]
        self._samples = sample_pieces(mesh)
        self._conditions: dict[Piece, list[tuple[Side, LocalCondition]]] = defaultdict(list)
        self._surplus: list[int] = []
        self._lowered: dict[object, SurfaceTerms] = {}
        for number, condition in plan.conditions.items():
            residual = expand_derivatives(condition.written, plan.statement.fields)
            for side in mesh.pieces_of(plan.statement.conditions[number]):
                local = LocalCondition(side.settled(residual), side.where, condition.origin, number)
                self._conditions[side.piece].append((side, local))
        self._patches = {name: self._find_patches(name) for name in plan.forms}

    def build(self) -> WeakForm:
        """Returns the weak form: the volume and surface terms, the Dirichlet constraints, the masses and the
        functionals.
        """
        plan = self._plan
        equations = [part for number in range(len(self._forms)) for part in self._in_subdomain(number)]
        constraints = []
        for piece in self._mesh.pieces:
            if piece.ahead is not None:
                equations += self._on_interface(piece)
            elif not self._is_periodic(piece):
                terms = self._on_boundary(piece)
                place = Integrand({}, (piece.name,), self._number[piece.behind], sign=piece.sign)
                equations.append(replace(place, terms=self._weighted(terms.natural)))
                constraints.append(replace(place, terms=terms.essential))
        masses = []
        for number, forms in enumerate(self._forms):
            values = {JetVariable(name): form.factor * JetVariable(name).symbol for name, form in forms.items()}
            masses.append(Integrand(self._weighted(values), (self._mesh.subdomains[number].name,), number))
        integrals = {atom: own for atom, own in plan.functionals.items() if isinstance(own, IntegralFunctional)}
        surplus = tuple(plan.statement.conditions[number] for number in sorted(set(self._surplus)))
        return WeakForm(
            replace(plan, surplus=surplus),
            self._mesh,
            self._patches,
            self._merged(equations),
            self._merged(constraints),
            self._merged(masses),
            {atom: self._merged(self._of_functional(functional)) for atom, functional in integrals.items()},
        )

    def _settled_forms(self, subdomain: MeshRegion) -> dict[str, DivergenceForm]:
        """Returns each field's equation with the coefficients that hold in this subdomain."""

        def settled(expression: Expr) -> Expr:
            return self._mesh.settled(expression, subdomain)

        return {
            name: DivergenceForm(tuple(map(settled, form.flux)), *map(settled, (form.source, form.strong, form.factor)))
            for name, form in self._plan.forms.items()
        }

    def _weighted(self, terms: Terms) -> Terms:
        """Returns the nonzero terms, times the weight of the coordinate system."""
        return {test: self._plan.weight * term for test, term in terms.items() if term != 0}

    def _in_subdomain(self, number: int) -> list[Integrand]:
        """Returns Galerkin's terms in one subdomain, and the SUPG terms of each field that a flow carries.

        SUPG is streamline upwind Petrov-Galerkin stabilisation, which is active only in cells of a high Péclet number.
        """
        space = self._plan.grid
        place = Integrand({}, (self._mesh.subdomains[number].name,), number)
        simplify = Simplifier()
        terms = {}
        streamlines = []
        for name, form in self._forms[number].items():
            source = simplify.without(form.source, [jet.symbol for jet in jets_in(form.source) if in_space(jet)])
            terms[JetVariable(name)] = simplify(source)
            terms |= {JetVariable(name, (coordinate,)): -flux for coordinate, flux in zip(space, form.flux)}
            if self._is_carried(name, form):
                upwind, level = streamline_terms(space, name, form.strong)
                streamlines.append(replace(place, terms=self._weighted(upwind), active=level))
        return [replace(place, terms=self._weighted(terms)), *streamlines]

    def _is_carried(self, name: str, form: DivergenceForm) -> bool:
        """Whether the weak form has a term of first order in a field: one that is not symmetric."""
        simplify = Simplifier()
        value = JetVariable(name).symbol
        for coordinate, flux in zip(self._plan.grid, form.flux):
            slope = JetVariable(name, (coordinate,)).symbol
            conserved = partial(flux, value).xreplace({jet.symbol: S.Zero for jet in jets_in(flux) if in_space(jet)})
            if simplify(partial(form.source, slope) + conserved) != 0:
                return True
        return False

    # Surfaces

    def _is_periodic(self, piece: Piece) -> bool:
        """Whether the piece lies at an end of a periodic coordinate, and so takes no boundary terms."""
        statement = self._plan.statement
        faces = [{name: end} for name in statement.periodic for end in statement.domain[name]]
        return any(side.piece == piece for face in faces for side in self._mesh.sides(None, face))

    def _on_boundary(self, piece: Piece) -> SurfaceTerms:
        """Returns the natural and essential terms on a piece of the outer boundary. Pieces that are alike share
        them.
        """
        forms = self._forms[self._number[piece.behind]]
        surface = SurfaceSample(self._sampled, *self._samples[piece.name])
        conditions = tuple(condition for _, condition in self._conditions[piece])
        key = (conditions or piece, surface.normal, tuple(forms.values()))  # a part may have hundreds of faces alike
        if key not in self._lowered:
            self._lowered[key] = ConditionLowering(self._plan, forms, surface).on_boundary(conditions)
            self._surplus += self._lowered[key].surplus
        return self._lowered[key]

    def _on_interface(self, piece: Piece) -> list[Integrand]:
        """The terms of the conditions on jumps, and those that tie a field's patches together where it has none."""
        assert piece.ahead is not None
        found = []
        jumps = self._jumps_on(piece)
        self._surplus += [c.number or 0 for side, c in self._conditions[piece] if (side, c) not in jumps]
        for inside, outside, turn in ((piece.behind, piece.ahead, 1), (piece.ahead, piece.behind, -1)):
            conditions = [condition for side, condition in jumps if side.inside == inside]
            if turn == 1:
                conditions += self._ties(piece)
            if conditions:
                points, normals = self._samples[piece.name]
                surface = SurfaceSample(self._sampled, points, turn * normals)
                lowering = ConditionLowering(self._plan, self._forms[self._number[inside]], surface)
                terms = lowering.on_interface(conditions)
                self._surplus += terms.surplus
                sides = self._number[inside], self._number[outside]
                found.append(Integrand(self._weighted(terms.natural), (piece.name,), *sides, turn * piece.sign))
        return found

    def _jumps_on(self, piece: Piece) -> list[tuple[Side, LocalCondition]]:
        """Its conditions on jumps. Where two parts touch and both have one on a field, only the first part's counts."""
        first_side: dict[str, MeshRegion] = {}
        found = []
        for side, condition in self._conditions[piece]:
            jumping = [jet.field for jet in jets_in(condition.residual) if jet.outer]
            if jumping and all(first_side.setdefault(name, side.inside) == side.inside for name in jumping):
                found.append((side, condition))
        return found

    def _jumping(self, piece: Piece) -> set[str]:
        """Returns the fields whose jump across the piece appears in some condition."""
        return {jet.field for _, c in self._conditions[piece] for jet in jets_in(c.residual) if jet.outer}

    def _ties(self, piece: Piece) -> list[LocalCondition]:
        """Continuity, for each diffusing field that has no jump here though its patches differ."""
        assert piece.ahead is not None
        behind, ahead = self._number[piece.behind], self._number[piece.ahead]
        return [
            LocalCondition(JetVariable(name, outer=True).symbol - JetVariable(name).symbol)
            for name in self._plan.having(Role.DIFFUSING)
            if self._patches[name][behind] != self._patches[name][ahead] and name not in self._jumping(piece)
        ]

    def _find_patches(self, name: str) -> tuple[int, ...]:
        """Returns the number of the field's patch for each subdomain.

        Subdomains are joined as long as no interface at which the field may jump comes to lie within a patch.
        """
        interfaces = [piece for piece in self._mesh.pieces if piece.ahead is not None]
        pairs = {piece: [self._number[piece.behind], self._number[piece.ahead]] for piece in interfaces if piece.ahead}
        apart = [pairs[piece] for piece in interfaces if self._may_jump(name, piece, *pairs[piece])]
        patches = np.arange(len(self._forms)) if apart else np.zeros(len(self._forms), int)
        for piece in interfaces:
            first, second = patches[pairs[piece]]
            joined = np.where(patches == second, first, patches)
            if all(joined[one] != joined[other] for one, other in apart):
                patches = joined
        return tuple(np.unique(patches, return_inverse=True)[1].tolist())

    def _may_jump(self, name: str, piece: Piece, behind: int, ahead: int) -> bool:
        """Whether a field may be discontinuous across this interface.

        A pressure jumps with the viscosity, and a field without derivatives with any of its coefficients. Any other
        jumps only where a condition says so.
        """
        role = self._plan.roles[name]
        if role is Role.POINTWISE:
            return not any(jet.field == name and in_space(jet) for jet in jets_in(*self._all_terms))
        if role is Role.PRESSURE:
            first, second = self._forms[behind], self._forms[ahead]
            pushed = [own for own in first if JetVariable(name) in jets_in(*first[own].flux)]
            differs = first[name].source != second[name].source or any(first[o].flux != second[o].flux for o in pushed)
            return differs or bool(self._jumping(piece) & set(pushed))
        return name in self._jumping(piece)

    @cached_property
    def _all_terms(self) -> list[Expr]:
        return [part for form in self._plan.forms.values() for part in (form.source, *form.flux)]

    def _of_functional(self, functional: IntegralFunctional) -> list[Integrand]:
        """Returns the integrands of an integral: one for each subdomain, or for each side of its surface."""
        mesh = self._mesh
        if functional.surface is None and not functional.fixed:
            integrand = functional.where * functional.integrand
            return [
                Integrand({NO_TEST: mesh.settled(integrand, subdomain)}, (subdomain.name,), number)
                for subdomain, number in self._number.items()
            ]
        found = []
        for side in mesh.sides(functional.surface, dict(functional.fixed), functional.where):
            terms = {NO_TEST: side.where * side.settled(functional.integrand)}
            outside = None if side.outside is None else self._number[side.outside]
            found.append(Integrand(terms, (side.piece.name,), self._number[side.inside], outside, side.sign))
        return found

    def _merged(self, integrands: Iterable[Integrand]) -> list[Integrand]:
        """One integrand for all the regions that have the same terms in the same unknowns, and none that is zero."""

        def patches_of(subdomain: int | None) -> tuple[int, ...] | None:
            return None if subdomain is None else tuple(patches[subdomain] for patches in self._patches.values())

        merged: dict[object, Integrand] = {}
        for part in integrands:
            if any(term != 0 for term in part.terms.values()):
                key = (tuple(part.terms.items()), patches_of(part.inside), patches_of(part.outside), part.sign)
                merged[key] = replace(part, regions=merged[key].regions + part.regions) if key in merged else part
        return list(merged.values())

"""Lowers a plan to its weak form on a labelled mesh, subdomain by subdomain and piece by piece.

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
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from sympy import Add, Expr, S

from pdsl.compiler.meshing import LabelledMesh, MeshRegion, Piece, Side
from pdsl.compiler.orders import Unsupported
from pdsl.compiler.weak.algebra import Simplifier, jets_in, substitute
from pdsl.compiler.weak.coefficients import sample_pieces
from pdsl.compiler.weak.conditions import PENALTY, ConditionLowering, LocalCondition, SurfaceTerms, Terms
from pdsl.compiler.weak.divergence import DivergenceForm, in_space
from pdsl.compiler.weak.form import NO_TEST, Integrand, PointLoad, WeakForm
from pdsl.compiler.weak.functionals import IntegralFunctional, stretches
from pdsl.compiler.weak.plan import Role, WeakPlan
from pdsl.compiler.weak.stabilisation import streamline_terms
from pdsl.compiler.weak.surfaces import SurfaceSample
from pdsl.language.statement import Statement
from pdsl.language.symbols import JetVariable, expand_derivatives, normal, partial, symbols_in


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
                equations += self._on_interface(piece) + self._sheets_on(piece)
            elif not self._is_periodic(piece):
                terms = self._on_boundary(piece)
                place = Integrand({}, (piece.name,), self._number[piece.behind], sign=piece.sign)
                equations.append(replace(place, terms=self._weighted(terms.natural)))
                constraints.append(replace(place, terms=terms.essential))
        loads = [*self._point_sources(), *self._point_loads(equations, constraints)]
        absent = dict.fromkeys(plan.point_loads, S.Zero)
        if absent:
            equations = [
                replace(own, terms={j: substitute(t, absent) for j, t in own.terms.items()}) for own in equations
            ]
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
            loads,
        )

    def _point_sources(self) -> list[PointLoad]:
        """Returns the terms of the equations' point sources."""
        return [
            PointLoad(
                source.place, [self._weighted({JetVariable(name): self._plan.forms[name].factor * source.strength})]
            )
            for name, sources in self._plan.point_sources.items()
            for source in sources
        ]

    def _point_loads(self, equations: Sequence[Integrand], constraints: Sequence[Integrand]) -> list[PointLoad]:
        """Returns the part of the natural terms that holds each point load's symbol."""
        loads = []
        for atom, place in self._plan.point_loads.items():
            loaded = [
                part for part in (*equations, *constraints) if any(atom in symbols_in(t) for t in part.terms.values())
            ]
            terms = [{test: partial(term, atom) for test, term in part.terms.items()} for part in loaded]
            terms = [{test: term for test, term in own.items() if term != 0} for own in terms]
            factors = [term for own in terms for term in own.values()]
            reads_fields = any(jet.field in self._plan.forms for jet in jets_in(*factors))
            is_natural = all(part.outside is None and part not in constraints for part in loaded)
            if reads_fields or not is_natural or any({atom, PENALTY} & symbols_in(term) for term in factors):
                raise Unsupported("an impulse in a condition must be a given flux or traction on the outer boundary")
            if loaded:
                loads.append(PointLoad(place, terms, [part.regions[0] for part in loaded]))
        return loads

    def _sheets_on(self, piece: Piece) -> list[Integrand]:
        """Returns the terms of the sources that are concentrated on this interface."""
        assert piece.ahead is not None
        behind, ahead = self._number[piece.behind], self._number[piece.ahead]
        directions = dict(zip(self._plan.grid, stretches(self._plan.statement)))
        terms = {}
        for name, form in self._forms[behind].items():
            rises = [
                (other.step - own.step) * own.factor * normal(own.coordinate) * directions[own.coordinate]
                for own, other in zip(form.sheets, self._forms[ahead][name].sheets)
            ]
            terms[JetVariable(name)] = Add(*rises)
            if any(rises) and self._patches[name][behind] != self._patches[name][ahead]:
                raise Unsupported(f"a source lies on a surface across which {name} jumps, and could be on either side")
        return [Integrand(self._weighted(terms), (piece.name,), behind, ahead, piece.sign)]

    def _settled_forms(self, subdomain: MeshRegion) -> dict[str, DivergenceForm]:
        """Returns each field's equation with the coefficients that hold in this subdomain."""

        def settled(expression: Expr) -> Expr:
            return self._mesh.settled(expression, subdomain)

        forms = {name: form.mapped(settled) for name, form in self._plan.forms.items()}
        if not all(sheet.step.is_Number for form in forms.values() for sheet in form.sheets):
            raise Unsupported("a source lies on a surface that its mesh cannot follow")
        return forms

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
        for pair in (*map(list, self._mesh.seams), *pairs.values()):
            first, second = patches[pair]
            joined = np.where(patches == second, first, patches)
            if all(joined[one] != joined[other] for one, other in apart):
                patches = joined
        is_cut = any(patches[first] != patches[second] for first, second in self._mesh.seams)
        if is_cut and self._plan.roles[name] in (Role.DIFFUSING, Role.ADVECTED):
            raise Unsupported(
                f"{name} jumps on a part that reaches only one end of a periodic coordinate. Shift the domain, so that "
                "the same material lies at both ends"
            )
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

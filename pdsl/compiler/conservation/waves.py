"""First-order balance laws in primitive variables, with the speeds of their waves.

The speeds are the eigenvalues of the quasilinear form w_t + A w_x = 0. A is split into its irreducible blocks, and the
eigenvalues of each lie within the Laguerre-Samuelson bound, which needs only traces and is exact for a block of one or
two rows (Wolkowicz and Styan, Bounds for eigenvalues using traces, Linear Algebra Appl. 29, 1980).

Where the fluxes divide by one conserved quantity, that is a density or a depth, and the primitive variables are the
others' ratios to it: velocities and concentrations, with a pressure in place of an energy. They stay finite on a dry
bed. Elsewhere the primitive variables are the unknowns themselves.

A law's density is its `capacity`, a positive function of the place, times its `content`. A row is one law, with its own
primitive variable.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
import sympy
from sympy import Expr, S, Symbol

from pdsl.compiler.conservation.form import ConservationForm
from pdsl.compiler.conservation.initial import evaluated, sample_points
from pdsl.compiler.conservation.terms import solved_for, value_of, varies_along
from pdsl.compiler.orders import Unsupported
from pdsl.compiler.products import multiplied_out
from pdsl.language.symbols import partial, symbol

_SIMPLE = 300  # operations, in an expression that is still quick to simplify

Matrix = tuple[tuple[Expr, ...], ...]


@dataclass(frozen=True)
class WaveFamily:
    """The waves of one block of rows. Their speeds lie within the root of `spread` of `centre`."""

    rows: tuple[int, ...]
    centre: Expr
    spread: Expr


@dataclass(frozen=True)
class Bed:
    """A surface on which a depth at rest stands: depth plus `height` is level. `forces` has, for each axis, the factor
    of the height's slope in the law of that axis's momentum."""

    height: Expr
    forces: Mapping[int, Expr]


@dataclass(frozen=True, eq=False)
class HyperbolicSystem:
    """`primitives` are the symbols of the variables, and `recovered` gives them in the symbols `contained`.

    `unknowns` gives the form's unknowns in the primitives. `density` is the row that the others are divided by, if any,
    `momenta` the row of its flux along each axis, and `pressure` the row whose primitive variable is a pressure.
    """

    form: ConservationForm
    capacities: tuple[Expr, ...]
    primitives: tuple[Symbol, ...]
    contained: tuple[Symbol, ...]
    recovered: tuple[Expr, ...]
    unknowns: Mapping[Expr, Expr]
    contents: tuple[Expr, ...]
    density: int | None = None
    momenta: tuple[int | None, ...] = ()
    pressure: int | None = None

    @property
    def rows(self) -> range:
        return range(len(self.primitives))

    def in_primitives(self, expression: Expr) -> Expr:
        """An expression of the unknowns, in the primitives. Divisions by the density cancel where they can."""
        found = expression.xreplace(self.unknowns)
        return _simplified(multiplied_out(found)) if self.divides(found) or self.pressure is not None else found

    def divides(self, expression: Expr) -> bool:
        """Whether an expression of the primitives divides by the density."""
        return self.density is not None and _divides_by(expression, self.primitives[self.density])

    @cached_property
    def fluxes(self) -> Matrix:
        """By axis, and then by row."""
        laws = self.form.laws
        axes = range(len(self.form.statement.space))
        return tuple(tuple(self.in_primitives(law.convective[axis]) for law in laws) for axis in axes)

    @cached_property
    def sources(self) -> Matrix:
        """By axis, and then by row, without the slope of any `bed`."""
        space = self.form.statement.space
        found = []
        for axis in range(len(space)):
            on_bed = self.momenta[axis] if self.bed and axis in self.bed.forces else None
            laws = enumerate(self.form.laws)
            own = (law.sources[axis] if row == on_bed else law.whole_source(space, axis) for row, law in laws)
            found.append(tuple(map(self.in_primitives, own)))
        return tuple(found)

    @cached_property
    def inverse_mass(self) -> Matrix:
        """The derivatives of the primitives by the contents."""
        mass = sympy.Matrix([[partial(content, w) for w in self.primitives] for content in self.contents])
        inverse = sympy.diag(*(1 / entry for entry in mass.diagonal())) if mass.is_diagonal() else mass.inv("LU")
        return tuple(tuple(map(_simplified, row)) for row in inverse.tolist())

    @cached_property
    def matrices(self) -> tuple[Matrix, ...]:
        """For each axis, the matrix A of the quasilinear form."""
        found = []
        for fluxes in self.fluxes:
            slopes = [[partial(flux, w) / own for w in self.primitives] for flux, own in zip(fluxes, self.capacities)]
            product = sympy.Matrix(self.inverse_mass) * sympy.Matrix(slopes)
            tidy = _simplified if len(self.rows) > 1 else sympy.S
            found.append(tuple(tuple(map(tidy, row)) for row in product.tolist()))
        return tuple(found)

    @cached_property
    def reach(self) -> tuple[np.ndarray, ...]:
        """For each axis, whether each row depends on each other one, directly or through more."""
        links = (np.eye(len(self.rows), dtype=bool) | (np.array(matrix, object) != 0) for matrix in self.matrices)
        return tuple(np.linalg.matrix_power(own, len(self.rows)) for own in links)

    @cached_property
    def families(self) -> tuple[tuple[WaveFamily, ...], ...]:
        """For each axis, the waves of each block of rows that all depend on each other."""
        found = []
        for matrix, reach in zip(self.matrices, self.reach):
            blocks = dict.fromkeys(tuple(np.flatnonzero(own).tolist()) for own in reach & reach.T)
            found.append(tuple(_family(matrix, rows) for rows in blocks))
        return tuple(found)

    @cached_property
    def is_linear(self) -> bool:
        """Whether the waves' speeds and the capacities are independent of the solution."""
        entries = [entry for matrix in (*self.matrices, self.inverse_mass) for row in matrix for entry in row]
        return not sympy.Tuple(*entries).has(*self.primitives)

    def is_carried(self, axis: int, row: int) -> bool:
        """Whether a row's flux is its primitive variable times the density's, as a dissolved substance's is."""
        if self.density is None or row in (self.density, self.momenta[axis]):
            return False
        flux, mass_flux = (self.fluxes[axis][own] / self.capacities[own] for own in (row, self.density))
        return self.capacities[row] == self.capacities[self.density] and (
            multiplied_out(flux - self.primitives[row] * mass_flux) == 0
        )

    def has_contact(self, axis: int) -> bool:
        """Whether the fluxes are a gas's: all is carried, and the pressure adds its force and its work."""
        normal = self.momenta[axis]
        if normal is None or self.pressure is None:
            return False
        velocity, pressure = self.primitives[normal], self.primitives[self.pressure]
        added = {normal: pressure, self.pressure: pressure * velocity}
        return all(
            _simplified(multiplied_out(flux / capacity - content * velocity - added.get(row, 0))) == 0
            for row, (flux, capacity, content) in enumerate(zip(self.fluxes[axis], self.capacities, self.contents))
        )

    def has_uniform_speed(self, axis: int) -> bool:
        """Whether a single law's speed along an axis is the same all along that axis."""
        terms = sympy.Tuple(self.fluxes[axis][0], self.capacities[0], self.contents[0])
        return not varies_along(terms, self.form.statement.space[axis : axis + 1])

    def rows_with_flux(self, axis: int, expression: Expr) -> list[int]:
        """The rows whose flux along an axis is this expression, unless it is zero."""
        return [row for row, flux in enumerate(self.fluxes[axis]) if flux == expression != 0 and self.bed is None]

    def at_rest(self, expression: Expr) -> Expr:
        return expression.xreplace({self.primitives[row]: S.Zero for row in self.momenta if row is not None})

    @cached_property
    def bed(self) -> Bed | None:
        """The bed, if the slopes of data in the laws of momentum are those that a level surface at rest balances."""
        heights = set()
        forces = {}
        statement = self.form.statement
        for axis, row in enumerate(self.momenta):
            own = (
                [] if row is None else [t for t in self.form.laws[row].slopes if t.coordinate == statement.space[axis]]
            )
            if own and self.density is not None and row is not None:
                stiffness = partial(self.at_rest(self.fluxes[axis][row]), self.primitives[self.density])
                ratios = [_simplified(self.in_primitives(term.factor) / stiffness) for term in own]
                if any(ratio.has(*self.primitives) or varies_along(ratio, statement.coordinates) for ratio in ratios):
                    return None
                heights.add(sympy.Add(*(ratio * term.operand for ratio, term in zip(ratios, own))))
                forces[axis] = stiffness
        if len(heights) != 1 or varies_along(
            height := heights.pop(), set(statement.coordinates) - set(statement.space)
        ):
            return None
        # Along an axis whose law has no slope, the bed may not slope either.
        others = [name for axis, name in enumerate(statement.space) if axis not in forces]
        return None if varies_along(height, others) else Bed(height, forces)


def _simplified(expression: Expr) -> Expr:
    """The expression with like terms cancelled, if it is small. Decimals count as exact, so that 1.4 - 0.4 - 1 does."""
    if expression.is_Atom or sympy.count_ops(expression) > _SIMPLE:
        return expression
    exact = expression.xreplace({number: sympy.Rational(str(number)) for number in expression.atoms(sympy.Float)})
    found = multiplied_out(exact)
    if any(power.base.is_Add and power.exp.is_negative for power in found.atoms(sympy.Pow)):  # as over gamma - 1
        hidden = {term: sympy.Dummy() for term in exact.atoms(sympy.Function)}
        over_one = sympy.factor(exact.xreplace(hidden)).xreplace({dummy: term for term, dummy in hidden.items()})
        found = min(found, over_one, key=sympy.count_ops)
    return found if sympy.count_ops(found) <= sympy.count_ops(expression) else expression


def _divides_by(expression: Expr, variable: Expr) -> bool:
    return any(power.base == variable and power.exp.is_negative for power in expression.atoms(sympy.Pow))


def _family(matrix: Matrix, rows: tuple[int, ...]) -> WaveFamily:
    """The mean of a block's eigenvalues, and the square of the most that one can differ from it."""
    count = len(rows)
    if count == 1:
        return WaveFamily(rows, matrix[rows[0]][rows[0]], S.Zero)
    centre = _simplified(sympy.Add(*(matrix[i][i] for i in rows)) / count)
    squares = sympy.Add(*((matrix[i][i] - centre) ** 2 for i in rows))
    squares += sympy.Add(*(matrix[i][j] * matrix[j][i] for i in rows for j in rows if i != j))
    return WaveFamily(rows, centre, _simplified(squares * sympy.Rational(count - 1, count)))


@lru_cache(maxsize=8)
def hyperbolic_system(form: ConservationForm) -> HyperbolicSystem:
    """The form's laws in primitive variables. Raises Unsupported if the unknowns cannot be had from the densities."""
    capacities, contents = zip(*(_split_capacity(form, law.density) for law in form.laws))
    contained = tuple(symbol(f"content#{row}") for row in range(len(contents)))
    unknowns = tuple(map(value_of, form.unknowns))
    recovered = _inverted(form, contents, contained)
    plain = HyperbolicSystem(form, capacities, unknowns, contained, recovered, {}, contents)
    for row in plain.rows if len(contents) > 1 else ():
        if found := _with_density(plain, row):
            return found
    return plain


def _split_capacity(form: ConservationForm, density: Expr) -> tuple[Expr, Expr]:
    """A density as a positive factor that depends on the place alone, and the rest."""
    statement = form.statement
    fixed = set(map(symbol, (*statement.space, *statement.parameters)))
    factors = sympy.Mul.make_args(sympy.factor_terms(density) if varies_along(density, statement.space) else density)
    capacity = sympy.Mul(*(f for f in factors if f.free_symbols <= fixed and varies_along(f, statement.space)))
    points = {symbol(name): values for name, values in sample_points(statement, statement.space).items()}
    signs = np.unique(np.sign(evaluated(statement, [capacity], points)[0]))
    if signs.tolist() not in ([1.0], [-1.0]):
        raise Unsupported("the factor of a derivative in time vanishes or changes its sign")
    sign = int(signs[0])
    return sign * capacity, sign * sympy.Mul(*factors) / capacity


def _inverted(form: ConservationForm, contents: Sequence[Expr], contained: Sequence[Symbol]) -> tuple[Expr, ...]:
    """Each unknown as a function of the contents, by elimination. A nonlinear function of one unknown is tabulated."""
    unknowns = list(map(value_of, form.unknowns))
    solved: dict[Expr, Expr] = {}
    rows = list(range(len(contents)))
    while rows:
        row = min(rows, key=lambda own: len(contents[own].xreplace(solved).free_symbols & set(unknowns)))
        content = contents[row].xreplace(solved)
        value = solved_for(content - contained[row], unknowns[row])
        if value is None and not content.has(*contained):
            value = form.tabulator.inverse(content, form.unknowns[row], contained[row])
        if value is None:
            cite = form.laws[row].relation.origin.cite()
            raise Unsupported(f"{form.unknowns[row]} cannot be found from what {cite} conserves")
        solved = {name: own.xreplace({unknowns[row]: value}) for name, own in solved.items()} | {unknowns[row]: value}
        rows.remove(row)
    return tuple(solved[unknown] for unknown in unknowns)


def _with_density(plain: HyperbolicSystem, density: int) -> HyperbolicSystem | None:
    """The system in ratios to one content, if its fluxes divide by that content and no longer do then."""
    contained = plain.contained
    in_contents = dict(zip(plain.primitives, plain.recovered))
    if not any(_divides_by(flux.xreplace(in_contents), contained[density]) for own in plain.fluxes for flux in own):
        return None
    primitives = tuple(symbol(f"primitive#{row}") for row in plain.rows)
    mass = primitives[density]
    contents = tuple(mass if row == density else mass * primitives[row] for row in plain.rows)
    recovered = tuple(own if row == density else own / contained[density] for row, own in enumerate(contained))
    unknowns = {name: multiplied_out(own.xreplace(dict(zip(contained, contents)))) for name, own in in_contents.items()}
    system = HyperbolicSystem(
        plain.form, plain.capacities, primitives, contained, recovered, unknowns, contents, density
    )
    if any(_divides_by(flux, mass) for own in system.fluxes for flux in own):
        return None
    momenta = []
    for fluxes in system.fluxes:
        ratios = {row: fluxes[density] / contents[row] for row in plain.rows if row != density}
        momenta.append(next((row for row, own in ratios.items() if own != 0 and not own.has(*primitives)), None))
    return _with_pressure(replace(system, momenta=tuple(momenta)))


def _with_pressure(system: HyperbolicSystem) -> HyperbolicSystem:
    """The system with the part of the momentum's flux that is not carried as a variable, if it can stand for one."""
    row = system.momenta[0]
    if row is None or system.density is None:
        return system
    flux, mass_flux = (system.fluxes[0][own] / system.capacities[own] for own in (row, system.density))
    pressure = _simplified(multiplied_out(flux - system.primitives[row] * mass_flux))
    others = [own for own in system.rows if own not in (system.density, *system.momenta)]
    for energy in others if not varies_along(pressure, system.form.statement.coordinates) else ():
        old, new = system.primitives[energy], symbol("pressure#")
        value = solved_for(pressure - new, old)
        if value is None or system.is_carried(0, energy):
            continue
        change = {old: _simplified(value)}
        recovered = list(system.recovered)
        recovered[energy] = _simplified(pressure.xreplace(dict(zip(system.primitives, system.recovered))))
        return replace(
            system,
            primitives=tuple(new if own == old else own for own in system.primitives),
            recovered=tuple(recovered),
            unknowns={name: _simplified(multiplied_out(own.xreplace(change))) for name, own in system.unknowns.items()},
            contents=tuple(_simplified(content.xreplace(change)) for content in system.contents),
            pressure=energy,
        )
    return system

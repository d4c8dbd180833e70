"""The loops of the implicit scheme: the residual of a step of balance laws with diffusion, and its Jacobian.

A diffusivity that depends on the unknown is integrated into Kirchhoff's potential, whose differences make a monotone
scheme however it vanishes or jumps (Eymard, Gallouët and Herbin, Finite Volume Methods, Handbook of Numerical Analysis
VII, 2000, chapter 4). Two materials conduct in series. Convection is centred, with just the dissipation that keeps it
monotone where diffusion is too weak (Spalding's hybrid scheme, Int. J. Numer. Methods Eng. 4, 1972).

The nodes are the cells' centres and points on the sides of the box, whose rows are the boundary conditions. A row is
one law with its own unknown, held in `unknown k`. A step solves  density - `history` + `step` * (div flux + source) =
0. The array `slope k j d s` has the derivative of row k by unknown j of the node s steps along direction d, as
`stencils.py` numbers those.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.conservation.ends import BoundaryCase, BoxSide, box_sides
from pdsl.compiler.conservation.form import ConservationForm
from pdsl.compiler.conservation.formulas import CellSite, Formulas
from pdsl.compiler.conservation.initial import evaluated
from pdsl.compiler.conservation.reduction import Restated
from pdsl.compiler.conservation.stencils import Offset, direction_of, moved, slope_along_a_face, step_along
from pdsl.compiler.conservation.storing import recording_loops
from pdsl.compiler.conservation.terms import (
    carried_out,
    derivative_terms,
    fields_in,
    jumps_along,
    value_of,
    varies_along,
    without_diffs,
)
from pdsl.compiler.orders import Unsupported
from pdsl.language.symbols import Diff, jet_variables, partial, symbol
from pdsl.numerics.assignment import assign
from pdsl.numerics.loops import Loop, LoopProgram
from pdsl.numerics.tracing import Number, derivatives, is_zero, load, maximum, scalar, where

State = Sequence[Number]

STEP = scalar("step")
TIME = scalar("time")
_TINY = 1e-150  # gives two materials equal weights where neither carries a flux
_FLAT = 1e-100  # a slope that stands for none, and still outweighs that
_PARTS = 4  # of the way between two states, over each of which the speed of convection is a secant
_PARTS_OF_A_COSTLY_FLUX = 2  # one with general powers, as soils have, which take most of the time
_REGULAR = 1e-7  # of a boundary condition's secant, which is added to its slope in case that vanishes
_OVERSHOOT = 2.0  # times the linear prediction, by which an update may change a cell's own terms


class DiffusionScheme:
    """The loops for one problem, in `program`. `entries` lists the (row, unknown, direction, shift) of each slope."""

    def __init__(self, form: ConservationForm) -> None:
        self.form = form
        self.formulas = Formulas(form)
        self.sides = box_sides(form)
        self.symbols = list(map(value_of, form.unknowns))
        self.rows = range(len(self.symbols))
        self.axes = range(len(form.statement.space))
        self.is_anisotropic = any(
            self._along_faces(flux, axis) for law in form.laws for axis, flux in enumerate(law.diffusive)
        )
        loops = {f"faces {axis}": self._faces(axis) for axis in self.axes}
        stored = {name for loop in loops.values() for name in loop.stores}
        loops["cells"] = self._cells(stored)
        for side in self.sides:
            loops[f"side {side.axis} {side.side}"] = self._side(side)
        names = {name for loop in loops.values() for name in loop.stores if name.startswith("slope")}
        self.entries = sorted(tuple(map(int, name.split()[1:])) for name in names)
        for side in self.sides:  # the loop over cells has left nonsense at these nodes
            loop = loops[f"side {side.axis} {side.side}"]
            loops[f"side {side.axis} {side.side}"] = Loop(
                dict.fromkeys(sorted(names), 0.0) | {**loop.stores}, scattered=True
            )
        self.curved = list(filter(self._is_curved, self.rows))
        for row in self.curved:
            loops |= self._limiting(row)
        fields = self._at(list(form.fields.values()), self._state())
        loops["report"] = Loop({f"field {index}": value for index, value in enumerate(fields)})
        loops["densities"] = Loop(
            {f"density {row}": self._at([law.density], self._state())[0] for row, law in enumerate(form.laws)}
        )
        self.program = LoopProgram(loops | recording_loops(len(form.fields)))

    def _state(self, axis: int = 0, shift: int = 0) -> list[Number]:
        return [load(f"unknown {row}", axis, shift) for row in self.rows]

    def _along_faces(self, expression: Expr, axis: int) -> list[int]:
        """The other axes along which an expression has derivatives."""
        names = {term.args[1].name for term in expression.atoms(Diff)}
        return [own for own, name in enumerate(self.form.statement.space) if name in names and own != axis]

    def _stencil(self, expressions: Sequence[Expr], axis: int, shifts: Sequence[int]) -> list[Offset]:
        """The nodes that expressions read on the face between those at two shifts along an axis."""
        beside = [step_along(len(self.axes), axis, shift) for shift in shifts]
        others = self._along_faces(sympy.Tuple(*expressions), axis)
        return beside + [moved(node, other, steps) for node in beside for other in others for steps in (-1, 1)]

    def _at(self, expressions: Sequence[Expr], state: State, *sites: CellSite) -> list[Any]:
        return self.formulas(expressions, dict(zip(self.symbols, state)), TIME, *sites)

    def _with_potentials(self, expression: Expr) -> Expr:
        """The expression with each k(u)*u_x as the derivative of an antiderivative, where there is one."""
        if (split := derivative_terms(expression)) is None:
            return expression
        statement = self.form.statement
        total = split[1]
        for term in split[0]:
            along = symbol(term.coordinate)
            names = fields_in(term.operand)
            pairs = None
            if len(names) == 1 and fields_in(term.factor) and not varies_along(term.operand, statement.space):
                variable = value_of(names[0])
                others = [value_of(name) for name in fields_in(term.factor) if name != names[0]]
                inside, outside = term.factor.as_independent(*others, as_Add=False) if others else (term.factor, 1)
                if not sympy.S(outside).has(variable):
                    pairs = self.form.tabulator.antiderivatives(inside * partial(term.operand, variable), names[0])
            if pairs is None:
                total += term.factor * Diff(term.operand, along)
            else:
                total += outside * sympy.Add(*(factor * Diff(potential, along) for factor, potential in pairs))
        return total

    def _across(
        self, expression: Expr, axis: int, states: Sequence[State], shift: int = 0, is_normal: bool = False
    ) -> Number:
        """An expression with derivatives, on the lower face along an axis of the cell that is `shift` steps away.

        With `is_normal`, those along the face count as zero.
        """
        statement = self.form.statement
        expression = self._with_potentials(expression)
        terms = sorted(expression.atoms(Diff), key=sympy.default_sort_key)
        names = {term: symbol(f"slope#{index}") for index, term in enumerate(terms)}
        normal: dict[Expr, Number] = dict.fromkeys(names.values(), 0.0)
        tangential: dict[Expr, Number] = {}
        for term, name in names.items():
            along = statement.space.index(term.args[1].name)
            if along == axis:
                ends = [self._at(term.args[:1], own, CellSite(axis, shift + k))[0] for k, own in zip((-1, 0), states)]
                normal[name] = (ends[1] - ends[0]) * load(f"inverse gap {axis}", axis, shift)
            elif not is_normal:
                left_node, right_node = (step_along(len(self.axes), axis, shift + k) for k in (-1, 0))
                value_at = functools.partial(self._at_offset, term.args[0])
                tangential[name] = slope_along_a_face(value_at, (left_node, right_node), along)
        expression = expression.xreplace(names)
        sites = [CellSite(axis, shift - 1, 1), CellSite(axis, shift, -1)]

        def with_data_at(site: CellSite, slopes: dict[Expr, Number]) -> Number:
            found = [
                self.formulas([expression], dict(zip(self.symbols, own)) | slopes, TIME, site)[0] for own in states
            ]
            return 0.5 * (found[0] + found[1]) if fields_in(expression) else found[0]

        if not jumps_along(statement, expression, statement.space):
            return with_data_at(sites[1], normal | tangential)
        left, right = (with_data_at(site, normal | tangential) for site in sites)
        # Each material's conductance across the face weights the other's flux. It must show where that slope is zero.
        probes = {name: own if name in tangential else abs(own) + _FLAT for name, own in normal.items()}
        conducted = [with_data_at(site, probes) for site in sites] if tangential else [left, right]
        share = load(f"share {axis}", axis, shift)
        weights = share * (abs(conducted[1]) + _TINY), (1.0 - share) * (abs(conducted[0]) + _TINY)
        return (weights[0] * left + weights[1] * right) / (weights[0] + weights[1])

    def _at_offset(self, expression: Expr, offset: Offset) -> Number:
        return self._at([expression], self._state(*direction_of(offset)), CellSite(*direction_of(offset)))[0]

    def _flux(self, row: int, axis: int, left: State, right: State) -> Number:
        """A row's flux through a cell's lower face."""
        law = self.form.laws[row]
        diffusive = self._across(law.diffusive[axis], axis, (left, right)) if law.diffusive[axis] != 0 else 0.0
        if (flux := law.convective[axis]) == 0:
            return diffusive
        share = load(f"share {axis}")  # of the way from the left node to the right one, where the face lies
        sites = CellSite(axis, -1, 1), CellSite(axis, 0, -1)
        ends = [self._at([flux], state, site)[0] for state, site in zip((left, right), sites)]
        centred = ends[0] + share * (ends[1] - ends[0])
        if not flux.has(self.symbols[row]):
            return diffusive + centred
        state = [0.5 * (a + b) for a, b in zip(left, right)]
        jump = right[row] - left[row]
        path = []
        parts = _PARTS_OF_A_COSTLY_FLUX if any(not power.exp.is_Integer for power in flux.atoms(sympy.Pow)) else _PARTS
        for part in range(parts + 1):
            state[row] = left[row] + jump * (part / parts) if part < parts else right[row]
            path.append(self._at([flux], state, *sites)[0])
        sign = where(jump > 0.0, 1.0, -1.0)
        secants = [parts * sign * (after - before) for before, after in itertools.pairwise(path)]
        needed = maximum(*(maximum(share * secant, (share - 1.0) * secant) for secant in secants))
        normal = (
            self._across(law.diffusive[axis], axis, (left, right), is_normal=True) if self.is_anisotropic else diffusive
        )
        dissipation = maximum(needed + sign * normal, 0.0) * load(f"upwinded {axis} {row}")
        return diffusive + centred - sign * dissipation

    def _faces(self, axis: int) -> Loop:
        """The fluxes through each cell's lower face, and their derivatives by the unknowns around it."""
        fluxes = [self._flux(row, axis, self._state(axis, -1), self._state()) for row in self.rows]
        stores = {f"flux {axis} {row}": flux for row, flux in enumerate(fluxes)}
        for offset in self._face_stencil(axis):
            for column, leaf in enumerate(self._state(*direction_of(offset))):
                for row, slope in enumerate(derivatives(fluxes, leaf)):  # type: ignore[arg-type]
                    if not is_zero(slope):
                        stores[f"flux slope {axis} {row} {column} {offset}"] = slope
        return Loop(stores)

    def _face_stencil(self, axis: int) -> list[Offset]:
        return self._stencil([law.diffusive[axis] for law in self.form.laws], axis, (-1, 0))

    def _cells(self, stored: set[str]) -> Loop:
        """Each cell's residuals and their slopes, and in `total` the density that balances its fluxes exactly."""
        form = self.form
        state = self._state()
        space = form.statement.space
        stores: dict[str, Number] = {}
        for row, law in enumerate(form.laws):
            density, source = self._at([law.density, sum(law.whole_source(space, axis) for axis in self.axes)], state)
            widths = [STEP * load(f"inverse width {axis}") for axis in self.axes]
            outflow = sum((load(f"flux {d} {row}", d, 1) - load(f"flux {d} {row}")) * widths[d] for d in self.axes)
            stores[f"total {row}"] = load(f"history {row}") - outflow - STEP * source
            stores[f"residual {row}"] = density - stores[f"total {row}"]
            for column, leaf in enumerate(state):
                (own,) = derivatives([density + STEP * source], leaf)  # type: ignore[arg-type]
                slopes = defaultdict(float, {step_along(len(widths), 0, 0): own})
                for axis, width in enumerate(widths):
                    for offset in self._face_stencil(axis):
                        if (name := f"flux slope {axis} {row} {column} {offset}") in stored:
                            slopes[offset] -= load(name) * width
                            slopes[moved(offset, axis, 1)] += load(name, axis, 1) * width
                stores |= {_slope_name(row, column, at): slope for at, slope in slopes.items() if not is_zero(slope)}
        return Loop(stores)

    def conditions_by_row(self, side: BoxSide, case: BoundaryCase) -> dict[int, Restated]:
        """Pairs each condition with an unknown that it holds. Raises Unsupported if that cannot be done.

        The unknowns that need one come first: those that diffuse along the normal, and then those that flow in.
        """
        laws = self.form.laws
        costs = np.full((len(case.conditions), len(laws)), np.inf)
        for index, condition in enumerate(case.conditions):
            terms = condition.residual.atoms(Diff)
            names = {term.args[1].name for term in terms}
            is_oblique = side.coordinate in names and names <= set(self.form.statement.space)
            if (names and not is_oblique) or any(term.args[0].has(Diff) for term in terms):
                raise Unsupported(
                    f"{condition.relation.origin.cite()} may hold only first derivatives in space, with the normal one "
                    "among them"
                )
            held = [row for row in self.rows if condition.residual.has(self.symbols[row])]
            for row in held:
                is_differentiated = any(term.has(self.symbols[row]) for term in terms)
                flows_in = len(held) > 1 and self._flows_in(row, side)
                costs[index, row] = -4 * (laws[row].diffusive[side.axis] != 0) - 2 * flows_in - is_differentiated
        pairs = assign(costs)
        if len(pairs) < len(case.conditions):
            raise Unsupported(f"it has more conditions at {side.name} than fields for them to determine")
        return {row: case.conditions[index] for index, row in pairs}

    def _flows_in(self, row: int, side: BoxSide) -> bool:
        """Whether a row's convection carries its own unknown in through a side, in the mean at the start."""
        speed = partial(self.form.laws[row].convective[side.axis], self.symbols[row])
        (speeds,) = evaluated(self.form.tabulator.statement, [speed], side.initial_values(self.form))
        return bool(side.side * np.nansum(speeds) < 0)

    def _side(self, side: BoxSide) -> Loop:
        """The rows of the nodes on a side: its conditions, and for any other unknown a copy of the cell inside."""
        axis = side.axis
        node, inner = self._state(), self._state(axis, -side.side)
        site = CellSite(axis, -side.side, side.side)

        def residual_of(condition: Restated, node: State) -> Number:
            local = without_diffs(condition.residual)
            value = self._at([local], node, site)[0]
            if condition.residual.has(Diff):
                split = derivative_terms(condition.residual)
                rest = condition.residual - local
                if split:
                    rest = sympy.Add(*(t.factor * Diff(t.operand, symbol(t.coordinate)) for t in split[0]))
                value += self._across(rest, axis, (node, inner)[:: -side.side], shift=int(side.side < 0))
            return value

        residuals = [here - there for here, there in zip(node, inner)]
        secants: list[Number] = [0.0] * len(node)
        stores: dict[str, Number] = {}
        for case in side.cases:
            holds = self._at([case.holds], node, site)[0] > 0.5
            for row, condition in self.conditions_by_row(side, case).items():
                residuals[row] = where(holds, residual_of(condition, node), residuals[row])
                span = scalar(f"span {row}")
                beside = [[w + sign * span * (k == row) for k, w in enumerate(node)] for sign in (-1.0, 1.0)]
                below, above = (residual_of(condition, state) for state in beside)
                secant = where(abs(above - below) > 0.0, above - below, 2.0 * (above - residuals[row])) / (2.0 * span)
                secants[row] = where(holds & (abs(secant) < float("inf")), secant, secants[row])
        written = [condition.residual for condition in side.conditions]
        for offset in self._stencil(written, axis, (0, -side.side)):
            for column, leaf in enumerate(self._state(*direction_of(offset))):
                for row, slope in enumerate(derivatives(residuals, leaf)):  # type: ignore[arg-type]
                    if row == column and not any(offset):
                        slope = where(abs(slope) > 0.0, slope, _REGULAR * secants[row])
                    if not is_zero(slope):
                        stores[_slope_name(row, column, offset)] = slope
        return Loop(stores | {f"residual {row}": value for row, value in enumerate(residuals)}, scattered=True)

    def _limiting(self, row: int) -> dict[str, Loop]:
        """Loops that find, and shorten by bisection, the updates that change a cell's own terms far more than
        predicted.

        That happens where a density or a potential is flat and then steep, as in a dry soil or at the end of melting.
        The shortened update makes the predicted change, as if Newton's method had been applied to those terms (Forsyth,
        Wu and Pruess, Adv. Water Resour. 18, 1995). It lies between `near` and `update`.
        """
        law = self.form.laws[row]
        state = self._state()

        def own_terms(value: Number) -> Number:
            changed = [value if k == row else w for k, w in enumerate(state)]
            total = self._at([law.density], changed)[0]
            for axis in (axis for axis in self.axes if law.diffusive[axis] != 0):
                upper = self._across(
                    law.diffusive[axis], axis, (changed, self._state(axis, 1)), shift=1, is_normal=True
                )
                lower = self._across(law.diffusive[axis], axis, (self._state(axis, -1), changed), is_normal=True)
                total += STEP * (upper - lower) * load(f"inverse width {axis}")
            return total

        def excess(change: Number, present: Number, slope: Number, predicted: Number) -> Number:
            """Positive if a change alters the residual by more than the prediction, or leaves it without a value."""
            actual = own_terms(state[row] + change) - present + (diagonal - slope) * change
            return where(abs(actual) <= predicted, 0.0, 1.0)

        diagonal, update, near = load(f"slope {row} {row} 0 0"), load(f"update {row}"), load("near")
        present = own_terms(state[row])
        (slope,) = derivatives([present], state[row])  # type: ignore[arg-type]
        predicted = abs(diagonal * update)
        fault = where(load("inside") > 0.0, excess(update, present, slope, _OVERSHOOT * predicted), 0.0)
        found = {"fault": fault, "near": 0.0, "present": present, "own slope": slope, "predicted": predicted}
        middle = 0.5 * (near + update)
        is_beyond = excess(middle, *map(load, ("present", "own slope", "predicted"))) > 0.5
        halved = {"near": where(is_beyond, near, middle), f"update {row}": where(is_beyond, middle, update)}
        return {f"screen {row}": Loop(found, fault), f"limit {row}": Loop(halved, scattered=True)}

    def _is_curved(self, row: int) -> bool:
        """Whether a row's density or its diffusive flux is nonlinear."""
        law = self.form.laws[row]
        terms = [carried_out(self.form.statement, term) for term in (law.density, *law.diffusive)]
        return any(jet_variables(partial(term, jet.symbol)) for term in terms for jet in jet_variables(term))


def _slope_name(row: int, column: int, offset: Offset) -> str:
    return "slope {} {} {} {}".format(row, column, *direction_of(offset))


@lru_cache(maxsize=8)
def diffusion_scheme(form: ConservationForm) -> DiffusionScheme:
    return DiffusionScheme(form)

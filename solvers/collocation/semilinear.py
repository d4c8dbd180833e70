"""The collocation equations as y′ = L y + N(t, y), in a basis that makes L diagonal, for exponential steps.

L holds the stiff terms: each field's own derivatives in space, where their coefficients are constant. N is the
remainder, which is evaluated at the Gauss points, the sites. A step is solved for the change from its first state, so
that data on the boundary drop out, and rounding goes with that change. L also takes the mean slope of each field's own
reaction at that state, which is called its shift. Substeps work on the active modes, and the others are `slaved_modes`.

A jet variable is a field or one of its derivatives, taken as a symbol. The constraints are the rows that join cells or
close an end. A `Point` holds a batch of states and their time derivatives, with their times.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
import sympy

from pdsl.compiler.explicit_form import solved_for_rates
from pdsl.compiler.grid.axis_mesh import GAUSS
from pdsl.compiler.grid.blocks import Block
from pdsl.compiler.grid.forms import Form
from pdsl.compiler.grid.plan import GridPlan
from pdsl.compiler.orders import Unsupported
from pdsl.compiler.point import Point
from pdsl.fields.base import Floats
from pdsl.kernel.evaluator import Kernel
from pdsl.language.symbols import JetVariable, jet_variables, partial
from pdsl.solvers.collocation.linearisation import CollocationJacobian
from pdsl.solvers.collocation.modal_bases import FourierBasis, SeparableBasis
from pdsl.solvers.collocation.slaved_modes import active_shape, needed_counts, stay_slaved

if TYPE_CHECKING:
    from pdsl.solvers.collocation.discretisation import SplineCollocation

Array = Any

_LONG_AXIS = 1000  # nodes, beyond which its eigenvectors take seconds to find, and that cannot be interrupted


@dataclass(frozen=True)
class _Splitting:
    """The rates of the fields, as their stiff terms and their remainders. It is the same on every mesh."""

    stiff: dict[JetVariable, float]  # the coefficient of each in its own field's rate
    stiff_form: Form  # their sum, for each field
    remainder_form: Form


@lru_cache(maxsize=8)
def _splitting(plan: GridPlan, is_fourier: bool) -> _Splitting | None:
    """None unless each equation gives a rate. Without Fourier modes, only even derivatives along one axis are stiff."""
    try:
        rates = solved_for_rates(plan)
    except Unsupported:
        return None
    coefficients: dict[JetVariable, sympy.Expr] = {}
    stiff_sums = []
    remainders = []
    for name, rate in rates.items():
        own = {}
        for jet in jet_variables(rate):
            is_diagonal = is_fourier or (len(set(jet.derivative)) == 1 and len(jet.derivative) % 2 == 0)
            slope = partial(rate, jet.symbol)
            is_constant = {atom.name for atom in slope.free_symbols} <= plan.statement.parameters.keys()
            if jet.at:
                return None
            if jet.field == name and jet.derivative and is_diagonal and is_constant:
                own[jet] = slope
        coefficients |= own
        stiff_sums.append(sympy.Add(*(slope * jet.symbol for jet, slope in own.items())))
        remainders.append(rate.xreplace({jet.symbol: sympy.S.Zero for jet in own}))
    values = Kernel(plan.statement, list(coefficients.values()), [])() if coefficients else []
    sites = dict.fromkeys(plan.grid, GAUSS)
    stiff = dict(zip(coefficients, map(float, values)))
    return _Splitting(stiff, Form(plan, stiff_sums, sites), Form(plan, remainders, sites))


def _is_plain(system: SplineCollocation) -> bool:
    """Whether the equations are local and of first order in time, with linear constraints that do not change."""
    plan = system.plan
    if not plan.march or plan.march.depth != 1 or plan.multipliers or plan.ramps or plan.has_state_jumps:
        return False
    along = plan.march.coordinate
    for form, groups in system.layout.forms:
        changes = along in form.coordinates or any(jet.order(along) or jet.at for jet in form.jet_variables)
        if form.terms or (system.layout.groups[groups[0]].axis and (changes or not form.linear)):
            return False
    return True


def semilinear_form(system: SplineCollocation, point: Point) -> SemilinearForm | None:
    """The equations in this form, or None if they have none. `point` is any one state at which they have a value."""
    is_fourier = set(system.mesh.equispaced) == set(system.plan.grid)
    if not _is_plain(system) or (splitting := _splitting(system.plan, is_fourier)) is None:
        return None
    if is_fourier:
        return SemilinearForm(system, splitting, FourierBasis(system, splitting.stiff))
    # On cells, a second derivative is far too stiff to be explicit.
    is_stiff = any(len(jet.derivative) > 1 for jet in splitting.remainder_form.jet_variables)
    if is_stiff or max(size for shape in system.shapes.values() for size in shape) > _LONG_AXIS:
        return None
    try:
        return SemilinearForm(system, splitting, SeparableBasis(system.linearise(point), splitting.stiff))
    except np.linalg.LinAlgError:
        return None


class SemilinearForm:
    """L and N on one mesh, about the state that was last given to `start_from`. It is a `SemilinearEquations`."""

    def __init__(self, system: SplineCollocation, splitting: _Splitting, basis: FourierBasis | SeparableBasis) -> None:
        """It starts with all modes active."""
        self._system = system
        self._names = list(system.shapes)
        self._stiff = splitting.stiff
        self._stiff_block = Block(splitting.stiff_form, system.mesh, system.columns)
        self._block = Block(splitting.remainder_form, system.mesh, system.columns)
        self._basis = basis
        self._norms = {jet: basis.norm_of(jet) for jet in splitting.remainder_form.jet_variables}
        self.eigenvalue_error = basis.eigenvalue_error
        self._activate(basis)
        self._rates = np.empty((len(self._names), *self._block.shape))
        self._shifts = np.zeros(len(self._names))
        self._first_jets: list[Floats] = []
        self._first_stiff: list[Floats] = []

    def _activate(self, basis: FourierBasis | SeparableBasis) -> None:
        """Has substeps work on these modes. Each field's distinct eigenvalues are listed, and `index` leads to them."""
        self._active = basis
        distinct, places = zip(*(np.unique(own.ravel(), return_inverse=True) for own in basis.eigenvalues))
        self._distinct = distinct
        offsets = np.cumsum([0, *map(len, distinct[:-1])])
        self.index = (np.array(places) + offsets[:, None]).reshape(basis.eigenvalues.shape)

    def keep(self, counts: Sequence[int], radius: float, step: float) -> None:
        """Leaves active so many modes along each axis, and all that may not be slaved. Without counts, all are active.

        `radius` is that of the derivative of N. Fourier modes stay active, since an FFT of fewer costs as much.
        """
        basis = self._basis
        if not isinstance(basis, SeparableBasis):
            return
        whole = basis.eigenvalues.shape[1:]
        shape = active_shape(self._shifted() * np.sign(step), radius, counts) if len(counts) else whole
        if shape != self._active.eigenvalues.shape[1:]:
            self._activate(basis if shape == whole else basis.truncated(shape))

    @property
    def slaved_waves(self) -> Floats:
        """Along each axis, about the fewest waves across the domain that a slaved mode has. Infinite if none is."""
        counts = np.array(self.index.shape[1:])
        return np.where(counts < self._basis.eigenvalues.shape[1:], counts / 2, np.inf)

    def radius_if_freed(self, point: Point, step: float) -> float | None:
        """The spectral radius of the derivative of N at these states, if it might set a slaved mode free."""
        if self._active is self._basis:
            return None
        radius, _ = self.stiffness(self._system.linearise(point), sets_shifts=False)
        return None if stay_slaved(self._shifted() * np.sign(step), radius, self.index.shape[1:]) else radius

    def _shifted(self) -> Array:
        """The eigenvalue of L for every mode, active or not."""
        eigenvalues = self._basis.eigenvalues
        return eigenvalues + self._shifts.reshape(-1, *[1] * (eigenvalues.ndim - 1))

    @property
    def eigenvalues(self) -> Array:
        """The distinct eigenvalues of L."""
        return np.concatenate([own + shift for own, shift in zip(self._distinct, self._shifts)])

    def stiffness(self, jacobian: CollocationJacobian, sets_shifts: bool = True) -> tuple[float, float]:
        """The spectral radius of the derivative of N, and that of its part which varies in space.

        The reactions' is found where one of their slopes is extreme. That of the derivatives in space is bounded.
        """
        count = len(self._names)
        masses = {term.field: term.values for term in jacobian.coefficients if term.rate}
        reactions = {}
        transport = np.zeros((count, count))
        variation = np.zeros((count, count))
        for term in jacobian.coefficients:
            is_stiff = term.jet in self._stiff and term.jet.field == term.field
            if term.condition is not None or term.rate or is_stiff:
                continue
            place = self._names.index(term.field), self._names.index(term.jet.field)
            slopes = (-term.values / masses[term.field]).ravel()
            norm = self._norms.get(term.jet, 0.0)
            variation[place] += norm * np.ptp(slopes) / 2
            if term.jet.derivative:
                transport[place] += norm * np.abs(slopes).max()
            else:
                reactions[place] = slopes
        if sets_shifts:
            self._shifts = np.array([reactions[n, n].mean() if (n, n) in reactions else 0.0 for n in range(count)])
        sites = [0, *(int(site) for slopes in reactions.values() for site in (slopes.argmin(), slopes.argmax()))]
        matrices = np.tile(-np.diag(self._shifts), (len(sites), 1, 1))
        for (row, column), slopes in reactions.items():
            matrices[:, row, column] += slopes[sites]
        # Where diffusion holds the other fields still, a field's own slope acts alone.
        reaction = max(_spectral_radius(matrices), np.abs(np.diagonal(matrices, axis1=1, axis2=2)).max())
        return reaction + _spectral_radius(transport), _spectral_radius(variation)

    def start_from(self, point: Point, is_constrained: bool) -> Floats:
        """Measures changes from the point's state, which is first made to meet the constraints. Returns that state."""
        state = point.states[0][0] if is_constrained else self._basis.constrained(point)
        self._point = point._replace(states=[state[None]])
        self._first_jets = [gather(self._point.states) for gather in self._block.gathers]
        self._first_stiff = self._stiff_block.values(self._point)
        return np.asarray(state)

    def _rates_at_sites(self, time: float, modes: Array) -> Floats:
        """The rates less the stiff terms of the change, which has these active modes. The array is used again."""
        jets = [self._active.at_sites(modes, jet)[None] for jet in self._block.form.jet_variables]
        for change, first in zip(jets, self._first_jets):
            change += first
        values = self._block.values_of_jets(jets, self._point._replace(time=np.array([time])))
        for rates, value, stiff in zip(self._rates, values, self._first_stiff):
            np.add(value, stiff, out=rates[None])
        return self._rates

    def remainder(self, time: float, modes: Array) -> Array:
        """N, for a change of the state that has these active modes."""
        result = self._active.to_modes(self._rates_at_sites(time, modes))
        for rates, own, shift in zip(result, modes, self._shifts):
            rates -= shift * own
        return result

    def completed(self, time: float, elapsed: float, modes: Array) -> Array:
        """All modes of a change that has these active ones. The slaved ones take one exponential Euler step."""
        if self._active is self._basis:
            return modes
        whole = self._basis.to_modes(self._rates_at_sites(time, modes))
        exponents = np.minimum(elapsed * self._shifted(), -np.finfo(float).eps)  # as the slaved modes' are
        whole *= elapsed * np.expm1(exponents) / exponents
        whole[*map(slice, modes.shape)] = modes
        return whole

    def modes_needed(self, changes: Sequence[Array], allowed: Floats) -> list[int]:
        """Along each axis, how many modes hold these completed changes to within each field's `allowed` RMS."""
        return needed_counts(changes, allowed / self._basis.unit) if isinstance(self._basis, SeparableBasis) else []

    def norms(self, modes: Array) -> Floats:
        """Each field's RMS."""
        return self._basis.unit * np.sqrt([np.vdot(own, own).real for own in modes])

    def at_nodes(self, modes: Array) -> Floats:
        """The change of the unknowns that has these completed modes."""
        return self._basis.at_nodes(modes)

    def no_change(self) -> Array:
        """Active modes that are all zero."""
        return np.zeros_like(self._active.eigenvalues)


def _spectral_radius(matrices: Floats) -> float:
    """The largest magnitude of an eigenvalue of these matrices. It is infinite if they have no value."""
    return float(np.abs(np.linalg.eigvals(matrices)).max()) if np.isfinite(matrices).all() else np.inf

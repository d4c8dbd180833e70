"""Linear stability: whether a small disturbance of a steady state grows.

The rates are the eigenvalues of J v = -rate M v, for an inertia M. They are found by Arnoldi's method with shift and
inversion (Meerbergen and Roose, IMA J. Numer. Anal. 16, 1996), with shifts up to the fastest growth that the
coefficients allow. Only real rates count: whether an oscillation grows depends on capacities, which a steady problem
does not state.

J is the Jacobian, and M is the matrix of the flow M u' = -F(u). Rates and shifts are dimensionless: their unit is the
rate of diffusion across the domain. A capacity is the factor on one field's rate in M. The `continuation` lends its
linear solver, the fields' likely `sizes`, and `length`, a norm relative to those. States and modes are (1, unknowns).
"""

from dataclasses import dataclass, replace

import numpy as np

from pdsl.fields.base import Floats
from pdsl.numerics.arnoldi import real_eigenpairs
from pdsl.solvers.discretisation.interface import Discretisation
from pdsl.solvers.discretisation.linearisation import Linearisation
from pdsl.solvers.steady.continuation import Continuation
from pdsl.solvers.steady.inertia import Capacity, Inertia, asymmetric_state, extent, physical_inertia
from pdsl.solvers.steady.newton_corrector import DiscreteState

_ARNOLDI_STEPS = 20  # enough for the few eigenvalues that are nearest to a shift
_ACCURACY = 0.02  # relative, of an eigenvalue
_SHIFT_RATIO = 300.0  # between successive shifts, each of which finds the rates within a factor of about 20 of it
_NEUTRAL = 1e-5  # of the fastest possible growth; a slower one cannot be told from the error of a rough state
_RESOLVED = 0.01  # the share of a mode that its cells may leave out
_AGREEMENT = 0.1  # the relative difference within which two meshes give the same rate
_REFINEMENTS = 6  # a rate that has not settled by then belongs to the mesh
_SHARPENINGS = 4  # searches just above the fastest rate so far, each of which may raise it by half or more
_ABOVE = 1.5  # times that rate: the shift of such a search
# a rate, in units of that of diffusion across the domain; the shift near zero finds all slower ones
_LOWEST_SHIFT = 100.0
_BEYOND_THE_BOUND = 1.1  # times the fastest possible growth, so that the first shift is no eigenvalue
_NO_INERTIA = 1e-5  # of the largest inverse: a smaller one is that of a condition, and zero but for rounding
_DIP = 0.1  # of its least value inside: by how much a mesh's response may dip below zero at a wall
_NONLINEAR = 0.1  # the share of a disturbance's effect that is not linear, at its natural amplitude
_HALF_DECADES = 60  # searched for that amplitude, which covers any choice of units


@dataclass(frozen=True)
class UnstableMode:
    """The mode that grows fastest. `state` may be on a finer mesh than it was given on."""

    state: DiscreteState
    inertia: Inertia
    rate: float
    mode: Floats
    alternative: "UnstableMode | None" = None  # with other capacities, under which the fields may drift elsewhere


def instability(continuation: Continuation, state: DiscreteState) -> UnstableMode | None:
    """The mode that grows fastest. None if none grows, or if the equations do not say what that means."""
    jacobian = state.jacobian()
    inertia = physical_inertia(jacobian)
    if inertia is None or _has_positive_response(continuation, state, jacobian, inertia):
        return None
    found = _resolved_mode(continuation, state, inertia)
    if found and isinstance(inertia, Capacity) and np.count_nonzero(inertia.factors) > 1:
        # Two rates can turn real and positive together through the capacities alone. The other natural choice of
        # those is the same for each equation as it is written.
        equal = Capacity(np.sign(inertia.factors) * np.abs(inertia.factors).max())
        alternative = _resolved_mode(continuation, state, equal)
        return alternative and replace(found, alternative=alternative)
    return found


def natural_disturbance(continuation: Continuation, found: UnstableMode) -> Floats:
    """The unstable mode, scaled to the largest amplitude at which the equations are still nearly linear.

    The search for a stable state adds it, or a fraction of it, to the unstable one as a push away. The amplitude is
    found by trial in half decades, so it needs no scale from the statement.
    """
    state = found.state
    system = state.system
    jacobian = state.jacobian()
    residual = state.residual()
    # This inverse turns a residual into a change of state, which can be compared with the disturbance. At a shift of
    # twice the rate it takes J times the mode to minus the mode, so the linear effect is as large as the disturbance.
    # At the rate itself it would be singular.
    inverse = continuation.corrector.inverse(found.inertia.jacobian(system, state.values, 2 * found.rate), state)

    def is_linear(change: Floats) -> bool:
        """Whether the nonlinear part of the residual's change is small, for this change and for its opposite."""
        linear = jacobian.apply(change, np.zeros(1))
        left = [state.plus(sign * change).residual() - residual - sign * linear for sign in (1, -1)]
        return all(
            continuation.length(system, inverse(part)) < _NONLINEAR * continuation.length(system, change)
            for part in left
        )

    change = found.mode / continuation.length(system, found.mode)
    grows = is_linear(change)
    for _ in range(_HALF_DECADES):
        following = change * 10 ** (0.5 if grows else -0.5)
        if is_linear(following) != grows:
            return change if grows else following
        change = following
    return found.mode / continuation.length(system, found.mode)  # as at a kink, where no amplitude is special


def _has_positive_response(
    continuation: Continuation, state: DiscreteState, jacobian: Linearisation, inertia: Inertia
) -> bool:
    """Whether a positive source raises the field everywhere, which proves stability with a single solve.

    It holds only for one local equation of second order, and is false for any other problem. That is the maximum
    principle: Berestycki, Nirenberg and Varadhan, Comm. Pure Appl. Math. 47 (1994).
    """
    system = state.system
    field, *others = system.plan.fields.values()
    if others or field.order != 2 or system.has_nonlocal:
        return False
    source = inertia.product(system, state.values)(np.ones_like(state.values))
    try:
        response = continuation.corrector.inverse(jacobian, state)(source)
    except np.linalg.LinAlgError:
        return False
    inside = system.site_values(response)[0]
    least_anywhere = response.min() if system.is_nodal else 0.0
    return bool(inside.min() > 0 and least_anywhere > -_DIP * inside.min())


def _resolved_mode(continuation: Continuation, state: DiscreteState, inertia: Inertia) -> UnstableMode | None:
    """The fastest mode that a finer mesh gives again, since a coarse one has growing modes of its own.

    None if no mode grows, or if the rates never agree. The mesh is refined for the mode, except along a `family` of
    coordinates that no equation couples.
    """
    plan = state.system.plan
    rates: list[float] = []
    for _ in range(_REFINEMENTS):
        modes = _growing_modes(continuation, state, inertia)
        if not modes:
            return None
        for rate, mode in modes:
            if any(abs(rate - earlier) < _AGREEMENT * rate for earlier in rates):
                return UnstableMode(state, inertia, rate, mode)
        rates = [rate for rate, _ in modes]
        system = state.system
        _, mode = modes[0]
        errors = system.indicators(mode, _RESOLVED * continuation.length(system, mode) * continuation.sizes)
        spatial = {name: part for name, part in errors.items() if name not in plan.statement.family}
        state = state.start_on(continuation.level.admit(system.refined(spatial) or system.finer()))
    return None


def _growing_modes(continuation: Continuation, state: DiscreteState, inertia: Inertia) -> list[tuple[float, Floats]]:
    """The rates and the modes that grow on this mesh, the fastest first."""
    fastest = _fastest_growth(state, inertia)
    count = max(0, int(np.ceil(np.log(fastest / _LOWEST_SHIFT) / np.log(_SHIFT_RATIO))))
    shifts = [*(_BEYOND_THE_BOUND * fastest / _SHIFT_RATIO ** np.arange(count)), _NEUTRAL * fastest]
    for shift in shifts:
        found = [pair for pair in _modes_near(continuation, state, inertia, shift) if pair[0] > _NEUTRAL * fastest]
        if found:
            break
    for _ in range(_SHARPENINGS if found else 0):  # the fastest may be one of a cluster, or far from the shift
        best = max(rate for rate, _ in found)
        faster = [
            pair
            for pair in _modes_near(continuation, state, inertia, _ABOVE * best)
            if pair[0] > (1 - _ACCURACY) * best
        ]
        found = faster + [pair for pair in found if not faster or pair[0] <= (1 - _ACCURACY) * best]
        if max(rate for rate, _ in found) < _ABOVE * best:
            break
    return sorted(found, key=lambda pair: -pair[0])


def _modes_near(
    continuation: Continuation, state: DiscreteState, inertia: Inertia, shift: float
) -> list[tuple[float, Floats]]:
    """The real rates that are nearest to a shift, with their modes."""
    system = state.system
    inverse = continuation.corrector.inverse(inertia.jacobian(system, state.values, shift), state)
    times_inertia = inertia.product(system, state.values)
    units = system.spread(np.where(np.isfinite(continuation.sizes), continuation.sizes, 1.0))
    weights = np.sqrt(system.shares) / units

    def product(vector: Floats) -> Floats:
        continuation.level.task.tick("testing a steady state's stability")
        return np.asarray(inverse(times_inertia(vector[None] / weights))[0] * weights)

    start = product(_uneven(system) * units * weights)  # which meets the conditions
    pairs = real_eigenpairs(product, start, min(_ARNOLDI_STEPS, system.size), _ACCURACY)
    largest = max((abs(value) for value, _ in pairs), default=0.0)
    return [
        (shift - 1 / value, vector[None] / weights) for value, vector in pairs if abs(value) > _NO_INERTIA * largest
    ]


def _uneven(system: Discretisation) -> Floats:
    """A start for Arnoldi's method that has no symmetry, in space or between the fields."""
    return np.asarray(asymmetric_state(system)[0] * system.spread(np.sqrt(1.0 + np.arange(len(system.columns)))))


def _fastest_growth(state: DiscreteState, inertia: Inertia) -> float:
    """A rough bound on the rates: the fastest at which any term of lower order outweighs diffusion, and at least 1."""
    if not isinstance(inertia, Capacity):
        return 1.0
    system = state.system
    terms = state.jacobian().coefficients
    names = list(system.columns)
    reactions = np.zeros((len(names), len(names)))
    fastest = 1.0
    for term in terms:
        jet = term.jet
        row = names.index(term.field)
        column = names.index(jet.field)
        if not (inertia.factors[row] and inertia.factors[column]):
            continue
        # A term of order `lower` outweighs diffusion of this order only in long waves, which bounds their growth.
        order = system.plan.fields[term.field].order
        lower = len(jet.derivative)
        if term.normal is None:
            rates = -((-1) ** (lower // 2)) * term.values / inertia.factors[row] / extent(system, jet)
            if not lower:
                reactions[row, column] += max(rates.max(), 0.0) if row == column else np.abs(rates).max()
            elif row == column and lower % 2 == 0 and lower < order:
                fastest = max(fastest, max(rates.max(), 0.0) ** (order / (order - lower)))
        elif not lower:  # a condition that feeds the field's value back into its flux
            for other in terms:
                if other.condition == term.condition and other.jet == jet.differentiated(term.normal):
                    biot = np.abs(term.values / other.values) * extent(system, other.jet)
                    fastest = max(fastest, biot[np.isfinite(biot)].max(initial=0.0) ** order)
    return max(fastest, float(np.abs(np.linalg.eigvals(reactions)).max()))

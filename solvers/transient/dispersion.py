"""How fast a ripple of any wavelength grows, whether or not the grid can show it.

This is von Neumann's analysis of the linearised equations, with their coefficients frozen at the sites where one of
them is extreme. It leaves out the boundary conditions and the integrals. See Strikwerda, Finite Difference Schemes and
Partial Differential Equations (SIAM, 2nd edition, 2004), chapters 2 and 9.

Sites are the points at which the coefficients are sampled. A term is a coefficient times a derivative of a field, and
its `rate` is that derivative's order in time. An exponent is a mode's complex rate times the step, so its real part is
the growth in e-folds. Wavenumbers are counted in waves across the domain.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from pdsl.compiler.plan import Plan
from pdsl.fields.base import Floats
from pdsl.numerics.arrays import compact
from pdsl.numerics.characteristic_exponents import exponents_in_a_step
from pdsl.solvers.discretisation.linearisation import Coefficient, Linearisation

Complex = NDArray[np.complex128]

RATIO = 1.3  # of successive wavenumbers. A narrower band still shows as a local maximum, which is then located.
WAVES = np.append(1e-3, 0.25 * RATIO ** np.arange(50))  # across the domain: from none to more than any grid holds
# Takes values at the WAVES to their derivative by the angular wavenumber.
_SLOPES = np.gradient(np.eye(len(WAVES)), 2 * np.pi * WAVES, axis=-1)
_ZOOM = np.linspace(-1, 1, 9)  # wavenumbers tried around a local maximum, in powers of the ratio
_ZOOMS = 4  # which locate a maximum to a thousandth of its wavenumber
_ZOOM_FACTOR = 4  # so that each range spans two gaps of the one before
_PROMINENCE = 0.25  # of its own size: a local maximum that stands less above a neighbour hides no narrow band
_PASSAGE = 2.0  # e-folds. A wave that gains fewer on its way through a place may owe them to a change of impedance.
_UNBOUNDED = 1e8  # e-folds in one step, which only an ill-posed equation has
_DOUBLE_ROOT_ROUNDING = 1e-7  # relative: about the square root of the precision
_INVERSION_ROUNDING = 1e-14  # relative, for each unit of the exponent
_SHORT_WAVE = 26  # among the WAVES: about 200 across the domain, which a fine grid holds
_UNDAMPED = 1e-5  # e-folds for each radian: a loss that is only the allowance for rounding
_ALIKE = 0.5  # of its range: a coefficient that differs by less is like that at the frozen site
_UNIFORM = 1e-9  # a coefficient that varies by less than this share is constant


@lru_cache(maxsize=8)
def directions(plan: Plan) -> Floats:
    """The wavevectors of one wave across the domain, along each axis and each diagonal, as (directions, axes)."""
    along = np.diag([2 * np.pi / plan.statement.length(name) for name in plan.grid])
    return np.array([*along, *(one + sign * other for one, other in combinations(along, 2) for sign in (1, -1))])


@dataclass(frozen=True)
class Dispersion:
    """The dispersion relation. `exponents` are those of the fastest growth in a step, as (directions, WAVES)."""

    exponents: Complex
    places: Sequence[Floats]  # along each axis, where short waves grow faster than long ones
    ill_posed: bool  # at every site, ever shorter waves grow ever faster

    @property
    def is_dispersive(self) -> bool:
        """Whether short waves are not damped, and travel the faster the shorter they are."""
        longer, shorter = self.exponents[:, _SHORT_WAVE], self.exponents[:, _SHORT_WAVE + 1]
        speeds_up = np.abs(shorter.imag) > RATIO**1.5 * np.abs(longer.imag)
        return bool((speeds_up & (-shorter.real < _UNDAMPED * np.abs(shorter.imag))).any())


def dispersion(jacobian: Linearisation, step: float) -> Dispersion:
    """The fastest growth of each wave at any site, over a step of this length."""
    plan = jacobian.system.plan
    vectors = directions(plan)
    fastest = np.full((len(vectors), len(WAVES)), -np.inf, complex)
    places = [np.empty(0) for _ in plan.grid]
    ill_posed = False
    for names, terms in equation_groups(jacobian):
        symbol = _SymbolAtExtremes(jacobian, names, terms)
        try:
            found = fastest_exponents(symbol, vectors, step)
        except np.linalg.LinAlgError:  # these fields follow from the others, or from conditions
            continue
        growth = found.real
        rising = (growth[..., -1] > 0) & (growth[..., -1] > RATIO**0.5 * growth[..., -2])
        unbounded = (rising | (growth.max(axis=-1) > _UNBOUNDED)).any(axis=1)
        ill_posed |= bool(unbounded.all() and growth.max() > 1)
        growth[unbounded] = -np.inf  # at single sites, it is an overshoot of the grid
        for site in np.flatnonzero((growth > np.minimum.accumulate(growth, axis=-1).clip(0)).any(axis=(1, 2))):
            places = [np.union1d(old, new) for old, new in zip(places, symbol.places(int(site)))]
        for own in found:
            fastest = np.where(own.real > fastest.real, own, fastest)
    return Dispersion(fastest, places, ill_posed)


class FourierSymbol:
    """The equations of fields that have the same coordinates, with frozen coefficients, for any plane wave.

    `coefficients` are those of the terms, as (sites, terms). `extents` is the share of each axis over which each site's
    coefficients hold, as (sites, axes), and is infinite for all of it.
    """

    def __init__(
        self, jacobian: Linearisation, names: list[str], terms: list[Coefficient], coefficients: Floats, extents: Floats
    ) -> None:
        """Tabulates each term's orders of derivative in space, and its place in the matrices. `names` are the
        fields, and `jacobian` supplies only the axes and the number of orders in time.
        """
        grid = jacobian.system.plan.grid
        self._coefficients = coefficients
        self.extents = extents
        self._shape = (jacobian.depth, len(names), len(names))
        self._powers = np.array([[term.jet.order(name) for name in grid] for term in terms])
        # `_entries` takes the terms' values to the flattened matrices, which are (order in time, rows, columns). It
        # holds the power of i that each term's derivative gives.
        entries = np.zeros((len(terms), *self._shape), complex)
        for entry, term, powers in zip(entries, terms, self._powers.tolist()):
            entry[term.rate, names.index(term.field), names.index(term.jet.field)] = 1j ** sum(powers)
        self._entries = entries.reshape(len(terms), -1)

    def __len__(self) -> int:
        return len(self._coefficients)

    def exponents(self, sites: np.ndarray, wavevectors: Floats, step: float) -> Complex:
        """Each mode's complex exponent over a step, for sites and wavevectors that broadcast.

        The modes lie along a last axis, in order of growth. What rounding may have added to their growth is taken off.
        """
        factors = (wavevectors[..., None, :] ** self._powers).prod(axis=-1)
        matrices = (self._coefficients[sites] * factors) @ self._entries
        found = exponents_in_a_step(matrices.reshape(*matrices.shape[:-1], *self._shape), step)
        sizes = np.abs(found)
        found = found - sizes * (_DOUBLE_ROOT_ROUNDING + _INVERSION_ROUNDING * sizes)
        found[np.isnan(found)] = -np.inf
        found.sort(axis=-1)
        return found


class _SymbolAtExtremes(FourierSymbol):
    """The symbol at the few sites where one of the coefficients is extreme."""

    def __init__(self, jacobian: Linearisation, names: list[str], terms: list[Coefficient]) -> None:
        """Chooses the sites, and finds over what part of each axis the coefficients stay like those at each site."""
        system = jacobian.system
        grid = system.plan.grid
        self._axes = jacobian.site_lines()
        shape = terms[0].values.shape
        values = [compact(term.values) for term in terms]  # most are the same at every site
        varying = []  # each with its range
        extremes = {0}
        for term, own in zip(terms, values):
            places = [own.argmin(), own.argmax()]
            least, most = own.flat[places]
            if most - least > _UNIFORM * max(-least, most):
                varying.append((term.values, most - least))
                extremes.update(np.ravel_multi_index(np.unravel_index(places, own.shape), shape).tolist())
        sites = np.unravel_index(sorted(extremes), shape)
        coefficients = np.transpose([term.values[sites] for term in terms])
        # Along each axis, the points of the line through each site at which all coefficients are like the site's.
        self._alike = []
        for position, points, _ in self._axes:
            alike = np.ones((len(extremes), len(points)), bool)
            for own, extent in varying:
                lines = np.moveaxis(own, position, -1)[*sites[:position], *sites[position + 1 :]]
                alike &= np.abs(lines - own[sites][:, None]) < _ALIKE * extent
            self._alike.append(alike)
        # A wave that goes round and round a periodic box feels the mean.
        if varying and set(grid) <= set(system.plan.statement.periodic):
            coefficients = np.vstack([coefficients, [own.mean() for own in values]])
            self._alike = [np.vstack([alike, np.ones(alike.shape[1], bool)]) for alike in self._alike]
        shares = [np.where(alike.all(1), np.inf, alike @ axis.shares) for axis, alike in zip(self._axes, self._alike)]
        super().__init__(jacobian, names, terms, coefficients, np.transpose(shares))

    def places(self, site: int) -> list[Floats]:
        """Along each coordinate, where the coefficients are like those of this site."""
        return [axis.points[alike[site]] for axis, alike in zip(self._axes, self._alike)]


def equation_groups(jacobian: Linearisation) -> Iterator[tuple[list[str], list[Coefficient]]]:
    """Each group of fields that have the same coordinates and a rate among them, with the terms that link them."""
    system = jacobian.system
    kinds: dict[tuple[str, ...], list[str]] = {}
    for name in system.plan.statement.fields:
        kinds.setdefault(system.plan.fields[name].coordinates, []).append(name)
    for names in kinds.values():
        terms = [
            term
            for term in jacobian.coefficients
            if term.condition is None and term.field in names
            if term.jet.field in names and not term.jet.at
        ]
        if any(term.rate for term in terms):
            yield names, terms


def fastest_exponents(symbol: FourierSymbol, vectors: Floats, step: float) -> Complex:
    """The exponent of largest real part over a step, as (sites, directions, WAVES).

    `vectors` are the `directions`. Peaks between two wavenumbers are located. A wave that leaves its site before it has
    grown much counts as neutral.

    The exponents are used to decide which waves the mesh and the steps must resolve.
    """
    modes = symbol.exponents(np.arange(len(symbol))[:, None, None], vectors[:, None] * WAVES[:, None], step)
    found = modes[..., -1].copy()
    growth = modes.real
    middle = growth[:, :, 1:-1]
    lower = np.minimum(growth[:, :, :-2], growth[:, :, 2:])
    crests = (
        (middle > growth[:, :, :-2]) & (middle > growth[:, :, 2:]) & (middle - lower > _PROMINENCE * np.abs(middle))
    )
    if crests.any():
        site, direction, wave, mode = np.nonzero(crests)
        located = _located(symbol, site, vectors[direction] * WAVES[wave + 1, None], mode, step)
        for index, exponent in zip(zip(site, direction, wave + 1), located):
            found[index] = max(found[index], exponent, key=np.real)
    if (found.real > 0).any():
        # The group velocity, as the share of the domain that a packet crosses in a step.
        travel = np.abs(np.abs(found.imag) @ _SLOPES)
        extents = np.where(vectors != 0, symbol.extents[:, None], np.inf).min(axis=-1)[..., None]
        found.real[(found.real > 0) & (found.real * extents < _PASSAGE * travel)] = 0
    return found


def _located(symbol: FourierSymbol, sites: np.ndarray, wavevectors: Floats, modes: np.ndarray, step: float) -> Complex:
    """The exponents at the local maxima of growth that lie near these wavevectors.

    Each maximum has a site, a wavevector and the number of a mode. It is located by ever narrower searches.
    """
    each = np.arange(len(sites))
    best = np.empty(0, complex)
    for zoom in range(_ZOOMS):
        near = wavevectors[:, None] * RATIO ** (_ZOOM[:, None] / _ZOOM_FACTOR**zoom)
        found = symbol.exponents(sites[:, None], near, step)[each, :, modes]
        highest = found.real.argmax(axis=1)
        wavevectors = near[each, highest]
        best = found[each, highest]
    return best

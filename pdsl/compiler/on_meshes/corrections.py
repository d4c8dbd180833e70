"""What a problem's equations add to the quadrature of an integral: consistent fluxes, and where it diverges.

A consistent flux is one that is recovered from the weak form, and not from the gradient on the surface. Near a singular
corner or edge (a ridge), a gradient grows like distance^(exponent - 1). The fan of a ridge is the cells around it.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from pdsl.compiler.integrals import local_jet_variables
from pdsl.compiler.on_meshes.corners import singularities_of
from pdsl.compiler.on_meshes.integrals import Corrections, MeshIntegral
from pdsl.compiler.on_meshes.linearised import Balances, balances_of, facets_of_condition
from pdsl.compiler.on_meshes.reactions import flux_correction
from pdsl.compiler.on_meshes.values import MeshEvaluator
from pdsl.compiler.point_sources import split_point_sources
from pdsl.fields.base import Floats
from pdsl.language.statement import NEARNESS, TIME
from pdsl.language.symbols import JetVariable, jet_variables
from pdsl.numerics.mesh.mesh import FACETS_PER_CELL
from pdsl.numerics.mesh.reference import Indices

_STEEPER = 1e6  # a factor on the gradients, which shows the integrand's degree in them
_MARGINAL = 0.02  # of a power of the distance: an integral this near to diverging cannot be told from one that does
_WELL_WITHIN = 0.4  # each coordinate, in an element's unit cube, of the point at which the integrand is tried


def _of_fluxes(evaluator: MeshEvaluator, integral: MeshIntegral, degree: int) -> float:
    """What to add to an integral over facets to make its normal fluxes consistent. Zero for one over cells."""
    if not integral.elements.are_facets:
        return 0.0
    return flux_correction(evaluator, integral.elements, integral.integrand, integral.where, degree)


def _diverges(evaluator: MeshEvaluator, integral: MeshIntegral) -> bool:
    """Whether the integrand grows too fast toward a singular corner, point source or load that its elements reach."""
    statement = evaluator.statement
    if integral.level is not None or not jet_variables(integral.integrand):
        return False
    if (balances := balances_of(statement)) is None:
        return False
    if TIME in statement.domain and TIME not in evaluator.fixed:  # the integrand reads its fields at a time of its own
        evaluator = replace(evaluator, fixed={**evaluator.fixed, TIME: np.array(statement.domain[TIME][1])})
    integral = replace(integral, integrand=integral.integrand.xreplace(balances.definitions))
    return _diverges_at_a_corner(evaluator, integral) or _diverges_at_a_source(evaluator, balances, integral)


def _diverges_at_a_corner(evaluator: MeshEvaluator, integral: MeshIntegral) -> bool:
    """An integrand of degree n in the gradients grows like distance^(-n*(1 - exponent)) there.

    Its integral diverges once that power reaches 1 over facets, or 2 over cells.
    """
    jets = local_jet_variables(integral.integrand)
    if (found := singularities_of(evaluator, jets)) is None:
        return False
    elements = integral.elements
    numbers = found.fans.facets if elements.are_facets else found.fans.cells[:, None]
    rows, columns = np.nonzero(np.isin(numbers, elements.numbers))
    degrees = _degrees(evaluator, integral, elements.numbers.searchsorted(numbers[rows, columns]), jets)
    growth = degrees * (1 - found.least_exponents(jets)[found.fans.ridges[rows]])
    return bool((growth >= (1 if elements.are_facets else 2) - _MARGINAL).any())


def _diverges_at_a_source(evaluator: MeshEvaluator, balances: Balances, integral: MeshIntegral) -> bool:
    """At a source that fixes c coordinates a gradient grows like distance^(1 - c), and the volume like distance^c.

    A surface through it grows like distance^(c - 1). There a flux is finite, so only a higher degree diverges.
    """
    elements = integral.elements
    owners = elements.numbers // FACETS_PER_CELL if elements.are_facets else elements.numbers
    for fields, cells, fixed in _concentrated_sources(evaluator, balances):
        jets = [jet for jet in local_jet_variables(integral.integrand) if jet.field in fields]
        growth = _degrees(evaluator, integral, np.flatnonzero(np.isin(owners, cells)), jets) * (fixed - 1)
        if (growth >= (fixed - 1 + _MARGINAL if elements.are_facets else fixed - _MARGINAL)).any():
            return True
    return False


def _concentrated_sources(evaluator: MeshEvaluator, balances: Balances) -> Iterator[tuple[set[str], Indices, int]]:
    """For each point source and point load: its fields, the cells at it, and how many coordinates it fixes."""
    statement = evaluator.statement
    lower, upper = evaluator.mesh.cell_bounds
    hair = NEARNESS * max(map(statement.length, statement.space))

    def cells_at(place: Mapping[str, float]) -> Indices:
        point = np.array([place.get(name, np.nan) for name in statement.space])
        return np.flatnonzero(~((point < lower - hair) | (upper + hair < point)).any(axis=1))

    for name, place in balances.point_sources:
        yield {name}, cells_at(place), len(place)
    for condition in statement.conditions:
        rest, loads = split_point_sources(statement, condition)
        if loads and (facets := facets_of_condition(evaluator, condition)) is not None:
            fields = {jet.field for jet in jet_variables(rest)}
            for load in loads:  # its surface fixes one more coordinate
                yield fields, np.intersect1d(cells_at(load.place), facets // FACETS_PER_CELL), len(load.place) + 1


def _degrees(evaluator: MeshEvaluator, integral: MeshIntegral, owners: Indices, jets: list[JetVariable]) -> Floats:
    """The integrand's degree in these gradients, found by scaling them, in the elements at the positions `owners`."""
    elements = integral.elements
    rule = elements.at(owners, np.full((len(owners), elements.dimension), _WELL_WITHIN))
    slopes = [jet.symbol for jet in jets if jet.derivative]
    scaled = tuple(integral.integrand.xreplace({slope: _STEEPER**n * slope for slope in slopes}) for n in (1, 2))
    steep, steeper = np.abs(evaluator.values(scaled, rule) * evaluator.values((integral.where,), rule, settle=False))
    return np.asarray(np.log(steeper / steep) / np.log(_STEEPER))


BY_EQUATIONS = Corrections(_of_fluxes, _diverges)

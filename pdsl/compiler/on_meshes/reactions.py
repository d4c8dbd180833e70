"""Consistent fluxes and forces on surfaces, which converge twice as fast as those from the gradient there.

The weak form with a test function that is not zero on the surface gives the flux through it as a volume integral
(I. Babuska and A. Miller, Int. J. Numer. Methods Eng. 20, 1984). What that adds to the gradient's own flux is a
correction to any integral of a flux, however the integrand is written.

A facet is a side of a cell. Facet k of cell c has the number c*FACETS_PER_CELL + k, and `opposite` gives its number as
seen from the other side, or -1 on the boundary. `Balances` has the equations as div(flux) + source = 0, with any
constraints that pressures enforce. The test function is piecewise linear, and is given as (vertices, fields).
"""

import numpy as np
from sympy import Expr

from pdsl.compiler.on_meshes.linearised import (
    Balances,
    array_of,
    balances_of,
    conditions_on_facets,
    flux_weights,
    holds_jump,
    solve_scaled,
)
from pdsl.compiler.on_meshes.values import MeshEvaluator
from pdsl.fields.base import Floats
from pdsl.numerics.mesh.location import Mask
from pdsl.numerics.mesh.mapping import CellPoints
from pdsl.numerics.mesh.mesh import FACETS_PER_CELL, MeshPoints
from pdsl.numerics.mesh.quadrature import Elements, FacetRule, cell_rule, facet_rule
from pdsl.numerics.mesh.reference import Indices

_ON_FACET = 1e-9  # a vertex with less weight at a facet's points is not one of that facet's


def flux_correction(evaluator: MeshEvaluator, facets: Elements, integrand: Expr, where: Expr, degree: int) -> float:
    """What to add to an integral over facets, for the error of the normal fluxes in it.

    The test function interpolates the weights of the normal fluxes in the integrand, and falls to zero within one layer
    of cells. The correction is its weak form over those cells, less the computed fluxes through their rim, less the
    part of the integrand that only comes from violated constraints. `where` is positive where the integrand counts, and
    `degree` is that of the Gauss rules.
    """
    balances = balances_of(evaluator.statement)
    if balances is None or not balances.has_all_sources:
        return 0.0
    if not len(facets) or holds_jump(integrand) or not balances.holds_fluxes(integrand):
        return 0.0
    mesh = evaluator.mesh
    rule = facet_rule(mesh, degree, facets.numbers)
    counted = rule.weights * (evaluator.values((where,), rule, settle=False)[0] > 0)
    side = _side_of(facets[np.unique(facets.owners(rule)[counted > 0])])
    if side is None:
        return 0.0
    weights = flux_weights(evaluator, balances, integrand, rule)
    of_fluxes, of_constraints = np.split(weights, [len(balances.fields)], axis=1)
    volume = array_of(evaluator, [balances.weight], rule)
    test = _at_vertices(rule.points, counted, of_fluxes / np.where(volume > 0, volume, np.inf))
    touched = np.concatenate([test[block.vertices].any(axis=(1, 2)) for block in mesh.blocks]) & side
    rim = np.concatenate([mesh.boundary, mesh.interface(side)])
    around = facet_rule(mesh, degree, rim[touched[rim // FACETS_PER_CELL]])
    normal_fluxes = np.einsum("nia,na->ni", array_of(evaluator, balances.fluxes, around), around.normals)
    # The test function spills over the surface's edge, where a condition may tell the error of the flux exactly.
    is_beyond = ~np.isin(around.facets, rule.facets[counted > 0])
    normal_fluxes += _prescribed_changes(evaluator, balances, around) * is_beyond[:, None]
    areas = around.weights * array_of(evaluator, [balances.weight], around)[:, 0]
    through_rim = areas @ (normal_fluxes * _interpolated(test, around.points)).sum(axis=1)
    violations = (of_constraints * array_of(evaluator, balances.constraints, rule)).sum(axis=1)
    return float(
        _weak_form(evaluator, balances, test, np.flatnonzero(touched), degree) - through_rim - counted @ violations
    )


def _side_of(facets: Elements) -> Mask | None:
    """Flags the cells on the facets' own side: all but those of the subdomains that the normals point into.

    None if one subdomain lies on both sides, or if there are no facets.
    """
    mesh = facets.mesh
    opposite = mesh.opposite[facets.numbers]
    if not len(facets):
        return None
    ahead = np.unique(mesh.subdomains[opposite[opposite >= 0] // FACETS_PER_CELL])
    return None if np.isin(mesh.subdomains[facets.cells], ahead).any() else ~np.isin(mesh.subdomains, ahead)


def _weak_form(evaluator: MeshEvaluator, balances: Balances, test: Floats, cells: Indices, degree: int) -> float:
    """The integral of flux . grad(test) - source * test, which equals that of the true normal flux times the test."""
    rule = cell_rule(evaluator.mesh, degree, cells)
    slopes = np.stack([_interpolated(test, rule.points, (axis,)) for axis in range(evaluator.mesh.dimension)], axis=2)
    terms = (array_of(evaluator, balances.fluxes, rule) * slopes).sum(axis=2)
    terms -= array_of(evaluator, balances.sources, rule) * _interpolated(test, rule.points)
    volumes = rule.weights * array_of(evaluator, [balances.weight], rule)[:, 0]
    return float(volumes @ terms.sum(axis=1))


def _prescribed_changes(evaluator: MeshEvaluator, balances: Balances, rule: FacetRule) -> Floats:
    """As (points, fields): the least change of the normal fluxes that meets the conditions on fluxes there."""
    count = len(balances.fields)
    rows = [np.zeros((len(rule.weights), count))]
    defects = [np.zeros(len(rule.weights))]
    for residual, facets in conditions_on_facets(evaluator):
        holds = np.isin(rule.facets, facets)
        if holds.any() and balances.holds_fluxes(residual) and not holds_jump(residual):
            of_fluxes, of_constraints = np.split(flux_weights(evaluator, balances, residual, rule), [count], axis=1)
            violations = (of_constraints * array_of(evaluator, balances.constraints, rule)).sum(axis=1)
            rows.append(of_fluxes * holds[:, None])
            defects.append(array_of(evaluator, [residual], rule)[:, 0] - violations)
    return solve_scaled(np.stack(rows, axis=1), -np.stack(defects, axis=1))


def _at_vertices(points: MeshPoints, weights: Floats, values: Floats) -> Floats:
    """Values at the mesh's vertices, as (vertices, columns), from those at the quadrature points of facets.

    Each is the mean, weighted by area, of linear fits on the facets around the vertex. It is zero off the surface.
    """
    count = points.mesh.vertex_count
    sums = np.zeros((count, values.shape[1]))
    totals = np.zeros((count, 1))
    for group, slots in points.groups:
        hats = group.block.shape.basis(1, group.reference[0])[0]
        on_facet = hats.max(axis=0) > _ON_FACET
        fits = np.linalg.pinv(hats[:, on_facet]) @ values[slots].reshape(len(group.cells), len(hats), -1)
        areas = weights[slots].reshape(len(group.cells), -1).sum(axis=1)[:, None, None]
        vertices = group.block.vertices[group.cells][:, on_facet]
        np.add.at(sums, vertices, areas * fits)
        np.add.at(totals, vertices, areas)
    return sums / np.where(totals > 0, totals, 1.0)


def _interpolated(at_vertices: Floats, points: MeshPoints, axes: tuple[int, ...] = ()) -> Floats:
    """The piecewise linear function with these values at the vertices, or its derivative along `axes`,
    at the points.
    """

    def in_group(group: CellPoints, _: Indices) -> Floats:
        return group.derivative(at_vertices[group.block.vertices[group.cells]], 1, axes)

    return points.collect(in_group, at_vertices.shape[1])

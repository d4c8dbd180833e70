"""Whether the conditions on the walls that meet at a corner or an edge can all hold there with a finite gradient.

If they cannot, as where a shear load ends at a free edge, the gradient grows like a logarithm. The test is a small
least-squares problem: for a change of the gradients and the pressures in each cell of the fan, such that the linearised
conditions hold, and the tangential slopes and the normal fluxes are continuous from cell to cell.

A ridge is a vertex of a plane mesh or an edge of a solid one, and its fan is the cells around it. A row is one cell of
a fan, and its two sides are its facets there. `Balances` has the equations as div(flux) + source = 0, with any
pressures and their constraints.
"""

import numpy as np
from sympy import Expr

from pdsl.compiler.on_meshes.corners import Wedges
from pdsl.compiler.on_meshes.linearised import Balances, array_of, flux_weights, holds_jump
from pdsl.compiler.on_meshes.values import MeshEvaluator
from pdsl.fields.base import Floats
from pdsl.language.symbols import JetVariable, differentiate
from pdsl.numerics.mesh.location import Mask
from pdsl.numerics.mesh.quadrature import FacetRule
from pdsl.numerics.mesh.reference import Indices
from pdsl.numerics.mesh.ridges import Fans

# Of the gradient: a smaller misfit is what curved cells leave, whose normals are a degree or so off. Equations that
# differ by less are one.
_MISFIT = 0.02
_TINY = np.finfo(float).tiny ** 0.25


def are_compatible(evaluator: MeshEvaluator, balances: Balances, wedges: Wedges, ridges: Indices) -> Mask:
    """For each of these ridges, in rising order, whether one finite gradient in each material meets all conditions."""
    if not len(ridges):
        return np.zeros(0, bool)
    fans = wedges.fans[np.flatnonzero(np.isin(wedges.fans.ridges, ridges))]
    equations = _FanEquations(evaluator, balances, fans, wedges.conditions)
    return np.array([equations.misfit(np.flatnonzero(fans.ridges == ridge)) < _MISFIT for ridge in range(len(ridges))])


class _FanEquations:
    """Quantities that are linearised at the middles of ridges.

    The last axis of each holds its derivatives by the slopes and the pressures, and then its value.
    """

    def __init__(
        self, evaluator: MeshEvaluator, balances: Balances, fans: Fans, conditions: list[tuple[Expr, Indices]]
    ) -> None:
        """Linearises the slopes, the fluxes and the conditions, and finds the size to judge each by."""
        self._evaluator = evaluator
        self._balances = balances
        self._fans = fans
        self._sides = [fans.on_facet(side) for side in (0, 1)]
        space = evaluator.statement.space
        rule = self._sides[0]
        slopes = [[JetVariable(name, (along,)).symbol for along in space] for name in balances.fields]
        self._slopes = np.stack([self._linearised(own, rule) for own in slopes], axis=1)  # (rows, fields, axes, last)
        self._fluxes = np.stack([self._linearised(list(own), rule) for own in balances.fluxes], axis=1)
        self._slope_sizes = np.linalg.norm(self._slopes[..., -1], axis=2) + _TINY
        # The least stiffness, since the bulk modulus of rubber would hide any misfit.
        stiffness = np.abs((self._fluxes * self._slopes)[..., :-1].sum(axis=3)).min(axis=2)
        self._flux_sizes = stiffness * self._slope_sizes + _TINY
        pressures = np.repeat(self._flux_sizes.max(axis=1, keepdims=True), len(balances.pressures), axis=1)
        self._units = np.hstack([np.repeat(self._slope_sizes, len(space), axis=1), pressures])
        self._own = [self._relative(self._linearised([part], rule)) for part in balances.constraints]
        self._is_contact = np.zeros(len(fans), bool)
        for residual, facets in conditions:
            for rule in (own for own in self._sides if np.isin(own.facets, facets).any()):
                holds = np.isin(rule.facets, facets)
                if holds_jump(residual):
                    self._is_contact |= holds
                else:
                    self._own.append(self._of_condition(residual, rule) * holds[:, None, None])

    def _linearised(self, expressions: list[Expr], rule: FacetRule) -> Floats:
        """As (rows, expressions, last)."""
        balances = self._balances
        table = [
            [*(part for row in balances.by_gradients(own) for part in row), *balances.by_pressures(own), own]
            for own in expressions
        ]
        return array_of(self._evaluator, table, rule)

    def _relative(self, equations: Floats) -> Floats:
        """Equations, as (rows, equations, last), each divided by the size of its terms."""
        sizes = np.linalg.norm(equations[..., :-1] * self._units[:, None], axis=2).max(axis=1)
        return np.asarray(equations / np.where(sizes > 0, sizes, np.inf)[:, None, None])

    def _of_condition(self, residual: Expr, rule: FacetRule) -> Floats:
        """The scaled equations of a condition on fluxes, or those of the slopes along the wall of one on values."""
        statement = self._evaluator.statement
        if self._balances.holds_fluxes(residual):
            weights = flux_weights(self._evaluator, self._balances, residual, rule)[:, : len(self._balances.fields)]
            sizes = (np.abs(weights) * self._flux_sizes).sum(axis=1)
            return np.asarray(self._linearised([residual], rule) / np.where(sizes > 0, sizes, np.inf)[:, None, None])
        slopes = self._linearised([differentiate(residual, name, statement.fields) for name in statement.space], rule)
        return self._relative(_tangential(rule.normals) @ slopes)

    def misfit(self, rows: Indices) -> float:
        """What is left of one fan's scaled equations. It is infinite at a contact, which is not examined."""
        if self._is_contact[rows].any():
            return np.inf
        fans = self._fans
        count = self._units.shape[1]

        def placed(equations: Floats, number: int) -> Floats:
            """Equations of one of the rows, with a column for each scaled unknown of the fan, and the value last."""
            equations = equations.reshape(-1, count + 1)
            found = np.zeros((len(equations), len(rows) * count + 1))
            found[:, number * count : (number + 1) * count] = equations[:, :-1] * self._units[rows[number]]
            found[:, -1] = equations[:, -1]
            return found

        system = [placed(own[row], number) for own in self._own for number, row in enumerate(rows)]
        facets = fans.facets[rows]
        for first, side, second, _ in np.argwhere(fans.mesh.opposite[facets][..., None, None] == facets).tolist():
            if first < second:
                pair = rows[[first, second]]
                normal = self._sides[side].normals[pair[0]]
                slopes = _tangential(normal) @ self._slopes[pair] / self._slope_sizes[pair].max(axis=0)[:, None, None]
                fluxes = normal @ self._fluxes[pair] / self._flux_sizes[pair].max(axis=0)[:, None]
                system += [placed(own[0], first) - placed(own[1], second) for own in (slopes, fluxes)]
        matrix = np.vstack([np.zeros(len(rows) * count + 1), *system])
        directions, sizes, _ = np.linalg.svd(matrix[:, :-1], full_matrices=False)
        reachable = directions[:, sizes > _MISFIT]
        return float(np.linalg.norm(matrix[:, -1] - reachable @ (reachable.T @ matrix[:, -1])))


def _tangential(normals: Floats) -> Floats:
    """The projections onto the planes that have these normals."""
    return np.asarray(np.eye(normals.shape[-1]) - normals[..., :, None] * normals[..., None, :])

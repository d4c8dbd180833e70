"""The corners and edges at which a solution's gradient is unbounded, and how fast it grows there.

Each place where the boundary or an interface bends, or the kind of condition changes, is a wedge of materials. Its
exponent follows from the principal part of the equations and from which values are prescribed (`numerics/wedge.py`).

A ridge is a vertex of a plane mesh or an edge of a solid one, and its fan is the cells around it. A facet is a side of
a cell. Facet k of cell c has the number c*FACETS_PER_CELL + k, and `opposite` gives its number as seen from the other
side, or -1 on the boundary. A wall is a facet on the boundary or between two materials. Across a ridge, walls appear as
rays, and a sector is the material between two of them. `Balances` has the equations as div(flux) + source = 0, with any
pressures and their constraints. A jet variable is a field or one of its derivatives, taken as a plain symbol.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from sympy import Expr

from pdsl.compiler.on_meshes.creases import STRAIGHT, are_creases
from pdsl.compiler.on_meshes.linearised import Balances, array_of, balances_of, conditions_on_facets, holds_jump
from pdsl.compiler.on_meshes.surfaces import boundary_of, on_faces
from pdsl.compiler.on_meshes.values import MeshEvaluator
from pdsl.fields.base import Floats
from pdsl.language.statement import NEARNESS
from pdsl.language.symbols import JetVariable, jet_variables, partial
from pdsl.numerics.mesh.location import Mask
from pdsl.numerics.mesh.mesh import FACETS_PER_CELL
from pdsl.numerics.mesh.reference import Indices
from pdsl.numerics.mesh.ridges import Fans
from pdsl.numerics.wedge import Sector, least_exponents

_CREASE = np.radians(45)  # the most by which curved facets of one smooth surface may turn
_INCOMPRESSIBLE = 1e4  # times the stiffness: the penalty that stands for a pressure moves an exponent by its inverse
_DISTINCT = 0.05  # unit rows of constraints that differ by less are one, seen from two facets of a curved wall
_DATA_JUMP = 1e-3  # of the field's range: prescribed values that differ by less meet, within the mesh's geometry
_DIGITS = 4  # wedges that agree to so many have the same exponents


@dataclass(frozen=True)
class Singularities:
    """The fans of cells at singular ridges. Near one, a field's gradient grows like distance^(exponent - 1).

    `exponents` has a row for each ridge and a column for each field with a flux. It is 0 where prescribed values jump.
    """

    fans: Fans
    balances: Balances
    exponents: Floats

    def least_exponents(self, jets: list[JetVariable]) -> Floats:
        """For each ridge, the least exponent that shows in these jet variables, or 1."""
        return self.exponents[:, _showing(self.balances, jets)].min(axis=1, initial=1.0)


def _showing(balances: Balances, jets: list[JetVariable]) -> list[bool]:
    """For each field with a flux, whether its singularities show in these jet variables: in a slope, or a pressure."""
    sloping = {jet.field for jet in jets if set(jet.derivative) & set(balances.statement.space)}
    pressed = [part for jet in jets if jet.field in balances.pressures for part in balances.constraints]
    sloping |= {jet.field for part in pressed for jet in jet_variables(part)}
    return [name in sloping for name in balances.fields]


def singularities_of(evaluator: MeshEvaluator, jets: list[JetVariable]) -> Singularities | None:
    """The ridges of the evaluator's mesh at which a gradient is unbounded, with their exponents.

    None if there are none, or if none could show in these jet variables.
    """
    balances = balances_of(evaluator.statement)
    if balances is None or evaluator.mesh.dimension == 1 or not any(_showing(balances, jets)):
        return None
    return evaluator.remembered("singularities", lambda: wedges_of(evaluator, balances).singularities())


def wedges_of(evaluator: MeshEvaluator, balances: Balances) -> "Wedges":
    """The wedges of the evaluator's mesh, which are kept for the next reading."""
    return evaluator.remembered("wedges", lambda: Wedges(evaluator, balances))


class Wedges:
    """The wedges at all the ridges that touch a wall, with the conditions on their facets.

    Arrays have a row for each cell at each ridge. Their next axis, the side, is for that cell's two facets there.
    """

    def __init__(self, evaluator: MeshEvaluator, balances: Balances) -> None:
        """Finds the walls, the fans of cells at their ridges, and the outward normals of those cells' facets."""
        self._evaluator = evaluator
        self._balances = balances
        self.conditions = conditions_on_facets(evaluator)
        mesh = evaluator.mesh
        ahead = mesh.opposite[mesh.facets]
        behind = mesh.subdomains[mesh.facets // FACETS_PER_CELL]
        self._walls = mesh.facets[(ahead < 0) | (behind != mesh.subdomains[ahead // FACETS_PER_CELL])]
        contacts = [facets for residual, facets in self.conditions if holds_jump(residual)]
        contact = np.concatenate([np.empty(0, np.intp), *contacts])
        self._is_joined = mesh.opposite >= 0  # for each facet, whether the fields are continuous across it
        self._is_joined[np.concatenate([contact, mesh.opposite[contact]])] = False
        around = Fans.around(mesh, self._walls)
        is_false = self._are_false(around)
        self.fans = around[np.flatnonzero(~is_false)]
        self.false_ridges = around[np.flatnonzero(is_false)]
        self._sides = [self.fans.on_facet(side) for side in (0, 1)]
        self._normals = np.stack([side.normals for side in self._sides], axis=1)
        self._is_wall = np.isin(self.fans.facets, self._walls)

    def singularities(self) -> Singularities | None:
        """The ridges with an exponent below 1, or None."""
        fans = self.fans
        if not len(fans):
            return None
        exponents = np.minimum(self._exponents, 1.0)
        is_singular = exponents.min(axis=1) < 1
        if not is_singular.any():
            return None
        chosen = fans[np.flatnonzero(is_singular[fans.ridges])]
        return Singularities(chosen, self._balances, exponents[is_singular])

    @property
    def least_exponents(self) -> Floats:
        """For each ridge, the least exponent of any field, up to 2. It is infinite where a wall runs straight on."""
        return np.asarray(self._exponents.min(axis=1))

    @cached_property
    def _exponents(self) -> Floats:
        """The same for each field, as (ridges, fields). Each distinct wedge is solved once."""
        fans = self.fans
        rows, defects = self._prescribed()
        stiffness = self._stiffness()
        starts = np.flatnonzero(np.diff(fans.ridges, prepend=-1))
        exponents = np.full((len(starts), len(self._balances.fields)), np.inf)
        known: dict[bytes, Floats] = {}
        for ridge in np.flatnonzero(~self._is_plain(rows, defects)):
            fan = np.arange(starts[ridge], np.searchsorted(fans.ridges, ridge, side="right"))
            sectors, walls = self._sectors(fan, stiffness)
            constraints = [_independent(rows[wall]) for wall in walls]
            key = _signature(sectors, constraints)
            if key not in known:
                known[key] = least_exponents(sectors, constraints, below=2.0)
            exponents[ridge] = np.where(
                _data_jump([rows[w] for w in walls], [defects[w] for w in walls]), 0, known[key]
            )
        return exponents

    def _are_false(self, fans: Fans) -> Mask:
        """The rows of the ridges on an axis or on a periodic face, where the mesh ends and the body does not."""
        statement = self._evaluator.statement
        boundary = boundary_of(fans.mesh)
        periodic = boundary.numbers[on_faces(self._evaluator.materials, boundary, statement.periodic)]
        is_false = np.isin(fans.facets, periodic).any(axis=1)
        if statement.system != "cartesian" and "r" in statement.space:
            is_false |= fans.middles.positions[:, statement.space.index("r")] <= NEARNESS * statement.length("r")
        return np.isin(fans.ridges, fans.ridges[is_false])

    def _prescribed(self) -> tuple[Floats, Floats]:
        """The Dirichlet conditions on each facet, linearised: `rows` of unit length, and the `defects` by which they
        are missed.

        Rows are (cells at ridges, sides, conditions, fields), and zero where a condition does not hold. Defects lack
        the last axis.

        Each field is counted in units of its range. The misses are both taken from one cell's values, so that they
        differ only if the data do.
        """
        balances = self._balances
        values = [JetVariable(name).symbol for name in balances.fields]
        on_values = [pair for pair in self.conditions if not balances.holds_fluxes(pair[0]) and not holds_jump(pair[0])]
        rows = np.zeros((len(self.fans), 2, len(on_values), len(values)))
        defects = np.zeros(rows.shape[:3])
        here = array_of(self._evaluator, values, self.fans.middles)
        departures = here - here[np.searchsorted(self.fans.ridges, self.fans.ridges)]
        for number, (residual, facets) in enumerate(on_values):
            for side, rule in enumerate(self._sides):
                found = array_of(self._evaluator, [residual, *(partial(residual, value) for value in values)], rule)
                lengths = np.linalg.norm(found[:, 1:], axis=1)
                factors = np.isin(rule.facets, facets) / np.where(lengths > 0, lengths, np.inf)
                rows[:, side, number] = found[:, 1:] * factors[:, None]
                defects[:, side, number] = (found[:, 0] - (found[:, 1:] * departures).sum(axis=1)) * factors
        ranges = np.ptp(array_of(self._evaluator, values, self.fans.mesh.nodes(1)), axis=0)
        units = np.abs(rows) @ ranges
        return rows, defects / np.where(units > 0, units, np.inf)

    def _is_plain(self, rows: Floats, defects: Floats) -> Mask:
        """Flags the ridges at which one wall runs straight on with the same values prescribed, as most do.

        They cannot be singular, so no wedge need be solved for them.
        """
        fans = self.fans
        owners = np.repeat(fans.ridges, 2)[self._is_wall.ravel()]
        normals = self._normals[self._is_wall]
        first = np.searchsorted(owners, owners)
        facets = fans.facets[self._is_wall]
        cosines = (normals * normals[first]).sum(axis=1)
        is_bent = np.abs(cosines) < np.cos(STRAIGHT)
        if (slight := np.flatnonzero(is_bent & (np.abs(cosines) > np.cos(_CREASE)))).size:
            places = np.repeat(fans.middles.positions, 2, axis=0)[self._is_wall.ravel()][slight]
            pairs = np.column_stack([facets[slight], facets[first[slight]]])
            is_bent[slight] = ~are_creases(self._evaluator.materials, pairs, places)
        is_outer = fans.mesh.opposite[facets] < 0
        is_slit = is_outer & (cosines < 0)
        own_rows = rows[self._is_wall]
        own_defects = defects[self._is_wall]
        differs = np.abs(own_rows - own_rows[first]).max(axis=(1, 2), initial=0.0) > _DISTINCT
        differs |= np.abs(own_defects - own_defects[first]).max(axis=1, initial=0.0) > _DATA_JUMP
        is_mixed = is_outer != is_outer[first]
        return np.bincount(owners, is_bent | is_slit | differs | is_mixed) == 0

    def _stiffness(self) -> Floats:
        """The derivative of component a of field i's flux by field j's slope along axis b, as (rows, i, a, j, b).

        A pressure is replaced by a penalty on its constraint, `_INCOMPRESSIBLE` times as stiff as the material.
        """
        balances = self._balances
        points = self.fans.middles

        def of_fluxes(partials: Callable[[Expr], object]) -> Floats:
            return array_of(self._evaluator, [[partials(part) for part in flux] for flux in balances.fluxes], points)

        stiffness = of_fluxes(balances.by_gradients)
        for number, constraint in enumerate(balances.constraints):
            pushes = of_fluxes(balances.by_pressures)[..., number]
            penalty = np.einsum(
                "nia,njb->niajb", pushes, array_of(self._evaluator, balances.by_gradients(constraint), points)
            )
            own, added = (np.einsum("niaia->ni", part) for part in (stiffness, penalty))
            ratio = (own * added).sum(axis=1) / ((added**2).sum(axis=1) + np.finfo(float).tiny)
            stiffness = stiffness + _INCOMPRESSIBLE * ratio[:, None, None, None, None] * penalty
        return stiffness

    def _sectors(self, fan: Indices, stiffness: Floats) -> tuple[list[Sector], list[tuple[int, int]]]:
        """The sectors around one ridge, whose rows are `fan`, and for each ray the (row, side) of a facet on it."""
        mesh = self.fans.mesh
        facets = self.fans.facets
        normals = self._normals[fan[0]]
        across = normals[1] - (normals[1] @ normals[0]) * normals[0]
        plane = np.array([normals[0], across / np.linalg.norm(across)])
        seen_at = {int(facets[row, side]): (int(row), side) for row in fan for side in (0, 1)}
        rays: dict[int, int] = {}
        walls: list[tuple[int, int]] = []

        def ray(facet: int) -> int:
            """The number of the facet's ray. The two sides of a facet share one if the fields are
            continuous across it.
            """
            shared = min(facet, int(mesh.opposite[facet])) if self._is_joined[facet] else facet
            if shared not in rays:
                rays[shared] = len(walls)
                walls.append(seen_at[facet])
            return rays[shared]

        sectors = []
        for facet, (row, side) in seen_at.items():
            outward, other = self._normals[row, [side, 1 - side]] @ plane.T
            # Each sector is walked anticlockwise, from the wall whose outward normal points clockwise.
            if not self._is_wall[row, side] or outward[0] * other[1] - outward[1] * other[0] > 0:
                continue
            start = np.arctan2(outward[1], outward[0]) + np.pi / 2
            opening, last = self._walk(row, side, seen_at)
            in_plane = np.einsum("iajb,ca,db->icjd", stiffness[row], plane, plane)
            sectors.append(Sector((start, start + opening), (ray(facet), ray(last)), in_plane))
        return sectors, walls

    def _walk(self, row: int, side: int, seen_at: dict[int, tuple[int, int]]) -> tuple[float, int]:
        """The angle from a wall through the cells to the next wall, and that one's facet.

        `seen_at` gives the (row, side) of each facet of the fan.
        """
        opening = 0.0
        while True:
            opening += np.pi - np.arccos(np.clip(self._normals[row, 0] @ self._normals[row, 1], -1, 1))
            facet = int(self.fans.facets[row, 1 - side])
            following = int(self.fans.mesh.opposite[facet])
            if self._is_wall[row, 1 - side] or following not in seen_at:
                return opening, facet
            row, side = seen_at[following]


def _independent(rows: Floats) -> Floats:
    """Orthonormal rows with the same span."""
    _, sizes, directions = np.linalg.svd(np.vstack([rows, np.zeros(rows.shape[1])]), full_matrices=False)
    return directions[sizes > _DISTINCT]


def _data_jump(rows: list[Floats], defects: list[Floats]) -> Mask:
    """For each field, whether the values prescribed on the walls at a ridge disagree. Each list has a wall's array.

    `rows` and `defects` are the walls' Dirichlet conditions, as `_prescribed` gives them. They disagree if no one
    change of the fields' values meets them all.
    """
    matrix = np.concatenate(rows)
    right = np.concatenate(defects)
    if not len(right):
        return np.zeros(matrix.shape[1], bool)
    unmet = right - matrix @ np.linalg.lstsq(matrix, right, rcond=_DISTINCT)[0]
    return np.abs(unmet) @ np.abs(matrix) > _DATA_JUMP


def _signature(sectors: list[Sector], constraints: list[Floats]) -> bytes:
    """A cache key that is equal for wedges that are alike, as all along a straight edge."""
    scale = np.abs(sectors[0].stiffness).max() + np.finfo(float).tiny
    numbers = [np.r_[own.angles, own.rays, own.stiffness.ravel() / scale * _INCOMPRESSIBLE] for own in sectors]
    numbers += [(rows.T @ rows).ravel() for rows in constraints]
    return (np.concatenate(numbers).round(_DIGITS) + 0.0).tobytes()

"""Grids on which to look at a solution, and its fields sampled on them.

A hole is a part of the box outside the domain. A field's breaks are the edges of its cells along a coordinate, which
crowd at fronts.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from sympy import Expr

from pdsl.compiler.evaluation import defined, evaluate
from pdsl.compiler.integrals import has_holes, moving_levels, nesting
from pdsl.compiler.on_meshes.corrections import BY_EQUATIONS
from pdsl.compiler.on_meshes.values import finest_field
from pdsl.compiler.removable import ZeroTest
from pdsl.fields.base import Field, Floats
from pdsl.language.errors import ProblemError
from pdsl.language.frame import ANGLES
from pdsl.language.statement import NEARNESS, Statement
from pdsl.language.symbols import JetVariable
from pdsl.numerics.mesh.mesh import CurvedMesh
from pdsl.results.points import checked_coordinates

Fields = Mapping[str, Field]

_POINTS_A_SIDE = {1: 1001, 2: 201, 3: 51, 4: 21, 5: 11}  # these give round coordinates
_POINTS_IN_ALL = 3e5  # with more coordinates, about as many as five have
_CURVE_EXTRA = 20  # times the even points, which a curve may gain at fronts
_FEWER_PER_INTEGRAL = 4  # times, along each axis
_LEAST_POINTS = 5  # show more than a trend
_FULL_TURN = 2 * np.pi * 1.001  # also where the user has rounded pi
_POINTS_IN_A_CELL = 8  # show the polynomial in a narrow cell
_FINE_AXIS = 100  # points, from which a cell counts as narrow if it has under four; on a coarser axis, under one
_COINCIDENT = 1e-9  # of a coordinate: an extra point this near an even one adds nothing


@dataclass(frozen=True)
class Samples:
    """Named arrays over named axes: each of `variables` is its axes' names and its values."""

    axes: Mapping[str, Floats]
    variables: Mapping[str, tuple[tuple[str, ...], Floats]]
    attributes: Mapping[str, str | float]
    units: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def attributes_of(self, name: str) -> dict[str, str]:
        """The NetCDF attributes of an axis or a variable."""
        return {"units": self.units[name]} if name in self.units else {}


def mesh_of(statement: Statement, fields: Fields) -> CurvedMesh | None:
    """The mesh of the fields, or else that of the problem's file, if there is either."""
    if field := finest_field(fields):
        return field.mesh
    return None if statement.mesh is None else statement.mesh.mesh


def read_values(
    statement: Statement,
    expression: Expr,
    fields: Fields,
    points: Mapping[str, ArrayLike],
    coarse: bool = False,
    may_be_zero: ZeroTest | None = None,
) -> Floats:
    """The expression's values at the points, by the careful and corrected evaluation that a user's numbers get.

    `coarse` takes integrals by a cheaper rule, whose difference estimates their error. `may_be_zero` is as for
    `evaluate`.
    """
    return evaluate(
        statement, expression, fields, points, coarse, careful=True, corrections=BY_EQUATIONS, may_be_zero=may_be_zero
    )


def masked_values(
    statement: Statement,
    expression: Expr,
    fields: Fields,
    points: Mapping[str, ArrayLike],
    may_be_zero: ZeroTest | None = None,
) -> Floats:
    """The expression's values, and NaN in holes and beyond a bound that moves."""
    values = read_values(statement, expression, fields, points, may_be_zero=may_be_zero)
    for level in moving_levels(statement, expression):
        slack = NEARNESS * max(map(statement.length, statement.moving))
        values = np.where(evaluate(statement, level, fields, points) >= -slack, values, np.nan)
    return np.where(defined(statement, expression, points), values, np.nan) if has_holes(statement) else values


def open_mesh(axes: Mapping[str, Floats]) -> dict[str, Floats]:
    """Each axis along a dimension of its own, so that together they broadcast to a grid."""
    return dict(zip(axes, np.ix_(*axes.values())))


def breaks_along(statement: Statement, fields: Fields, name: str) -> Floats:
    """The ends of the interval, and the breaks of all fields within it."""
    found = [field.breaks(name) for field in fields.values() if name in field.coordinates]
    return np.unique(np.clip(np.concatenate([statement.domain[name], *found]), *statement.domain[name]))


def cell_widths(statement: Statement, fields: Fields, name: str, points: Mapping[str, Floats]) -> Floats:
    """The width along a coordinate of the cell that each point lies in."""
    field = finest_field(fields)
    if field and name in field.space and set(field.space) <= set(points):
        positions = np.stack(np.broadcast_arrays(*(points[own] for own in field.space)), axis=-1)
        cells = field.mesh.locate(positions.reshape(-1, len(field.space))).cells
        lower, upper = field.mesh.cell_bounds
        return (upper - lower)[cells, field.space.index(name)].reshape(positions.shape[:-1])
    breaks = breaks_along(statement, fields, name)
    return np.diff(breaks)[np.clip(breaks.searchsorted(points[name]), 1, len(breaks) - 1) - 1]


def axes_for(
    statement: Statement, fields: Fields, names: Sequence[str], expression: Expr | None = None, fineness: int = 1
) -> dict[str, Floats]:
    """Even axes, with more points where the fields' breaks show fronts. They are coarser for costly integrals.

    There is one for each coordinate in `names`. `expression` is what will be evaluated on them, whose nested integrals
    make each point costly. `fineness` divides the even spacing.
    """
    count = _POINTS_A_SIDE.get(len(names)) or max(2, int(_POINTS_IN_ALL ** (1 / max(len(names), 1))))
    count = (count - 1) * fineness + 1
    extra = _CURVE_EXTRA * count if len(names) == 1 else count if len(names) <= 3 else 0
    if depth := 0 if expression is None else nesting(expression):
        count = extra = min(count, max(_LEAST_POINTS, count // _FEWER_PER_INTEGRAL**depth))
    return {name: _axis(breaks_along(statement, fields, name), count, extra) for name in names}


def chosen_axes(statement: Statement, fields: Fields, given: Mapping[str, ArrayLike]) -> dict[str, Floats]:
    """One axis per coordinate: the user's values where there are any."""
    chosen = {name: np.atleast_1d(values) for name, values in checked_coordinates(statement, given).items()}
    for name, values in chosen.items():
        if values.ndim > 1 or not values.size:
            raise ProblemError(f"{name} must be a number or a flat list of numbers here.")
    varying = [name for name in statement.domain if name not in chosen or len(chosen[name]) > 1]
    axes = axes_for(statement, fields, varying) | chosen
    return {name: axes[name] for name in statement.domain}


def sampled_errors(statement: Statement, fields: Fields, scales: Mapping[str, float]) -> Iterator[float]:
    """The RMS error over its scale of each field that has an `exact`, from the middles of a grid's cells."""
    for name, exact in statement.exact.items():
        edges = axes_for(statement, fields, statement.fields[name])
        middles = open_mesh({own: (axis[1:] + axis[:-1]) / 2 for own, axis in edges.items()})
        errors = masked_values(statement, JetVariable(name).symbol - exact, fields, middles)
        weights = math.prod(np.ix_(*map(np.diff, edges.values()))) * np.isfinite(errors)
        yield float(np.sqrt(np.nansum(weights * errors**2) / np.sum(weights))) / scales[name]


def polar_angle(statement: Statement) -> str | None:
    """The name of the angle, if space has one beside a radius `r`."""
    if "r" not in statement.space or statement.domain["r"][0] < 0:
        return None
    angles = [name for name in ANGLES if name in statement.space]
    return angles[0] if angles and statement.length(angles[0]) <= _FULL_TURN else None


def _axis(breaks: Floats, count: int, most_extra: int) -> Floats:
    """`count` even points, and up to `most_extra` more in the cells that are too narrow for those."""
    even = np.linspace(breaks[0], breaks[-1], count)
    spacing = even[1] - even[0]
    widths = np.diff(breaks)
    narrow = widths < (4 if count > _FINE_AXIS else 1) * spacing
    extra = (
        breaks[:-1][narrow, None] + widths[narrow, None] * np.arange(_POINTS_IN_A_CELL) / _POINTS_IN_A_CELL
    ).ravel()
    if not most_extra or not extra.size:
        return even
    extra = extra[:: -(-len(extra) // most_extra)]
    nearest = even[np.rint((extra - even[0]) / spacing).astype(int)]
    return np.union1d(even, extra[np.abs(extra - nearest) > _COINCIDENT * np.abs(nearest)])

"""Where an expression of a finite-element solution is unbounded, and the plain statement of that.

The geometry and the conditions say which corners can be singular. The solution says whether this load excites them.

A ridge is a corner in a plane or an edge in space, and its fan is the cells that meet there. The companion is the
second approximation that the solution was checked against. A jet variable is a field or one of its derivatives.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.evaluation import evaluate, mesh_evaluator
from pdsl.compiler.integrals import local_jet_variables
from pdsl.compiler.on_meshes.corners import singularities_of
from pdsl.compiler.on_meshes.values import finest_field
from pdsl.fields.base import Floats
from pdsl.language.printing import place_text
from pdsl.language.statement import NEARNESS
from pdsl.language.symbols import JetVariable, jet_variables
from pdsl.numerics.mesh.location import Mask
from pdsl.numerics.mesh.quadrature import Elements, cell_rule
from pdsl.numerics.mesh.reference import Indices
from pdsl.results.data import SolutionData
from pdsl.results.vectors import displacement_of

# On a singularity r^-a, the cells that meet there, and the two approximations, differ by about a times the value.
_EXCITED = 0.1  # of that: with less, the singular part is absent, or too weak to show on this mesh
_FAINT = 1e-3  # of the largest value: what is smaller at a corner may be all error
_EDGE_POINTS = 17  # of the polygon that stands for a curved edge


@dataclass(frozen=True)
class SingularCorners:
    """An entry for each corner or piece of an edge. `polygons` runs along it, and `places` is its middle.

    The expression grows there like distance^(exponent - 1). `greatest` is its largest computed value, and it
    `rises` if it grows upwards from some direction. Points within `nearness` of each other are one.
    """

    space: tuple[str, ...]
    places: Floats
    polygons: Floats
    exponents: Floats
    greatest: Floats
    rises: Mask
    nearness: float
    cells: Indices  # all that meet any of them

    def __len__(self) -> int:
        return len(self.places)

    def place(self, number: int) -> dict[str, float]:
        return dict(zip(self.space, self.places[number].tolist()))

    def holding(self, points: Floats) -> Mask:
        """For each point, given in rows, and each corner, whether the point is on it."""
        result = np.zeros((len(points), len(self)), bool)
        for number, polygon in enumerate(self.polygons):
            sides = np.diff(polygon, axis=0)
            # The true edge leaves each side by about an eighth of the second difference. This allows twice that.
            bow = np.linalg.norm(np.diff(sides, axis=0), axis=1).max() / 4
            reach = self.nearness + bow
            near = np.flatnonzero(
                ((polygon.min(axis=0) - reach <= points) & (points <= polygon.max(axis=0) + reach)).all(1)
            )
            offsets = points[near, None] - polygon[:-1]
            shares = np.clip((offsets * sides).sum(axis=2) / ((sides**2).sum(axis=1) + np.finfo(float).tiny), 0, 1)
            result[near, number] = np.linalg.norm(offsets - shares[..., None] * sides, axis=2).min(axis=1) <= reach
        return result

    def highest(self, fixed: Mapping[str, float]) -> int | None:
        """Of the corners that rise and meet `fixed`, the number of that with the greatest value, or None."""
        chosen = self.rises.copy()
        for axis, name in enumerate(self.space):
            if name in fixed:
                along = self.polygons[..., axis]
                chosen &= (along.min(axis=1) - self.nearness <= fixed[name]) & (
                    fixed[name] <= along.max(axis=1) + self.nearness
                )
        return int(np.where(chosen, self.greatest, -np.inf).argmax()) if chosen.any() else None

    def statement(self, number: int, subject: str) -> str:
        """What a user should know of one of them."""
        exponent = self.exponents[number]
        cause = "where prescribed values jump" if exponent == 0 else "at a corner of the shape, a support or a material"
        return (
            f"{subject} is singular there, {cause}: it grows like "
            f"distance^{exponent - 1:.2g} without bound, and no finer mesh gives a value. Read it some way off, "
            "or model the fillet or the transition that the real part has."
        )


def singular_corners(solution: SolutionData, expression: Expr, fixed: Mapping[str, float]) -> SingularCorners | None:
    """The corners and edges at which the expression is unbounded, or None if there are none.

    One counts if theory gives it an exponent below 1, and the values from its cells and from the companion disagree as
    a singularity would make them. A coordinate other than space that is not `fixed` is taken at its end.
    """
    statement = solution.statement
    jets = [jet for jet in local_jet_variables(expression) if not set(dict(jet.at)) & set(statement.space)]
    if finest_field(solution.fields) is None or solution.companion is None or not jets:
        return None
    others = {name: np.asarray(fixed.get(name, ends[1])) for name, ends in statement.domain.items()}
    others = {name: value for name, value in others.items() if name not in statement.space}
    evaluator = mesh_evaluator(statement, solution.fields, others)
    if (found := singularities_of(evaluator, jets)) is None:
        return None
    fans = found.fans
    exponents = found.least_exponents(jets)
    first = np.flatnonzero(np.diff(fans.ridges, prepend=-1))
    places = fans.middles.positions[first]
    values = evaluator.values((expression,), fans.middles)[0]
    theirs = evaluate(statement, expression, solution.companion, others | dict(zip(statement.space, places.T)))
    extremes = np.column_stack([np.fmin.reduceat(values, first), np.fmax.reduceat(values, first)])
    discord = np.fmax(extremes[:, 1], theirs) - np.fmin(extremes[:, 0], theirs)
    sizes = np.abs(extremes).max(axis=1)
    largest = np.nanmax(np.abs(evaluator.values((expression,), cell_rule(evaluator.mesh, 0))), initial=0.0)
    shows = (exponents < 1) & (discord > _EXCITED * (1 - exponents) * sizes) & (sizes > _FAINT * largest)
    if not shows.any():
        return None
    centres = np.full(fans.middles.positions.shape, 1 / 3)
    ends = fans[first[shows]]
    polygons = np.stack([ends.along(share).positions for share in np.linspace(0, 1, _EDGE_POINTS)], axis=1)
    within = evaluator.values((expression,), Elements(fans.mesh, fans.cells).at(np.arange(len(fans)), centres).points)[
        0
    ]
    rises = np.logical_or.reduceat((values > np.abs(within)) & (values > _EXCITED * sizes[fans.ridges]), first)
    nearness = NEARNESS * max(map(statement.length, statement.space))
    return SingularCorners(
        statement.space,
        places[shows],
        polygons,
        exponents[shows],
        extremes[shows, 1],
        rises[shows],
        nearness,
        fans.cells[shows[fans.ridges]],
    )


def singular_at(
    solution: SolutionData, expression: Expr, points: Mapping[str, Floats]
) -> tuple[SingularCorners, Mask] | None:
    """The singular corners, and for each point, in the shape to which they broadcast, which of them it lies on."""
    statement = solution.statement
    if not set(statement.space) <= set(points):
        return None
    typical = {name: float(np.median(values)) for name, values in points.items() if values.size}
    if (corners := singular_corners(solution, expression, typical)) is None:
        return None
    shape = np.broadcast_shapes(*(values.shape for values in points.values()))
    positions = np.column_stack([np.broadcast_to(points[name], shape).ravel() for name in statement.space])
    return corners, corners.holding(positions).reshape(*shape, -1)


def summary_of_singularities(solution: SolutionData) -> str:
    """One line on where gradients are unbounded, or nothing."""
    statement = solution.statement
    if finest_field(solution.fields) is None:
        return ""
    of_space = [name for name, coordinates in statement.fields.items() if set(statement.space) <= set(coordinates)]
    solid = displacement_of(statement)
    groups = [[jet_variables(part)[0].field for part in solid.components]] if solid else []
    groups += [[name] for name in of_space if not any(name in group for group in groups)]
    for names in groups:
        slopes = [JetVariable(name, (along,)).symbol for name in names for along in statement.space]
        corners = singular_corners(solution, sympy.sqrt(sympy.Add(*(slope**2 for slope in slopes))), {})
        if corners:
            worst = int(corners.greatest.argmax())
            subject = "the stress" if solid and names is groups[0] else f"the gradient of {names[0]}"
            elsewhere = ", and elsewhere" if len(corners) > 1 else ""
            return f"{subject} has no finite peak: it is unbounded at {place_text(corners.place(worst))}{elsewhere}"
    return ""

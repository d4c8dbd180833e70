"""The values of expressions of mesh fields, at given coordinates or at known points of the mesh.

A facet is a side of a cell, and a rule is a set of quadrature points. A jet variable is a field or one of its
derivatives, taken as a plain symbol. On an interface it is `outer` if it is taken on the far side. A reading is a
quantity that a user asks of a solution, such as an integral.
"""

import weakref
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, TypeVar

import numpy as np
from sympy import Expr

from pdsl.compiler.integrals import inputs_of
from pdsl.compiler.on_meshes.materials import Materials, materials_of
from pdsl.compiler.on_meshes.strains import strain_shift
from pdsl.compiler.point_arrays import Points
from pdsl.fields.base import Field, Floats
from pdsl.fields.mesh import MeshField
from pdsl.kernel.evaluator import Kernel
from pdsl.language.statement import Statement
from pdsl.language.symbols import JetVariable, normal
from pdsl.numerics.mesh.mesh import CurvedMesh, MeshPoints
from pdsl.numerics.mesh.quadrature import CellRule, FacetRule

Answer = TypeVar("Answer")

_MOST_ANSWERS = 32  # those of one reading, from both approximations
_ANSWERS: dict[Hashable, Any] = {}


def finest_field(fields: Mapping[str, Field]) -> MeshField | None:
    """The mesh field of the highest order, or None if there is no mesh field."""
    on_meshes = [field for field in fields.values() if isinstance(field, MeshField)]
    return max(on_meshes, key=lambda field: field.order, default=None)


def sample_mesh_field(statement: Statement, field: MeshField, derivative: tuple[str, ...], places: Points) -> Floats:
    """A derivative of a mesh field, at coordinates and times that broadcast, in their common shape.

    Where they form a product of positions and times, each position is searched for in the mesh only once.
    """
    columns = np.broadcast_arrays(*(places[name] for name in field.space))
    materials = materials_of(statement, field.mesh)
    if not field.time:
        located = materials.locate(np.column_stack([column.ravel() for column in columns]))
        return field.on(located, derivative).reshape(columns[0].shape)
    times = places[field.time[0]]
    shape = np.broadcast_shapes(times.shape, columns[0].shape)
    if times.size > 1 and times.size * columns[0].size == np.prod(shape):
        located = materials.locate(np.column_stack([column.ravel() for column in columns]))
        rows = np.arange(times.size).reshape(times.shape)
        return field.history(located, derivative, times.ravel())[
            rows, np.arange(len(located)).reshape(columns[0].shape)
        ]
    located = materials.locate(np.column_stack([np.broadcast_to(column, shape).ravel() for column in columns]))
    return field.on(located, derivative, np.broadcast_to(times, shape)).reshape(shape)


@dataclass(frozen=True)
class MeshEvaluator:
    """Evaluates at points whose cells are known, so that no search is needed and no side of an interface is in doubt.

    `fixed` has the coordinates other than space: one number each, or one for each point. `elsewhere` evaluates, by
    coordinates, what the cell cannot tell: integrals, and fields that are taken at other places.
    """

    statement: Statement
    fields: Mapping[str, Field]
    mesh: CurvedMesh
    fixed: Mapping[str, Floats]
    elsewhere: Callable[[Expr, Points], Floats]
    shifts_strains: bool = True  # those of a nearly incompressible solid; False while the shift itself is read

    @cached_property
    def materials(self) -> Materials:
        return materials_of(self.statement, self.mesh)

    def remembered(self, question: Hashable, answer: Callable[[], Answer]) -> Answer:
        """The result of `answer`, cached under `question` for these fields and fixed coordinates.

        A reading and its error ask the same several times. The fields are not kept alive.
        """
        fixed = tuple((name, values.shape, values.tobytes()) for name, values in sorted(self.fixed.items()))
        key = (question, self.statement, fixed, *map(weakref.ref, self.fields.values()))
        if key not in _ANSWERS:
            _ANSWERS[key] = answer()
            for old in list(_ANSWERS)[:-_MOST_ANSWERS]:
                del _ANSWERS[old]
        return _ANSWERS[key]

    def values(self, expressions: tuple[Expr, ...], where: MeshPoints | CellRule, settle: bool = True) -> Floats:
        """The expressions as (expressions, points). On a facet rule they may hold normals and outer jet variables.

        With `settle`, a coefficient is that of the point's cell, on whichever side of the true interface the point is.
        """
        points = where if isinstance(where, MeshPoints) else where.points
        labels = self.mesh.subdomains[points.cells]
        versions: dict[tuple[Expr, ...], list[int]] = {}
        for label in self.materials.labels.tolist():
            version = tuple(self.materials.settled(part, label) for part in expressions) if settle else expressions
            versions.setdefault(version, []).append(label)
        result = np.full((len(expressions), len(points)), np.nan)
        known: dict[Expr, Floats] = {}
        for version, own_labels in versions.items():
            chosen = slice(None) if len(versions) == 1 else np.isin(labels, own_labels)
            kernel, inputs = lowered(self.statement, version)
            for item in inputs:
                if item not in known:
                    known[item] = np.broadcast_to(self._input(item, points, where), len(points))
            with np.errstate(all="ignore"):
                for row, values in zip(result, kernel(*(known[item][chosen] for item in inputs))):
                    row[chosen] = values
        return result

    def _input(self, item: Expr, points: MeshPoints, where: MeshPoints | CellRule) -> Floats:
        """One input of an expression at the points: a normal, a field from the points' own cells, or
        else `elsewhere`.
        """
        normals = [normal(name) for name in self.statement.space]
        if item in normals:
            assert isinstance(where, FacetRule)
            return where.normals[:, normals.index(item)]
        jet = JetVariable.of(item) if item.is_Symbol else None
        field = self.fields[jet.field] if jet and not jet.at else None
        if not jet or not isinstance(field, MeshField) or field.mesh is not self.mesh:
            fixed = {name: np.atleast_1d(values) for name, values in self.fixed.items()}
            return self.elsewhere(item, fixed | dict(zip(self.statement.space, points.positions.T)))
        if jet.outer:
            assert isinstance(where, FacetRule)
            points = where.across()
        values = field.on(points, jet.derivative, self.fixed[field.time[0]] if field.time else None)
        shift, sources = strain_shift(self.statement, self.fields, jet) if self.shifts_strains else (0, {})
        if shift != 0:
            values = values + replace(self, fields=sources, shifts_strains=False).values((shift,), points)[0]
        return values


@lru_cache(maxsize=256)
def lowered(statement: Statement, expressions: tuple[Expr, ...]) -> tuple[Kernel, list[Expr]]:
    """The expressions compiled to a function, and the symbols and integrals that it takes."""
    inputs = list(dict.fromkeys(item for part in expressions for item in inputs_of(statement, part)))
    return Kernel(statement, expressions, inputs), inputs

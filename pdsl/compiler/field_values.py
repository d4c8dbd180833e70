"""The values of jet variables from solved fields, and the places between which those fields are smooth.

A jet variable is a field or one of its derivatives, taken as a plain symbol. Its `at` takes some coordinates at a
number, or at the variable of an integral. A field's breaks are the edges of its cells.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from sympy import Expr

from pdsl.compiler.on_meshes.strains import strain_shift
from pdsl.compiler.on_meshes.values import lowered, sample_mesh_field
from pdsl.compiler.point_arrays import Points, in_chunks, shape_of
from pdsl.fields.base import Field, Floats
from pdsl.fields.mesh import MeshField
from pdsl.language.statement import Statement
from pdsl.language.symbols import JetVariable, jet_variables

_MOST_SCATTERED = 50_000  # points at once: each has weights of its own
_NETWORK_CELLS = 32  # along each coordinate: a network has few breaks, if any


def jet_values(statement: Statement, fields: Mapping[str, Field], jet: JetVariable, points: Points) -> Floats:
    """A jet variable's values at the points, or wherever its `at` puts some of the coordinates."""
    field = fields[jet.field]
    places = {name: dict(jet.at).get(name, name) for name in field.coordinates}
    arrays = {name: points[at] if isinstance(at, str) else np.array(float(at)) for name, at in places.items()}
    values = _plain_values(statement, field, jet.derivative, arrays)
    shift, sources = strain_shift(statement, fields, jet)
    if shift == 0:
        return values

    def read(item: Expr) -> Floats:
        if not (own := JetVariable.of(item)):
            return arrays[item.name]
        source = sources[own.field]
        return _plain_values(statement, source, own.derivative, {name: arrays[name] for name in source.coordinates})

    kernel, inputs = lowered(statement, (shift,))
    return values + kernel(*map(read, inputs))[0]


def _plain_values(statement: Statement, field: Field, derivative: tuple[str, ...], places: Points) -> Floats:
    """A derivative of a field of any kind, at places that broadcast."""
    if isinstance(field, MeshField):
        return sample_mesh_field(statement, field, derivative, places)
    return _sample(field, derivative, places)


def smooth_between(
    statement: Statement, fields: Mapping[str, Field], expressions: Sequence[Expr], variable: str
) -> Floats:
    """Places along a variable between which the fields in these expressions vary little."""
    found = [breaks_of(fields, expressions, variable)]
    for jet in (jet for part in expressions for jet in jet_variables(part)):
        for name in _along(fields[jet.field], jet, variable):
            count = 1 if fields[jet.field].kind == "grid" else _NETWORK_CELLS
            found.append(np.linspace(*statement.domain[name], count + 1))
    return np.unique(np.concatenate(found))


def breaks_of(fields: Mapping[str, Field], expressions: Sequence[Expr], variable: str) -> Floats:
    """The breaks of the fields in these expressions along a coordinate or a bound variable."""
    found = [
        fields[jet.field].breaks(name)
        for jet in dict.fromkeys(jet for part in expressions for jet in jet_variables(part))
        for name in _along(fields[jet.field], jet, variable)
    ]
    return np.unique(np.concatenate([np.empty(0), *found]))


def _along(field: Field, jet: JetVariable, variable: str) -> list[str]:
    """The coordinates of the jet variable's field that follow this variable."""
    return [name for name in field.coordinates if dict(jet.at).get(name, name) == variable]


def _sample(field: Field, derivative: tuple[str, ...], places: Points) -> Floats:
    """A derivative of the field at places that broadcast, in their common shape.

    If no two coordinates vary along one array axis, they form a grid, which is many times quicker to evaluate on.
    """
    arrays = list(places.values())
    shape = shape_of(places)
    spans = [axis for array in arrays for axis, size in enumerate(array.shape) if size > 1]
    if len(set(spans)) == len(spans):
        values = field.on_grid([array.ravel() for array in arrays], derivative)
        return values.reshape([shape[axis] for axis in spans]).transpose(np.argsort(spans)).reshape(shape)

    def one_by_one(some: Points) -> Floats:
        return field.at([a.ravel() for a in np.broadcast_arrays(*some.values())], derivative).reshape(shape_of(some))

    return in_chunks(one_by_one, places, _MOST_SCATTERED)

"""Shrinks the record of a long march on a mesh by transform coding, with an error far below the solution's own.

The values in each cell and step are turned to their principal components in space and in time (the Karhunen-Loève
transform), and rounded to whole multiples of a quantum. A smooth field has few components that are not tiny, so most
bytes of those integers are zero. See A. Gersho and R. M. Gray, Vector Quantization and Signal Compression (1992).

A record is one stored field: its settings and its named arrays. A block holds the mesh's cells of one shape.
"""

import math
import zlib
from dataclasses import replace
from typing import Any

import numpy as np

from pdsl.fields.base import Field, Floats, Record
from pdsl.fields.mesh import MeshField

LARGEST_EXACT = 16_000_000  # bytes of a field's values: fewer are stored to the last bit
_OF_TOL = 1e-3  # the error that is allowed, as a share of tol
_MANTISSA = 52  # bits: a finer quantum would store only rounding
_SAMPLED_STEPS = 16  # from which the principal components are found
_LEVEL = 1  # of zlib: higher ones take several times as long, and save a tenth
_MOST_VALUES_PER_BYTE = 200  # a stream of zeros unpacks to no more: beyond it, a file only claims a size


def record_of(field: Field, tol: float) -> Record:
    """The field's record, whose values are compressed if it is a long march on a mesh."""
    record = field.saved()
    if not isinstance(field, MeshField) or not field.time or field.values.nbytes <= LARGEST_EXACT:
        return record
    steps = field.time[1]
    by_step = field.values.reshape(steps.cells, len(steps.nodes), -1)
    if not np.isfinite(ranges := np.ptp(by_step, axis=(1, 2))).all():
        return record
    lower, upper = field.mesh.cell_bounds
    extent = upper.max(axis=0) - lower.min(axis=0)
    arrays: dict[str, Any] = {key: array for key, array in record.arrays.items() if key != "values"}
    start = 0
    for number, block in enumerate(field.mesh.blocks):
        stop = start + len(block) * len(block.shape.nodes(field.order))
        values = by_step[:, :, start:stop].reshape(*by_step.shape[:2], len(block), -1)
        # Thin cells and short steps get finer quanta, so that slopes and rates are as accurate as values.
        widths = 1 / np.linalg.norm(block.affine_inverse[1] * extent, axis=(1, 2))
        shares = np.fmin(widths, steps.widths[:, None] / steps.widths.sum())
        coded = _encoded(values, _OF_TOL * tol * ranges[:, None] * shares)
        arrays |= {f"{key}/{number}": array for key, array in coded.items()}
        start = stop
    return Record(record.kind, {**record.settings, "compressed_blocks": len(field.mesh.blocks)}, arrays)


def expanded(record: Record) -> Record:
    """A record from `record_of`, as the field's own class reads it."""
    if "compressed_blocks" not in record.settings:
        return record
    blocks = [
        _decoded(*(record.arrays[f"{key}/{number}"] for key in ("in_time", "in_space", "exponents", "integers")))
        for number in range(record.settings["compressed_blocks"])
    ]
    return replace(record, arrays={**record.arrays, "values": np.concatenate(blocks, axis=1)})


def _encoded(values: Floats, quanta: Floats) -> dict[str, Any]:
    """The arrays that `_decoded` takes, for values as (steps, times, cells, nodes) and quanta as (steps, cells)."""
    sampled = values[:: math.ceil(len(values) / _SAMPLED_STEPS)]
    in_time, in_space = (_principal_axes(sampled, axis) for axis in (1, 3))
    exponents = np.empty(quanta.shape, "<i2")
    stream = zlib.compressobj(_LEVEL)
    parts = []
    for step, own in enumerate(values):
        components = np.tensordot(in_time, own @ in_space, (0, 0)).swapaxes(1, 2)
        rounding = np.ldexp(np.abs(components).max(axis=(0, 1)), -_MANTISSA)
        exponents[step] = np.frexp(np.maximum(quanta[step], rounding))[1] - 1
        whole = np.rint(np.ldexp(components, -exponents[step])).astype("<i8", order="C")
        # The sign goes to the lowest bit, and bytes of like significance are put together.
        parts.append(stream.compress(((whole << 1) ^ (whole >> 63)).view(np.uint8).reshape(-1, 8).T.tobytes()))
    integers = np.frombuffer(b"".join([*parts, stream.flush()]), np.uint8)
    return {"in_time": in_time, "in_space": in_space, "exponents": exponents.view(np.uint8), "integers": integers}


def _decoded(in_time: Floats, in_space: Floats, exponents: Any, integers: Any) -> Floats:
    """One block's values, with a row for each node in time."""
    exponents = exponents.view("<i2")
    steps, cells = exponents.shape
    shape = (len(in_time), len(in_space), cells)
    if steps * math.prod(shape) > _MOST_VALUES_PER_BYTE * len(integers):
        raise ValueError("its arrays are larger than it is")
    values = np.empty((steps, len(in_time), cells, len(in_space)))
    stream = zlib.decompressobj()
    try:
        planes = np.frombuffer(stream.decompress(integers, values.nbytes), np.uint8).reshape(steps, 8, -1)
    except zlib.error as error:
        raise ValueError(str(error)) from None
    for step, own in enumerate(planes):
        folded = np.ascontiguousarray(own.T).view("<i8").reshape(shape)
        components = np.ldexp((folded >> 1) ^ -(folded & 1), exponents[step])
        values[step] = np.tensordot(in_time, components.swapaxes(1, 2), 1) @ in_space.T
    return values.reshape(steps * len(in_time), -1)


def _principal_axes(values: Floats, axis: int) -> Floats:
    """Orthonormal columns along which the values' rows on this axis vary ever less."""
    rows = np.moveaxis(values, axis, -1).reshape(-1, values.shape[axis])
    return np.asarray(np.linalg.svd(np.linalg.qr(rows, mode="r"))[2].T)

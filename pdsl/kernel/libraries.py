"""The libraries of the compiled code: each maps the names of its operations to numpy's, torch's or those of intervals.

A table is a pair of arrays, (points, values), which is interpolated linearly. An `Interval` bounds a value on each of
many boxes.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from pdsl.kernel.code_generation import FUNCTIONS, INVERSES
from pdsl.numerics import interval_functions
from pdsl.numerics.intervals import Interval
from pdsl.numerics.multilinear import enclose, interpolate

Array = Any  # a numpy array, a torch tensor, or a number


def _lookup(xp: Any, tables: Sequence[tuple[Array, Array]]) -> Callable[[int, int, Array], Array]:
    """The function that gives a table's linear interpolant, or its slope if `order` is 1. `xp` is numpy or torch."""

    def lookup(index: int, order: int, x: Array) -> Array:
        """Table number `index` at x, or its slope there."""
        # Beyond its span a table is held constant, so that an iteration may stray there and come back.
        points, values = tables[index]
        inside = xp.clip(x, points[0], points[-1])
        piece = xp.clip(xp.searchsorted(points, inside), 1, len(points) - 1)
        slope = (values[piece] - values[piece - 1]) / (points[piece] - points[piece - 1])
        return slope * (x == inside) if order else values[piece - 1] + slope * (inside - points[piece - 1])

    return lookup


def _multilinear(interpolant: Callable[..., Array], tables: Sequence[tuple[Array, Array]]) -> Callable[..., Array]:
    """The function that gives a table of several arguments, by an interpolant of numbers, tensors or intervals."""
    return lambda index, sizes, orders, *positions: interpolant(tables[index][1].reshape(sizes), orders, positions)


def _clip(x: Array, least: float | None, most: float | None) -> Array:
    """As `np.clip`, but several times quicker on small arrays."""
    x = x if least is None else np.maximum(x, least)
    return x if most is None else np.minimum(x, most)


@cache
def _numpy_operations() -> dict[str, Any]:
    """The operations of the code by name, over numpy."""
    from scipy import special

    library = {name: getattr(np, name) for name in FUNCTIONS}
    library |= {name: getattr(np, "arc" + name[1:]) for name in INVERSES}
    library |= {"clip": _clip, "erfcx": special.erfcx}
    return library | {"erf": special.erf, "erfc": special.erfc, "array": np.asarray, "nan": np.nan, "inf": np.inf}


def numpy_library(tables: Sequence[tuple[Array, Array]]) -> dict[str, Any]:
    """The operations over numpy, with interpolation in these tables, each of which is (points, values)."""
    multilinear = _multilinear(partial(interpolate, np), tables)
    return _numpy_operations() | {"lookup": _lookup(np, tables), "multilinear": multilinear}


def interval_library(tables: Sequence[tuple[Array, Array]]) -> dict[str, Any]:
    """The operations of the code by name, over intervals."""
    on_numbers = _lookup(np, tables)

    def lookup(index: int, order: int, x: Array) -> Array:
        if isinstance(x, Interval):
            return interval_functions.interpolated(*tables[index], order, x)
        return on_numbers(index, order, x)

    library = interval_functions.library() | {"lookup": lookup, "multilinear": _multilinear(enclose, tables)}
    return library | {"array": lambda value: value, "nan": np.nan, "inf": np.inf}


def torch_library(tables: Sequence[tuple[Array, Array]], like: Array) -> dict[str, Any]:
    """The operations of the code by name, over tensors on the device and in the precision of `like`."""
    import torch

    def array(value: Array) -> Array:
        return value.contiguous() if torch.is_tensor(value) else like.new_full((), value)

    library = {name: getattr(torch, name) for name in (*FUNCTIONS, *INVERSES, "erf", "erfc", "clip")}
    library["erfcx"] = torch.special.erfcx
    tensors = [(like.new_tensor(points), like.new_tensor(values)) for points, values in tables]
    library["multilinear"] = _multilinear(partial(interpolate, torch), tensors)
    return library | {"array": array, "lookup": _lookup(torch, tensors), "nan": np.nan, "inf": np.inf}

"""Runs traced expressions over flat arrays: as fused C loops, by numpy, or by torch on a device.

A `Loop` assigns to some arrays at each of many places, and reads arrays at that place or a few strides from it. A grid
of any dimension is one flat array, with a stride for each direction. All three back ends run the same straight-line
code, in which equal subexpressions are computed once (value numbering), so they differ only in how their libraries
round functions such as exp.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pdsl.numerics import native
from pdsl.numerics.cores import thread_count
from pdsl.numerics.polynomials import Floats
from pdsl.numerics.tracing import FUNCTIONS, Number, Traced, in_order

Indices = NDArray[np.int64]
Table = tuple[Floats, Floats]  # increasing points, and the values there

_CHUNK = 8192  # places that numpy takes at once, so that its temporary arrays stay in the cache
_PADDING = 24  # entries between arrays, so that the same place in each falls on another cache line
_INFIX = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "greater": ">", "at_least": ">=", "both": "&"}


@dataclass(frozen=True)
class Loop:
    """`stores` are written after all is read. Running the loop returns the largest value of `largest`, or zero.

    A `scattered` loop runs over a list of places, and any other over a range.
    """

    stores: Mapping[str, Number]
    largest: Number = 0.0
    scattered: bool = False


class LoopProgram:
    """Loops by name, as straight-line code that numbers their arrays and scalars and so holds none of their names."""

    def __init__(self, loops: Mapping[str, Loop]) -> None:
        self.arrays: dict[str, int] = {}
        self.scalars: dict[str, int] = {}
        self.listings = {name: self._listing(loop) for name, loop in loops.items()}

    def _listing(self, loop: Loop) -> native.Listing:
        """The loop as a list of distinct operations, each of which names its operands by their number."""
        lines: dict[native.Line, str] = {}
        names: dict[int, str] = {}

        def name_of(value: Number) -> str:
            return names[id(value)] if isinstance(value, Traced) else f"({float(value)!r})"

        for node in in_order([*loop.stores.values(), loop.largest]):
            detail = node.detail
            if node.operation in ("load", "scalar"):
                numbers = self.arrays if node.operation == "load" else self.scalars
                detail = (numbers.setdefault(detail[0], len(numbers)), *detail[1:])
            line = (node.operation, tuple(map(name_of, node.operands)), detail)
            names[id(node)] = lines.setdefault(line, f"v{len(lines)}")
        stores = tuple((self.arrays.setdefault(to, len(self.arrays)), name_of(v)) for to, v in loop.stores.items())
        return native.Listing(tuple(lines), stores, name_of(loop.largest), loop.scattered)

    @cached_property
    def c_source(self) -> str:
        return native.source(list(self.listings.values()), _INFIX)


class LoopArrays:
    """The arrays and scalars of a program for one grid, and the loops bound to them.

    `strides` has an entry for each direction of a `load`. The loops are compiled if `compiled` and a C compiler is at
    hand. On any `device` but the CPU they run by torch.
    """

    def __init__(
        self,
        program: LoopProgram,
        size: int,
        strides: Sequence[int],
        tables: Sequence[Table],
        device: str = "cpu",
        compiled: bool = False,
    ) -> None:
        self.program = program
        self.size = size
        self.is_on_host = device == "cpu"
        self._strides = np.array(strides, np.int64)
        self._scalars = np.zeros(len(program.scalars) + 1)
        self._library = _numpy_library() if self.is_on_host else _torch_library(device)
        memory = self._library["zeros"]((len(program.arrays), size + _PADDING))
        self._arrays = [row[:size] for row in memory]
        self._tables = [tuple(map(self.moved, table)) for table in tables]
        self._native = native.compiled(program.c_source) if compiled and self.is_on_host else None
        if self._native:
            self._addresses = np.array([array.ctypes.data for array in self._arrays], np.uintp)
            self._arguments = native.Arguments(self._addresses, self._scalars, self._strides, self._tables)

    @property
    def back_end(self) -> str:
        return "C" if self._native else "numpy" if self.is_on_host else "torch"

    def moved(self, array: Any) -> Any:
        """A numpy array as one of the back end."""
        return self._library["moved"](array)

    def on_host(self, array: Any) -> Any:
        """An array of the back end as numpy's, which on the CPU is no copy."""
        return array if self.is_on_host else array.cpu().numpy()

    def __getitem__(self, name: str) -> Any:
        """The back end's own array, which later loops change."""
        return self._arrays[self.program.arrays[name]]

    def read(self, name: str) -> Floats:
        return self.on_host(self[name])

    def nonzero(self, name: str, places: range) -> Any:
        """Those of the places at which an array is positive, as an array of the back end."""
        found = (self[name][places.start : places.stop] > 0).nonzero()
        return (found[0] if self.is_on_host else found[:, 0]) + places.start

    def write(self, name: str, values: Floats) -> None:
        """Fills an array, if any loop uses it."""
        if name in self.program.arrays:
            self[name][:] = self.moved(values)

    def set(self, name: str, value: float) -> None:
        """Sets a scalar, if any loop uses it."""
        self._scalars[self.program.scalars.get(name, -1)] = value

    def swap(self, first: str, second: str) -> None:
        """Exchanges two arrays without copying them."""
        i, j = self.program.arrays[first], self.program.arrays[second]
        self._arrays[i], self._arrays[j] = self._arrays[j], self._arrays[i]
        if self._native:
            self._addresses[i], self._addresses[j] = self._addresses[j], self._addresses[i]

    def buffered(self, buffers: Mapping[str, Floats], first: int) -> Callable[[str, range | Indices], native.Runner]:
        """Like `runner`, for compiled loops on one thread, in which short buffers stand in for some arrays.

        A buffer starts at the place `first`, and must reach as far as the loops do. They must use no swapped array.
        """
        assert self._native
        addresses = self._addresses.copy()
        for name, buffer in buffers.items():
            addresses[self.program.arrays[name]] = buffer.ctypes.data - first * buffer.itemsize
        arguments = native.Arguments(addresses, self._scalars, self._strides, self._tables, buffers)
        library, names = self._native, list(self.program.listings)
        return lambda name, places: arguments.runner(library, names.index(name), places, most_threads=1)

    def runner(self, name: str, places: range | Indices) -> native.Runner:
        """The function that runs a loop over these places, and returns its `largest`."""
        listing = self.program.listings[name]
        assert listing.scattered != isinstance(places, range)
        if self._native:
            return self._arguments.runner(self._native, list(self.program.listings).index(name), places, thread_count())
        function = _bound(_python_source(listing), "" if self.is_on_host else self._library["device"])
        strides = self._strides.tolist()
        parts: list[Any] = []
        if isinstance(places, range):
            step = _CHUNK if self.is_on_host else max(len(places), 1)
            parts = [_Span(start, min(start + step, places.stop)) for start in places[::step]]
        elif len(places):
            # numpy is several times quicker on a number than on an array of one entry.
            parts = [int(places[0]) if self.is_on_host and len(places) == 1 else self.moved(places)]
        indexing = _Span.shifted if isinstance(places, range) else lambda part, shift: part + shift

        def run() -> float:
            scalars = self.moved(self._scalars)
            found = [function(self._arrays, scalars, strides, self._tables, indexing, part) for part in parts]
            return max(found, default=0.0)

        return run


@dataclass(frozen=True)
class _Span:
    """Places from `start` up to `stop`."""

    start: int
    stop: int

    def shifted(self, shift: int) -> slice:
        return slice(self.start + shift, self.stop + shift)


@lru_cache(maxsize=256)
def _python_source(listing: native.Listing) -> str:
    """The loop as the text of a function over whole arrays, which serves numpy and torch alike."""
    stored = {value for _, value in listing.stores}
    last_use = {name: index for index, (_, operands, _) in enumerate(listing.lines) for name in operands}
    lines = ["def loop(arrays, scalars, strides, tables, indexing, part):", "here = indexing(part, 0)"]
    for index, (operation, operands, detail) in enumerate(listing.lines):
        if operation == "load":
            array, direction, shift = detail
            text = f"arrays[{array}][{f'indexing(part, {shift} * strides[{direction}])' if shift else 'here'}]"
            text += " + 0.0" * (f"v{index}" in stored)  # a copy, since a store may change what it views
        elif operation == "scalar":
            text = f"scalars[{detail[0]}]"
        elif operation in _INFIX:
            text = f" {_INFIX[operation]} ".join(operands)
        else:
            table = "".join(f"{f'*tables[{item}]' if k == 0 else item}, " for k, item in enumerate(detail))
            text = f"{operation}({table}{', '.join(name if name[0] == 'v' else 'number' + name for name in operands)})"
        lines.append(f"v{index} = {text}")
        spent = {name for name in operands if name[0] == "v" and last_use[name] == index} - stored - {listing.largest}
        lines += [f"del {name}" for name in sorted(spent)]
    lines += [f"arrays[{array}][here] = {value}" for array, value in listing.stores]
    lines.append(f"return {f'largest({listing.largest})' if listing.largest[0] == 'v' else listing.largest}")
    return "\n    ".join(lines)


@lru_cache(maxsize=256)
def _bound(source: str, device: str) -> Callable[..., float]:
    """The function of that text, with numpy's operations, or with torch's if there is a device."""
    # torch imports some of its parts late, through the calling frame. The text itself names no builtin.
    scope = {"__builtins__": {"__import__": __import__}, "inf": np.inf, "nan": np.nan}
    scope |= _torch_library(device) if device else _numpy_library()
    exec(compile(source, "<loop>", "exec"), scope)
    return scope["loop"]  # type: ignore[return-value]


def _table_functions(xp: Any) -> dict[str, Any]:
    """The functions that find a table's interval, and interpolate in it or give its slope. `xp` is numpy or torch."""

    def lookup(points: Any, values: Any, order: int, x: Any, piece: Any) -> Any:
        inside = xp.minimum(xp.maximum(x, points[0]), points[-1])
        slope = (values[piece + 1] - values[piece]) / (points[piece + 1] - points[piece])
        return slope * (x == inside) if order else values[piece] + slope * (inside - points[piece])

    return {"locate": lambda points, values, x: xp.searchsorted(points[1:-1], x), "lookup": lookup}


@cache
def _numpy_library() -> dict[str, Any]:
    from scipy import special

    names = (*FUNCTIONS, "abs", "negative", "maximum", "minimum", "where", "zeros")
    library = {name: getattr(special if name.startswith("erf") else np, name) for name in names}
    return library | {
        **_table_functions(np),
        "number": float,
        "moved": np.ascontiguousarray,
        "largest": lambda values: max(float(values.max()), 0.0),
    }


@cache
def _torch_library(device: str) -> dict[str, Any]:
    import torch

    library = {name: getattr(torch, name) for name in (*FUNCTIONS, "abs", "negative", "maximum", "minimum", "where")}
    return library | {
        "device": device,
        **_table_functions(torch),
        "number": lru_cache(maxsize=1024)(lambda value: torch.tensor(value, dtype=torch.float64, device=device)),
        "zeros": lambda shape: torch.zeros(shape, dtype=torch.float64, device=device),
        "moved": lambda array: torch.tensor(np.ascontiguousarray(array), device=device),
        "largest": lambda values: max(values.max().item(), 0.0),
    }

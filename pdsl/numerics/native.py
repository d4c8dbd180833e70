"""Straight-line loops as C, compiled by the system's compiler and called on several threads.

The text holds only numbered variables, numbers and the names of operations. Products and sums are not contracted or
reordered, so a loop rounds as numpy does. Nothing is kept on disk.
"""

import ctypes
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from pdsl.numerics.cores import side_by_side

Line = tuple[str, tuple[str, ...], tuple[Any, ...]]  # an operation, the names of its operands, and its detail
Runner = Callable[[], float]  # runs a loop, and returns its largest value

_FLAGS = ("-O2", "-shared", "-fPIC", "-fopenmp-simd", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off")
_COMPILE_SECONDS = 120  # a compiler that takes longer is taken to have failed
_PLACES_A_THREAD = 30_000  # fewer take less time than waking a thread does
_PRELUDE = """
#include <math.h>
#include <stdint.h>
#define inf INFINITY
#define nan NAN
#define negative(a) (-(a))
#define abs(a) fabs(a)
#define where(c, a, b) ((c) ? (a) : (b))
#define maximum(a, b) ((a) > (b) ? (a) : (b))
#define minimum(a, b) ((a) < (b) ? (a) : (b))
typedef struct { const double *points, *values; intptr_t count; } table;
typedef struct {
    double **arrays; const double *scalars; const int64_t *strides; const table *tables; const int64_t *places;
    intptr_t start, stop;
} job;
/* The interval that holds x. Neighbouring cells have close values, so the search widens from the last one found. */
static inline int64_t locate(table t, double x, int64_t *last) {
    int64_t low = *last, high = *last + 1;
    for (int64_t step = 1; low > 0 && !(t.points[low] < x); step *= 4) high = low, low = maximum(low - step, 0);
    for (int64_t step = 1; high < t.count - 1 && t.points[high] < x; step *= 4)
        low = high, high = minimum(high + step, t.count - 1);
    for (int64_t left = high - low; left > 1; left -= left / 2) low += t.points[low + left / 2] < x ? left / 2 : 0;
    return *last = low;
}
static inline double lookup(table t, int order, double x, int64_t piece) {
    double inside = minimum(maximum(x, t.points[0]), t.points[t.count - 1]);
    double slope = (t.values[piece + 1] - t.values[piece]) / (t.points[piece + 1] - t.points[piece]);
    return order ? slope * (x == inside) : t.values[piece] + slope * (inside - t.points[piece]);
}
"""
_libraries: dict[str, ctypes.CDLL | None] = {}


@dataclass(frozen=True)
class Listing:
    """One loop. Line k defines the variable `vk`, and `stores` pairs the number of an array with what goes in it."""

    lines: tuple[Line, ...]
    stores: tuple[tuple[int, str], ...]
    largest: str
    scattered: bool


def source(listings: Sequence[Listing], infix: Mapping[str, str]) -> str:
    """A C file with a function `loopk` for each listing. `infix` has the signs of the binary operators."""
    return _PRELUDE + "\n".join(_function(f"loop{k}", listing, infix) for k, listing in enumerate(listings))


def _function(name: str, listing: Listing, infix: Mapping[str, str]) -> str:
    """One loop in C. What does not depend on the place is computed before it."""
    before = [f"double *to{array} = j->arrays[{array}];" for array, _ in listing.stores]
    body = [f"const intptr_t i = {'j->places[k]' if listing.scattered else 'k'};"]
    is_sequential = listing.scattered
    varying: set[str] = set()
    for index, (operation, operands, detail) in enumerate(listing.lines):
        if operation == "load":
            array, direction, shift = detail
            before.append(f"const double *from{index} = j->arrays[{array}] + ({shift}) * j->strides[{direction}];")
            text = f"from{index}[i]"
        elif operation == "scalar":
            text = f"j->scalars[{detail[0]}]"
        elif operation in infix:
            text = f" {infix[operation]} ".join(operands)
        elif operation == "locate":
            before.append(f"int64_t last{index} = 0;")
            text = f"locate(j->tables[{detail[0]}], {operands[0]}, &last{index})"
            is_sequential |= operands[0] in varying
        else:
            table = f"j->tables[{detail[0]}], {detail[1]}, " if operation == "lookup" else ""
            text = f"{operation}({table}{', '.join(operands)})"
        kind = "int64_t" if operation in ("greater", "at_least", "both", "locate") else "double"
        if operation == "load" or varying.intersection(operands):
            varying.add(f"v{index}")
        (body if f"v{index}" in varying else before).append(f"const {kind} v{index} = {text};")
    body += [f"to{array}[i] = {value};" for array, value in listing.stores]
    body.append(f"most = maximum({listing.largest}, most);")
    pragma = "" if is_sequential else "#pragma omp simd reduction(max:most)"
    head = [f"double {name}(const job *j) {{", "double most = 0.0;", "const intptr_t start = j->start, stop = j->stop;"]
    loop = [pragma, "for (intptr_t k = start; k < stop; k++) {", *body, "}"]
    return "\n".join([*head, *before, *loop, "return most;", "}"])


def is_compiled(text: str) -> bool:
    """Whether this process has compiled that text already, so that using it costs nothing."""
    return _libraries.get(text) is not None


def compiled(text: str) -> ctypes.CDLL | None:
    """The loaded library of a C file. None where there is no working compiler, which `CC` may name."""
    if text not in _libraries:
        names = [shlex.split(os.environ["CC"])] if os.environ.get("CC") else [["cc"], ["gcc"], ["clang"]]
        command = next((name for name in names if shutil.which(name[0])), None)
        # Not every compiler knows the processor that it runs on.
        _libraries[text] = (command and (_built([*command, "-march=native"], text) or _built(command, text))) or None
    return _libraries[text]


def _built(command: list[str], text: str) -> ctypes.CDLL | None:
    """The library that this command makes of the text, or None if it fails."""
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            file, library = Path(folder, "loops.c"), Path(folder, "loops.so")
            file.write_text(text)
            arguments = [*command, *_FLAGS, str(file), "-o", str(library), "-lm"]
            subprocess.run(arguments, check=True, capture_output=True, timeout=_COMPILE_SECONDS)
            return ctypes.CDLL(str(library))
    except (OSError, subprocess.SubprocessError):
        return None


class Arguments:
    """What all loops of one grid are called with. It keeps alive the arrays whose addresses they hold."""

    def __init__(self, addresses: Any, scalars: Any, strides: Any, tables: Sequence[Any], buffers: Any = None) -> None:
        rows = [(points.ctypes.data, values.ctypes.data, len(points)) for points, values in tables]
        self._shared = (addresses, scalars, strides, np.array(rows, np.uintp))
        self._buffers = buffers

    def runner(self, library: ctypes.CDLL, number: int, places: Any, most_threads: int) -> Runner:
        """The function that runs a loop over a range or an array of places, on several threads if they are many."""
        function = getattr(library, f"loop{number}")
        function.restype = ctypes.c_double
        listed = np.ascontiguousarray([] if isinstance(places, range) else places, np.int64)
        span = places if isinstance(places, range) else range(len(places))
        threads = max(min(most_threads, len(span) // _PLACES_A_THREAD), 1)
        addresses = [array.ctypes.data for array in (*self._shared, listed)]
        cuts = [span.start + len(span) * part // threads for part in range(threads + 1)]
        first, *others = (partial(function, (ctypes.c_size_t * 7)(*addresses, *ends)) for ends in pairwise(cuts))
        first.kept = (self, listed)  # type: ignore[attr-defined]
        return (lambda: max(side_by_side([first, *others]))) if others else first

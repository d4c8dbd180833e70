"""Keeps numpy's and scipy's BLAS on one thread while pdsl works.

Its threads spin while they wait for each other. In the many small calls of a solve they gain nothing, and beside one
busy core they make it tens of times slower.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import scipy.linalg  # noqa: F401  The controller sees only libraries that are loaded.
from threadpoolctl import ThreadpoolController

from pdsl.numerics.process_setting import ProcessSetting

_BLAS = ThreadpoolController().select(prefix="libscipy_openblas").lib_controllers  # not torch's, whose calls are large


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Meanwhile BLAS has one thread, unless the user has set OPENBLAS_NUM_THREADS. It may be nested, in any threads."""
    with _ONE_THREAD.held():
        yield


def _limit(undo: ExitStack) -> None:
    """Sets the limit, and has `undo` lift it."""
    before = [] if "OPENBLAS_NUM_THREADS" in os.environ else [library.num_threads for library in _BLAS]
    undo.callback(_set_threads, before)
    _set_threads([1] * len(before))


def _set_threads(counts: Sequence[int]) -> None:
    """Sets each BLAS library's number of threads. An empty list changes nothing."""
    for library, count in zip(_BLAS, counts):
        library.set_num_threads(count)
        library.clear_controlling_thread()  # Another thread may be the last.


_ONE_THREAD = ProcessSetting(_limit)

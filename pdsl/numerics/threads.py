"""Keeps numpy's and scipy's BLAS on one thread while pdsl works.

Its threads spin while they wait for each other. In the many small calls of a solve they gain nothing, and beside one
busy core they make it tens of times slower.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from threading import Lock

import scipy.linalg  # noqa: F401  The controller sees only libraries that are loaded.
from threadpoolctl import ThreadpoolController

_BLAS = ThreadpoolController().select(prefix="libscipy_openblas").lib_controllers  # not torch's, whose calls are large

# The limit is the whole process's, so the first of several solves sets it and the last one lifts it.
_lock = Lock()
_users = 0
_before: list[int] = []


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Meanwhile BLAS has one thread, unless the user has set OPENBLAS_NUM_THREADS. It may be nested, in any threads."""
    global _users, _before
    with _lock:
        if not _users:
            _before = [] if "OPENBLAS_NUM_THREADS" in os.environ else [library.num_threads for library in _BLAS]
            _set_threads([1] * len(_before))
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _set_threads(_before)


def _set_threads(counts: Sequence[int]) -> None:
    """Sets each BLAS library's number of threads. An empty list changes nothing."""
    for library, count in zip(_BLAS, counts):
        library.set_num_threads(count)
        library.clear_controlling_thread()  # Another thread may be the last.

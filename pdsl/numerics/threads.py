"""Keeps numpy's and scipy's BLAS on one thread while pdsl works, but for the largest calls of a factorisation.

Its threads spin while they wait for each other. In the many small calls of a solve they gain nothing, and beside one
busy core they make it tens of times slower.

PyPI's numpy and scipy each bundle a BLAS of their own. Other builds, such as conda's, share one with torch, whose calls
are large. That one is limited only during a classical pass, in which torch has no work.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import scipy.linalg  # The controller sees only libraries that are loaded.
from threadpoolctl import ThreadpoolController

from pdsl.numerics.cores import thread_count
from pdsl.numerics.process_setting import ProcessSetting

_LARGE_PASS = 100_000  # unknowns, from which a transform takes a millisecond, and so outlasts the waking of a thread
_LARGE_CALL = 3e8  # multiplications. They outlast the scheduler's time slice, for which a thread may have to wait.

_LOADED = ThreadpoolController().select(user_api="blas").lib_controllers
_BUNDLED = [library for library in _LOADED if library.prefix == "libscipy_openblas"]
_SHARED = [] if _BUNDLED else _LOADED


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Meanwhile BLAS has one thread, unless the user has set OPENBLAS_NUM_THREADS. It may be nested, in any threads."""
    with _BUNDLED_ON_ONE.held():
        yield


@contextmanager
def threads_of_a_pass(unknowns: int) -> Iterator[None]:
    """Meanwhile any BLAS has one thread, and scipy's transforms have every core if the unknowns are many."""
    workers = scipy.fft.set_workers(thread_count()) if unknowns >= _LARGE_PASS else nullcontext()
    with _SHARED_ON_ONE.held(), workers:
        yield


def threads_of_a_call(multiplications: float) -> AbstractContextManager[None]:
    """Meanwhile BLAS has back the threads that a limit took from it, if there is enough work for them."""
    return _ON_ALL.held() if multiplications >= _LARGE_CALL else nullcontext()


def _limit(libraries: Sequence[Any], undo: ExitStack) -> None:
    """Gives the libraries one thread, notes how many they had, and has `undo` give those back."""
    if "OPENBLAS_NUM_THREADS" not in os.environ:
        _usual_counts.update({library: library.num_threads for library in libraries})
        undo.callback(lambda: _set_threads({library: _usual_counts.pop(library) for library in libraries}))
        _set_threads(dict.fromkeys(libraries, 1))


def _lift(undo: ExitStack) -> None:
    """Gives the libraries that are limited the threads that they had before, and has `undo` limit them again."""
    undo.callback(lambda: _set_threads(dict.fromkeys(_usual_counts, 1)))
    _set_threads(dict(_usual_counts))


def _set_threads(counts: Mapping[Any, int]) -> None:
    for library, count in counts.items():
        library.set_num_threads(count)
        if library.internal_api == "openblas":
            library.clear_controlling_thread()  # Another thread may be the last.


_usual_counts: dict[Any, int] = {}  # of the libraries that are limited now
_BUNDLED_ON_ONE = ProcessSetting(partial(_limit, _BUNDLED))
_SHARED_ON_ONE = ProcessSetting(partial(_limit, _SHARED))
_ON_ALL = ProcessSetting(_lift)

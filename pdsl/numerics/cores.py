"""Shares work that releases Python's lock among the cores. Unlike those of BLAS, these threads sleep as they wait."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import cache, partial
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def core_count() -> int:
    """How many cores the process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def thread_count() -> int:
    """How many threads long work is shared among: `OMP_NUM_THREADS`, or else the cores that the process may use."""
    if (given := os.environ.get("OMP_NUM_THREADS", "")).isdigit():
        return max(int(given), 1)
    return core_count()


def side_by_side(jobs: Sequence[Callable[[], Result]]) -> list[Result]:
    """The results of the jobs, of which this thread runs the first. All keep its settings, such as `np.errstate`."""
    futures = [_pool(os.getpid()).submit(copy_context().run, job) for job in jobs[1:]]
    return [jobs[0](), *(future.result() for future in futures)]


def map_on_cores(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """The function's result for each item. The items are dealt out in turn to at most `thread_count` threads."""
    threads = max(min(thread_count(), len(items)), 1)

    def take(first: int) -> list[Result]:
        return [function(item) for item in items[first::threads]]

    shares = side_by_side([partial(take, first) for first in range(threads)])
    return [shares[index % threads][index // threads] for index in range(len(items))]


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """The threads of a process. A forked child has none of its parent's."""
    return ThreadPoolExecutor(thread_count(), "pdsl")

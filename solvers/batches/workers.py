"""Worker processes on this machine, which read jobs and write replies as lines of JSON.

`multiprocessing` would either fork, which is unsafe once a library has started threads, or import the user's script
again in each worker, which repeats all that the script does not guard. These workers import only pdsl.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from pdsl.numerics.cores import core_count
from pdsl.numerics.memory import available_bytes
from pdsl.solvers.batches.jobs import Job, Reply, solve_job

_WORKER_BYTES = 1e9  # for the libraries and a usual solve. A larger one is held to half of what it finds free.
_COMMAND = "from pdsl.solvers.batches.workers import serve; serve()"


def usable_workers() -> int:
    """How many workers this process's share of the cores, and the free memory, allow."""
    return min(core_count(), int(available_bytes() / _WORKER_BYTES))


class WorkerPool(Executor):
    """An executor of `solve_job` alone. A thread waits on each process, and `shutdown` ends them at once."""

    def __init__(self, count: int) -> None:
        """Starts `count` worker processes, all of them idle."""
        self._threads = ThreadPoolExecutor(count)
        self._processes = [_start_worker() for _ in range(count)]
        self._idle: SimpleQueue[subprocess.Popen[str]] = SimpleQueue()
        for process in self._processes:
            self._idle.put(process)

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        """Queues one job. The future gives its reply, or None if the worker has ended."""
        assert function is solve_job
        return self._threads.submit(self._exchange, *arguments)

    def _exchange(self, job: Job) -> Reply | None:
        """Has an idle worker solve the job. None if the worker has ended, and the caller must solve it."""
        process = self._idle.get()
        assert process.stdin and process.stdout
        try:
            print(json.dumps(job), file=process.stdin, flush=True)
            return dict(json.loads(process.stdout.readline()))
        except (OSError, ValueError):
            return None
        finally:
            self._idle.put(process)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Kills the workers and cancels the waiting jobs, whatever the arguments say."""
        for process in self._processes:
            process.kill()
        self._threads.shutdown(cancel_futures=True)
        for process in self._processes:
            with suppress(OSError), process:  # which closes its pipes, and waits for it
                pass


def _start_worker() -> "subprocess.Popen[str]":
    """Starts a worker that sees this process's modules. It has one thread, since the workers fill the cores."""
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    pipe = subprocess.PIPE
    command = [sys.executable, "-c", _COMMAND]
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=environment, text=True)


def serve() -> None:
    """A worker's life: it answers each line of its input, until that is closed."""
    with os.fdopen(os.dup(sys.stdout.fileno()), "w") as replies:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what a library prints must not be taken for a reply
        for line in sys.stdin:
            print(json.dumps(solve_job(json.loads(line))), file=replies, flush=True)

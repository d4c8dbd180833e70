"""One run: a problem, a method and an interface, in a process of its own."""

import contextlib
import io
import multiprocessing
import runpy
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import Any

import yaml

import pdsl
from benchmarks.untuned.truth import true_error
from pdsl.solvers.base import OutOfTime

INTERFACES = ("file", "python", "command")
REACHED, ERROR, DECLINED, CRASH, WRONG = OUTCOMES = ("reached", "clear error", "declined", "crash", "WRONG")
_FOREVER = 1e6  # max_seconds: the limit is on CPU time, so that a busy machine gives the same tally


def run(path: Path, method: str, interface: str, limit: float) -> dict[str, Any]:
    """The outcome, with the CPU seconds, and the errors or the message."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(_classed(path, method, interface, limit)))
    child.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        return {"outcome": CRASH, "seconds": 0.0, "note": "the process died"}
    finally:
        child.join()


def _classed(path: Path, method: str, interface: str, limit: float) -> dict[str, Any]:
    keys = yaml.load(path.read_text(), yaml.BaseLoader)
    signal.signal(signal.SIGPROF, _stop)
    signal.setitimer(signal.ITIMER_PROF, limit)
    try:
        with tempfile.TemporaryDirectory() as folder:
            stated = {key: value for key, value in keys.items() if key != "exact"}  # no solver gets to see it
            solution = _solved(stated, method, interface, Path(folder))
    except (pdsl.PdslError, OutOfTime) as error:
        late = signal.getitimer(signal.ITIMER_PROF)[0] == 0
        note = f"out of time: {str(error).partition('. It ran out')[0]}" if late else str(error)
        outcome = DECLINED if "cannot take this problem" in str(error) else ERROR
        return {"outcome": outcome, "seconds": time.process_time(), "note": note}
    except Exception:
        return {"outcome": CRASH, "seconds": time.process_time(), "note": traceback.format_exc()}
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    seconds, error = time.process_time(), true_error(path.stem, keys, solution)
    note = f"true error {error:.1e}, estimated {solution.error_estimate:.1e}"
    return {"outcome": REACHED if error <= solution.report.tol else WRONG, "seconds": seconds, "note": note}


def _stop(*_: object) -> None:
    raise OutOfTime


def _solved(keys: dict[str, Any], method: str, interface: str, folder: Path) -> pdsl.Solution:
    if interface == "python":
        return pdsl.Problem(**keys).solve(method, max_seconds=_FOREVER)
    file, output = folder / "problem.yaml", folder / "solution.nc"
    file.write_text(yaml.safe_dump(keys, sort_keys=False))
    if interface == "file":
        return pdsl.Problem.load(file).solve(method, max_seconds=_FOREVER)
    sys.argv = ["pdsl", "solve", str(file), "--method", method, "--max-seconds", str(_FOREVER), "-o", str(output)]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as messages:
        try:
            runpy.run_module("pdsl", run_name="__main__")
        except SystemExit as end:
            if end.code:
                raise pdsl.PdslError(messages.getvalue().strip()) from None
    return pdsl.load(output)

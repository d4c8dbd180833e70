"""The settings of a solve: the user's, checked, and a solver's own options as plain data."""

import dataclasses
import sys
import time
from numbers import Integral, Real
from typing import Any

import numpy as np

from pdsl import defaults
from pdsl.language.errors import ProblemError
from pdsl.numerics.devices import own_device
from pdsl.solvers.base import Task


def make_task(tol: Any, seed: Any, max_seconds: Any, device: Any) -> Task:
    """Checks the user's settings, and starts the clock."""
    began = time.monotonic()
    tol = defaults.TOL if tol is None else tol
    if not isinstance(tol, Real) or not 0 < float(tol) < 1:
        raise ProblemError(f"tol is a relative error between 0 and 1, such as 1e-4, not {tol!r}.")
    if not isinstance(seed, Integral) or not 0 <= int(seed) < 2**63:
        raise ProblemError(f"seed must be a whole number from 0 up, not {seed!r}.")
    if not isinstance(max_seconds, Real) or not float(max_seconds) > 0:
        raise ProblemError(f"max_seconds must be a positive number, not {max_seconds!r}.")
    if str(device) != "cpu" or "torch" in sys.modules:
        import torch

        torch.get_num_threads()  # Else a new thread's first products ignore set_num_threads, and round differently.
        try:
            device = own_device(str(device))
            torch.ones(1, dtype=torch.float64, device=device).item()
        except (RuntimeError, AssertionError, TypeError, ImportError) as error:
            reason = str(error).splitlines()[0]
            raise ProblemError(f"device {device!r} cannot be used here ({reason}). Use 'cpu'.") from None
    return Task(
        float(tol),
        int(seed),
        str(device),
        began + float(max_seconds),
        began=began,
        is_tol_given=tol is not defaults.TOL,
    )


def options_of(solver: Any) -> dict[str, Any]:
    """The solver's options as JSON. An object, such as a user's network, is recorded by its type."""

    def plain(value: Any) -> Any:
        """One option as JSON: a sequence as a list, a numpy scalar as a number, and any other object by its type."""
        if isinstance(value, tuple | list):
            return [plain(item) for item in value]
        if isinstance(value, np.generic):
            return value.item()
        return value if isinstance(value, str | int | float | None) else type(value).__name__

    fields = dataclasses.fields(solver) if dataclasses.is_dataclass(solver) else ()
    return {field.name: plain(getattr(solver, field.name)) for field in fields}

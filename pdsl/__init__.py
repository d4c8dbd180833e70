"""Differential equations, from an equation file to a checked answer."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from pdsl.language.errors import ConvergenceError, IdentifiabilityError, PdslError, ProblemError
from pdsl.numerics.private_blas import keep_blas_private

if TYPE_CHECKING:
    from pdsl import equations, solvers
    from pdsl.loading import load
    from pdsl.problem import Problem
    from pdsl.results.solution import Solution

__version__ = "0.2.0"
__all__ = [
    "ConvergenceError",
    "IdentifiabilityError",
    "PdslError",
    "Problem",
    "ProblemError",
    "Solution",
    "equations",
    "load",
    "solvers",
]

# Read when torch loads. Its threads spin 300 times longer by default, which beside one busy core slows a solve tenfold.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")

keep_blas_private()

# In a checkout, `solvers` and `equations` are links to the folders beside this one. Without links, git writes files.
if os.path.isfile(os.path.join(__path__[0], "solvers")):
    __path__.append(os.path.dirname(__path__[0]))

# Imported on first use, so that `pdsl --help` does not wait for sympy.
_HOMES = {"Problem": "pdsl.problem", "Solution": "pdsl.results.solution", "load": "pdsl.loading"}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    if name in __all__:
        return import_module(f"pdsl.{name}")
    raise AttributeError(f"module 'pdsl' has no attribute '{name}'")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

"""Problem, the front door."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from pdsl import equations
from pdsl.language.build import build_statement
from pdsl.language.document import read_document
from pdsl.language.errors import ProblemError, suggestion
from pdsl.language.source import normalise
from pdsl.language.statement import Statement

if TYPE_CHECKING:
    from pdsl.results.solution import Solution
    from pdsl.solvers.base import Progress, Solver


class Problem:
    """A checked, immutable problem. The keywords are the keys of an equation file; expressions are text or sympy."""

    statement: Statement
    _source: dict[str, Any]  # like the statement's, but its texts know their lines

    def __init__(self, /, **keys: Any) -> None:
        source = normalise(keys)
        vars(self).update(statement=build_statement(source), _source=source)

    @classmethod
    def load(cls, file: str | os.PathLike[str]) -> Problem:
        """Reads an equation file, or the shipped equation of that name."""
        if not isinstance(file, str | os.PathLike):
            raise ProblemError(f"expected the path of an equation file, but found a {type(file).__name__}.")
        path = Path(file)
        if not os.path.isfile(path) and str(file) in equations.names():
            path = equations.path(str(file))
        elif not os.path.exists(path):
            hint = suggestion(str(file), [*equations.names(), *map(str, Path().glob("*.y*ml"))])
            raise ProblemError(f"there is no file or shipped equation '{file}'.{hint}")
        return cls(**normalise(read_document(path), path.parent))

    def replace(self, /, **parameters: Any) -> Problem:
        """The problem with these parameters changed, and with them all that depends on them."""
        known = self._source.get("parameters", {})
        for name in parameters:
            if name not in known:
                listed = f" The parameters are {', '.join(known)}." if known else " This problem has none."
                raise ProblemError(f"'{name}' is not a parameter.{suggestion(name, known) or listed}")
        return type(self)(**self._source | {"parameters": known | parameters})

    def manufacture(self, /, **fields: Any) -> Problem:
        """The problem whose sources and conditions make these expressions, one per field, the exact solution."""
        from pdsl.language.manufacture import manufactured_source

        return type(self)(**manufactured_source(self.statement, fields))

    def solve(
        self,
        method: str | Solver = "auto",
        tol: float = 1e-4,
        seed: int = 0,
        max_seconds: float = 600,
        device: str = "cpu",
        progress: Callable[[Progress], None] | None = None,
    ) -> Solution:
        """Returns an answer whose estimated error is below `tol`, or raises ConvergenceError."""
        from pdsl.solvers.driver import solve

        return solve(
            self.statement, method, tol=tol, seed=seed, max_seconds=max_seconds, device=device, progress=progress
        )

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError("a problem cannot be changed; use problem.replace(...)")

    __delattr__ = __setattr__

    def __repr__(self) -> str:
        keys = ", ".join(f"{key}={value!r}" for key, value in self.statement.source.items() if key != "tables")
        return f"Problem({keys})"

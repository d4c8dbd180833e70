"""Problem, the front door.

A `Statement` is the parsed and checked form of a problem, from which all solvers work. Unknowns are the constants
and functions to be fitted to data, while fields are what the equations are solved for. `recording` collects the
files that a problem is read from, so that no result is written over them.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from pdsl import defaults, equations
from pdsl.language.build import build_statement
from pdsl.language.document import read_document
from pdsl.language.errors import ProblemError, suggestion
from pdsl.language.inputs import files_of, recording
from pdsl.language.quantities import refuse_bare_replacements, values_in_system
from pdsl.language.source import normalise
from pdsl.language.statement import Statement

if TYPE_CHECKING:
    from concurrent.futures import Executor

    import xarray

    from pdsl.results.solution import Solution
    from pdsl.solvers.base import Progress, Solver
    from pdsl.solvers.batches.batch import BatchSolution
    from pdsl.solvers.identifiers import Identifier

_ROOM = 1.25  # times the distance of the farthest place that is asked for, at which an infinite interval is first cut


class Problem:
    """A checked, immutable problem. The keywords are the keys of an equation file; expressions are text or sympy."""

    statement: Statement
    _source: dict[str, Any]  # like the statement's, but its texts know their lines

    def __init__(self, /, **keys: Any) -> None:
        """Parses and checks the keys, and any data. Raises ProblemError for the first fault."""
        with recording(files_of(keys.get("data"))) as inputs:
            source = normalise(keys)
            statement = build_statement(source)
            if statement.data is not None:
                statement = _reaching(statement, source, statement.data.columns)
        vars(self).update(statement=dataclasses.replace(statement, inputs=tuple(inputs)), _source=source)
        if self.statement.data is not None:
            from pdsl.language.experiments import experiments

            experiments(self.statement)  # reports a faulty row now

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
        with recording():
            return cls(**normalise(read_document(path), path.parent))

    def _derived(self, keys: Mapping[str, Any]) -> Problem:
        """Returns a new problem of these keys, which also remembers the files that this one was read from."""
        with recording(self.statement.inputs):
            return type(self)(**keys)

    def replace(self, /, **parameters: Any) -> Problem:
        """The problem with these parameters changed, and with them all that depends on them.

        An unknown constant that is given a value becomes a parameter.
        """
        known, unknowns = self._source.get("parameters", {}), self._source.get("unknowns", {})
        for name in parameters:
            if name in self.statement.functions:
                raise ProblemError(f"'{name}' is an unknown function. To fix it, move it to 'define' or 'tables'.")
            if name not in known and name not in unknowns:
                listed = f" The parameters are {', '.join(known)}." if known else " This problem has none."
                raise ProblemError(f"'{name}' is not a parameter.{suggestion(name, known) or listed}")
        refuse_bare_replacements(self._source, parameters)
        left = {name: entry for name, entry in unknowns.items() if name not in parameters}
        changes = {"parameters": known | parameters, "unknowns": left} | ({} if left else {"data": None})
        return self._derived(self._source | changes)

    def with_data(self, data: Any, noise: Any = ...) -> Problem:
        """The problem with other measurements and, if given, another noise. None leaves the noise to be estimated."""
        return self._derived(self._source | {"data": data} | ({} if noise is ... else {"noise": noise}))

    def manufacture(self, /, **fields: Any) -> Problem:
        """The problem whose sources and conditions make these expressions, one per field, the exact solution."""
        from pdsl.language.manufacture import manufactured_source

        return self._derived(manufactured_source(self.statement, fields))

    def solve(
        self,
        method: str | Solver = defaults.METHOD,
        tol: float = defaults.TOL,
        seed: int = defaults.SEED,
        max_seconds: float = defaults.MAX_SECONDS,
        device: str = defaults.DEVICE,
        progress: Callable[[Progress], None] | None = None,
        *,
        resume: Solution | str | os.PathLike[str] | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
    ) -> Solution:
        """Returns an answer whose estimated error is below `tol`, or raises ConvergenceError.

        With unknowns, it is the answer at their best fit to the data. `checkpoint` is a file in which to keep
        unfinished work. `resume` goes on from such a file, or from a solution, checked or not.
        """
        from pdsl.solvers import resuming, solving
        from pdsl.solvers.computing import computing_on

        _refuse_input(self.statement, checkpoint)
        settings: dict[str, Any] = {"tol": tol, "seed": seed, "max_seconds": max_seconds, "device": device}
        solve = resuming.fit if self.statement.unknowns else solving.solve
        with computing_on(device):
            return solve(self.statement, method, progress=progress, resume=resume, checkpoint=checkpoint, **settings)

    def modes(
        self,
        count: int = 1,
        near: complex = 0,
        method: str | Solver = defaults.METHOD,
        tol: float = defaults.TOL,
        seed: int = defaults.SEED,
        max_seconds: float = defaults.MAX_SECONDS,
        device: str = defaults.DEVICE,
        progress: Callable[[Progress], None] | None = None,
    ) -> list[Solution]:
        """The `count` modes of an eigenproblem whose eigenvalues are nearest to `near`, the nearest first.

        `tol` bounds the error of each mode, and that of its eigenvalue relative to the value.
        """
        from pdsl.solvers.reformulation import modes
        from pdsl.solvers.settings import make_task

        if self.statement.unknowns:
            raise ProblemError("modes needs a value for every unknown. Fit them with solve, and give them by replace.")
        return modes(self.statement, count, near, method, make_task(tol, seed, max_seconds, device), progress)

    def solve_batch(
        self,
        parameters: Mapping[str, Any],
        points: Mapping[str, Any],
        tol: float = defaults.TOL,
        max_seconds: float = defaults.MAX_SECONDS,
        device: str = defaults.DEVICE,
        compiled: bool | None = None,
        *,
        method: str | Solver = defaults.METHOD,
        executor: Executor | None = None,
    ) -> BatchSolution:
        """Checked values on a grid of points, as torch tensors, for many values of the parameters at once.

        Runs that cannot share a mesh go to the `executor`, or else to processes on this machine.
        """
        from pdsl.solvers.batches.batch import solve_batch
        from pdsl.solvers.computing import computing_on
        from pdsl.solvers.settings import make_task

        task = make_task(tol, defaults.SEED, max_seconds, device)
        # Names may be sympy's symbols.
        parameters = {str(name): values_in_system(self._source, str(name), part) for name, part in parameters.items()}
        points = {str(name): values for name, values in points.items()}
        with computing_on(device):
            return solve_batch(
                _reaching(self.statement, self._source, points), parameters, points, task, compiled, method, executor
            )

    def simulate(self, runs: int = 100, dt: float | None = None, **settings: Any) -> xarray.Dataset:
        """Runs with the unknowns drawn from their ranges, recorded every `dt`.

        The settings are `grid`, `sensors`, `noise`, `keep_settled`, `output`, `memory_gb`, `method`, `executor`,
        `tol`, `seed`, `max_seconds`, `device` and `progress`.
        """
        from pdsl.solvers.batches.simulation import simulate
        from pdsl.solvers.computing import computing_on

        _refuse_input(self.statement, settings.get("output"))
        if (self.statement.moving or self.statement.infinite) and settings.get("sensors") is None:
            raise ProblemError(
                "a domain with a bound that moves or is infinite has no grid to record on. Give sensors."
            )
        with computing_on(settings.get("device", defaults.DEVICE)):
            return simulate(self.statement, runs, dt, **settings)

    def train(self, method: str = "cnn", **settings: Any) -> Identifier:
        """A network that reads the unknowns from `window` frames, `dt` apart, trained within `max_seconds`.

        Further settings are `grid`, `sensors`, `observed`, `targets`, `noise`, `runs`, `data`, `steps`, `checkpoint`,
        `memory_gb`, `tol`, `seed`, `device` and `progress`.
        """
        from pdsl.solvers.computing import computing_on
        from pdsl.solvers.identifiers.training import train

        if self.statement.infinite or self.statement.moving or self.statement.eigenvalue:
            raise ProblemError("train needs a fixed and finite domain, and no eigenvalue. Use solve, with data.")
        inputs = (*self.statement.inputs, *files_of(settings.get("data")))
        statement = dataclasses.replace(self.statement, inputs=inputs)
        _refuse_input(statement, settings.get("checkpoint"))
        with computing_on(settings.get("device", defaults.DEVICE)):
            return train(statement, method, **settings)

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError("a problem cannot be changed; use problem.replace(...)")

    __delattr__ = __setattr__

    def _repr_markdown_(self) -> str:
        from pdsl.language.typeset import markdown

        return markdown(self.statement)

    def __repr__(self) -> str:
        keys = ", ".join(f"{key}={value!r}" for key, value in self.statement.source.items() if key != "tables")
        return f"Problem({keys})"


def _reaching(statement: Statement, source: Mapping[str, Any], places: Mapping[str, Any]) -> Statement:
    """The statement of `source`, with its infinite intervals cut off beyond all these values of its coordinates."""
    if not statement.infinite:
        return statement
    import numpy as np

    farthest = 0.0
    for name in statement.infinite.keys() & places.keys():
        with suppress(TypeError, ValueError):  # whoever uses the values reports that
            distances = np.abs(np.asarray(places[name], float))
            farthest = max(farthest, distances[np.isfinite(distances)].max(initial=0.0))
    ends = [
        abs(end)
        for name in statement.infinite
        for end, is_cut in zip(statement.domain[name], statement.infinite[name])
        if not is_cut and np.isfinite(end)
    ]
    extent = _ROOM * max([farthest, statement.source.get("extent", 0.0) / _ROOM, *ends])
    return build_statement({**source, "extent": float(extent)}) if farthest else statement


def _refuse_input(statement: Statement, output: str | os.PathLike[str] | None) -> None:
    """Raises an error if `output` is one of the files that the problem was read from."""
    from pdsl.results.files import refuse_input

    if output is not None:
        refuse_input(output, statement.inputs)

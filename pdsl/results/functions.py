"""An identified function, which reads like a field and also has a band.

It is an unknown function that a fit has estimated: a cosine series (its `expansion`), passed through a link function
that keeps it in its range. Its band is its confidence interval at each point. `text` is its name.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from pdsl.compiler.evaluation import evaluate
from pdsl.fields.base import Floats
from pdsl.kernel.evaluator import Kernel
from pdsl.language.errors import ProblemError
from pdsl.language.symbols import JetVariable, symbol
from pdsl.language.unknowns import linked
from pdsl.numerics.cosines import Expansion
from pdsl.results.fit import quantile
from pdsl.results.points import checked_coordinates, listing
from pdsl.results.quantity import Quantity

if TYPE_CHECKING:
    from pdsl.results.plots.figure import Picture

_REACH = 0.15  # of a field's span, by which a function of that field may be read beyond it


@dataclass(frozen=True, eq=False, repr=False)
class IdentifiedFunction(Quantity):
    """A function of a field takes that field's value, as in `k(T=300)`, or else the coordinates."""

    @property
    def arguments(self) -> tuple[str, ...]:
        return self.solution.statement.unknowns[self.text].of

    @property
    def expansion(self) -> Expansion:
        return self.solution.statement.expansions[self.text]

    def __repr__(self) -> str:
        return f"<{self.text}, an identified function of {listing(self.arguments)}>"

    def __call__(self, /, *unnamed: ArrayLike, **at: ArrayLike) -> Floats:
        if at.keys().isdisjoint(self.solution.fields):
            return super().__call__(*unnamed, **at)
        return self._linked(self._series(at)[0])

    def band(self, level: float = 0.95, /, **at: ArrayLike) -> tuple[Floats, Floats]:
        """The lower and the upper end of an interval at each point."""
        series, errors = self._series(at)
        width = quantile(level)
        return self._linked(series - width * errors), self._linked(series + width * errors)

    def stderr(self, /, **at: ArrayLike) -> Floats:
        """The standard error at each point: half the change in the function over ± one standard error of its series."""
        series, errors = self._series(at)
        return (self._linked(series + errors) - self._linked(series - errors)) / 2

    def error(self, /, **at: ArrayLike) -> Floats:
        """The standard error, beside which the solver's is small."""
        return self.stderr(**at)

    def plot(self, /, path: str | None = None, **fixed: float) -> Picture:  # type: ignore[override]
        """The function with its band, or along the solution where coordinates are fixed."""
        from pdsl.results.plots.fit import picture_of_function

        return super().plot(path, **fixed) if fixed else picture_of_function(self, path)

    def _linked(self, series: Floats) -> Floats:
        """The function's values for those of its series, which a link function keeps within the range."""
        statement = self.solution.statement
        variable = symbol("series#")  # no name of the user's can be spelt so
        return np.asarray(Kernel(statement, [linked(statement.unknowns[self.text], variable)], [variable])(series)[0])

    def _series(self, at: Mapping[str, ArrayLike]) -> tuple[Floats, Floats]:
        """The series inside the function at these points, and its standard error."""
        statement, fit, expansion = self.solution.statement, self.solution.fit, self.expansion
        assert fit
        # `root` is a square root of the covariance. Its rows are the constants, then each function's coefficients.
        start = len(fit.parameters)
        start += sum(statement.expansions[n].size for n in statement.functions[: statement.functions.index(self.text)])
        design = expansion.design([0] * len(self.arguments), *self._places(at))
        errors = np.linalg.norm(design @ fit.root[start : start + expansion.size], axis=-1)
        return design @ expansion.coefficients.ravel(), errors

    def _places(self, at: Mapping[str, ArrayLike]) -> list[Floats]:
        """The values of the function's arguments, which are given, or are read from the solution at coordinates."""
        statement, fields = self.solution.statement, self.solution.fields
        if at.keys().isdisjoint(fields):
            points = self._checked(at)
            parts = [JetVariable(name).symbol if name in fields else symbol(name) for name in self.arguments]
            return [evaluate(statement, part, fields, points) for part in parts]
        if set(at) != set(self.arguments):
            raise ProblemError(f"Give {self.text} its {listing(self.arguments)}, or else only coordinates.")
        places = checked_coordinates(statement, {name: at[name] for name in at if name not in fields})
        for name, span in zip(self.arguments, self.expansion.spans):
            if name in fields:
                places[name] = values = np.asarray(at[name], float)
                beyond = np.abs(values - np.clip(values, span.lower, span.upper))
                if not (beyond <= _REACH * (span.upper - span.lower)).all():
                    raise ProblemError(
                        f"{self.text} is known only where the experiments took {name}: "
                        f"from about {span.lower:.4g} to {span.upper:.4g}."
                    )
        return [places[name] for name in self.arguments]

"""The Solution: a Statement, its solved fields, and how they were checked."""

from __future__ import annotations

import html
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from numpy.typing import ArrayLike
from sympy import Expr

from pdsl.fields.base import Field
from pdsl.language.build import parse_expression
from pdsl.language.statement import Statement
from pdsl.language.symbols import Slot
from pdsl.results import export, storage
from pdsl.results.estimates import true_errors
from pdsl.results.files import FilePath
from pdsl.results.quantity import Quantity
from pdsl.results.report import Report
from pdsl.results.sampling import Samples, chosen_axes, sample_fields

if TYPE_CHECKING:
    import xarray

    from pdsl.results.plots.figure import Picture


@dataclass(frozen=True, eq=False, repr=False)
class Solution:
    """`companion` is the second approximation that the fields were measured against, or None if there was none."""

    statement: Statement
    fields: Mapping[str, Field]
    companion: Mapping[str, Field] | None
    report: Report

    __iter__ = None  # or Python would iterate by asking for solution[0], solution[1], ...

    def __getitem__(self, expression: str | Expr) -> Quantity:
        """Any expression in the problem's language, as a function of the coordinates."""
        if isinstance(expression, str) and expression in self.fields:
            return Quantity(self, expression, Slot(expression).symbol)
        return Quantity(self, str(expression), parse_expression(self.statement, expression))

    @property
    def error_estimate(self) -> float:
        """The estimated error of the worst field, in the sense of `tol`."""
        return max(self.report.errors.values(), default=math.inf)

    @property
    def checked(self) -> bool:
        """False for the best attempt of a solve that failed or was interrupted."""
        return self.error_estimate <= self.report.tol

    @cached_property
    def true_error(self) -> float | None:
        """The error of the worst field against the problem's `exact`, in the same sense. None without `exact`."""
        if not self.statement.exact:
            return None
        return max(true_errors(self.statement, self.fields, self.report.scales).values())

    def verdict(self) -> str:
        """One line on how far the answer can be trusted."""
        known = math.isfinite(self.error_estimate)
        estimate = f"estimated error {self.error_estimate:.1e}" if known else "error unknown"
        return f"{'' if self.checked else 'UNCHECKED: '}{self.report.method}, {estimate} (tol {self.report.tol:g})"

    def __repr__(self) -> str:
        statement = self.statement
        rows = {
            "fields": ", ".join(f"{name}({', '.join(over)})" for name, over in statement.fields.items()),
            "domain": ", ".join(f"{name} in [{a:g}, {b:g}]" for name, (a, b) in statement.domain.items()),
            "result": self.verdict(),
            "check": self.report.check,
            "true error": "" if self.true_error is None else f"{self.true_error:.1e}",
            "time": f"{self.report.seconds:.3g} s",
        }
        title = f"Solution of {statement.name}" if statement.name else "Solution"
        return "\n".join([title, *(f"  {label:11} {text}" for label, text in rows.items() if text)])

    def _repr_html_(self) -> str:
        # MathJax leaves <pre> alone, so a `$` in a name stays a dollar sign.
        return f"<pre>{html.escape(repr(self))}</pre>"

    def plot(self, /, path: FilePath | None = None, **fixed: float) -> Picture:
        """A picture of all fields over the coordinates that are not fixed, also written to `path` if there is one."""
        from pdsl.results.plots.layout import picture_of

        return picture_of([self[name] for name in self.statement.fields], fixed, path)

    def to_xarray(self, /, **axes: ArrayLike) -> xarray.Dataset:
        """The fields on a grid, NaN in holes. Keywords choose the values of coordinates."""
        import xarray

        samples = self._samples(axes)
        return xarray.Dataset(dict(samples.variables), dict(samples.axes), dict(samples.attributes))

    def save(self, /, path: FilePath, **axes: ArrayLike) -> None:
        """Writes `.nc`, which `pdsl.load` reads back, or exports `.csv`, `.vtu` or `.vtk`. Keywords as `to_xarray`."""
        target = export.checked_target(self.statement, path, axes)
        if target.suffix.lower() == ".csv":
            export.write_csv(target, self._samples(axes))
        elif target.suffix.lower() in export.VTK_SUFFIXES:
            export.write_vtk(target, self.statement, self._samples({**export.snapshots(self.statement), **axes}))
        else:
            storage.write_solution(
                target, self._samples(axes), self.statement, self.fields, self.companion, self.report
            )

    def _samples(self, axes: Mapping[str, ArrayLike]) -> Samples:
        attributes: dict[str, str | float] = {
            "title": self.statement.name,
            "description": self.statement.description,
            "method": self.report.method,
            "tol": self.report.tol,
            "error_estimate": self.error_estimate,
            "status": "checked" if self.checked else "unchecked",
        }
        return sample_fields(self.statement, self.fields, chosen_axes(self.statement, self.fields, axes), attributes)


def load(path: FilePath) -> Solution:
    """Reads what `Solution.save` wrote. Nothing in the file is executed."""
    return Solution(*storage.read_solution(path))

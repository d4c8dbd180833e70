"""The Solution: the user's way to a solved problem's values, summary, pictures and files.

A hole is a part of the box outside the domain. A family is a coordinate that stands for a parameter. After a fit, the
readings are the measured data, and a function's band is its confidence interval at each point.
"""

from __future__ import annotations

import html
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike
from sympy import Expr

from pdsl.fields.base import using
from pdsl.language.build import parse_expression
from pdsl.language.errors import ProblemError, suggestion
from pdsl.language.tables import notes_on_tables
from pdsl.results import export, storage, vtk
from pdsl.results.data import SolutionData
from pdsl.results.files import FilePath
from pdsl.results.functions import IdentifiedFunction
from pdsl.results.quantity import FRAMES, Quantity
from pdsl.results.readings.singular import summary_of_singularities
from pdsl.results.sampling import Samples, chosen_axes, open_mesh, sample_fields

if TYPE_CHECKING:
    import xarray

    from pdsl.results.plots.animation import Animation
    from pdsl.results.plots.figure import Picture


@dataclass(frozen=True, eq=False, repr=False)
class Solution(SolutionData):
    """What `Problem.solve` returns. Index it with an expression to read values off it."""

    __iter__ = None  # or Python would iterate by asking for solution[0], solution[1], ...

    @classmethod
    def of(cls, data: SolutionData) -> Solution:
        return cls(data.statement, data.fields, data.companion, data.report, data.fit, data.work, data.perturbations)

    def __getitem__(self, expression: str | Expr) -> Quantity:
        """Any expression in the problem's language, as a function of the coordinates."""
        if self.fit and str(expression) in self.statement.functions:
            return self.identified(str(expression))
        return Quantity.of(self, expression)

    def identified(self, name: str) -> IdentifiedFunction:
        """An unknown function, with its band."""
        if not self.fit or name not in self.statement.functions:
            raise ProblemError(f"'{name}' is not an identified function.{suggestion(name, self.statement.functions)}")
        return IdentifiedFunction(self, name, parse_expression(self.statement, name))

    def __repr__(self) -> str:
        """The summary that a user sees: the problem, the error and how it was checked, any notes, and a fit's
        estimates.
        """
        statement = self.statement
        rows = {
            "fields": ", ".join(f"{name}({', '.join(over)})" for name, over in statement.fields.items()),
            "domain": ", ".join(f"{name} in [{a:g}, {b:g}]" for name, (a, b) in statement.domain.items()),
            "units": ", ".join(
                f"{name} in {unit}"
                for name, unit in statement.units.items()
                if name not in statement.source.get("parameters", ())
            ),
            "result": self.verdict(),
            "check": self.report.check,
            "audit": self.report.audit,
            "singular": summary_of_singularities(self),
            "true error": "" if self.true_error is None else f"{self.true_error:.1e}",
            "time": f"{self.report.seconds:.3g} s",
        }
        title = f"Solution of {statement.name}" if statement.name else "Solution"
        notes = [("note", note) for note in (*notes_on_tables(statement.source), *self.report.notes)]
        lines = [*rows.items(), *notes, *(self.fit.rows() if self.fit else ())]
        return "\n".join([title, *(f"  {label:11} {text}" for label, text in lines if text)])

    def _repr_html_(self) -> str:
        # MathJax leaves <pre> alone, so a `$` in a name stays a dollar sign.
        return f"<pre>{html.escape(repr(self))}</pre>"

    def plot(self, /, path: FilePath | None = None, **fixed: float) -> Picture:
        """A picture of all fields over the coordinates that are not fixed, also written to `path` if there is one.

        After a fit, and with no coordinate fixed, it shows the readings and their residuals instead.
        """
        from pdsl.results.plots.fit import picture_of_fit
        from pdsl.results.plots.layout import picture_of

        if self.fit and not fixed:
            return picture_of_fit(self, [self.identified(name) for name in self.statement.functions], path)
        return picture_of(self._quantities(), fixed, path, with_motion=True)

    def plot_vector(self, text: str, /, path: FilePath | None = None, **fixed: float) -> Picture:
        """A vector's size, under its streamlines if it is a flow's velocity, and otherwise under arrows."""
        from pdsl.results.plots.layout import vector_picture

        return vector_picture(self, text, fixed, path)

    def plot_deformed(self, /, path: FilePath | None = None, scale: float | None = None, **fixed: float) -> Picture:
        """A solid as it is displaced, by `scale` times the true amount, and coloured by that amount."""
        from pdsl.results.plots.layout import deformed_picture

        return deformed_picture(self, None, scale, fixed, path)

    def plot_mesh(self, /, path: FilePath | None = None) -> Picture:
        """The finite elements that the answer was found on, with a tint for each material."""
        from pdsl.results.plots.layout import mesh_picture

        return mesh_picture(self, path)

    def plot_error(self, /, path: FilePath | None = None, **fixed: float) -> Picture:
        """Where each field's error lies: the true one if it has an `exact`, and otherwise the local estimate."""
        from pdsl.results.plots.layout import picture_of
        from pdsl.results.plots.views import error_view

        return picture_of(self._quantities(), fixed, path, error_view)

    def plot_convergence(self, /, path: FilePath | None = None) -> Picture:
        """The error estimate of each attempt against the time taken."""
        from pdsl.results.plots.layout import convergence_picture

        return convergence_picture(self, path)

    def animate(self, /, path: FilePath | None = None, frames: int = FRAMES, **fixed: float) -> Animation:
        """All fields as they move with time, or along a family. `path` is a .gif."""
        from pdsl.results.plots.animation import animation_of

        return animation_of(self._quantities(), fixed, path, frames, with_motion=True)

    def _quantities(self) -> list[Quantity]:
        return [self[name] for name in self.statement.fields]

    def plot_energy(self, /, path: FilePath | None = None) -> Picture:
        """The energy of a gradient flow against time, for the methods that record it."""
        from pdsl.results.plots.energy import energy_picture

        return energy_picture({self.report.method: self.report.details}, self.verdict(), path, self.statement.inputs)

    def to_xarray(self, /, **axes: ArrayLike) -> xarray.Dataset:
        """The fields on a grid, NaN in holes. Keywords choose the values of coordinates."""
        import xarray

        samples = self._samples(axes)
        dataset = xarray.Dataset(dict(samples.variables), dict(samples.axes), dict(samples.attributes))
        for name, variable in dataset.variables.items():
            variable.attrs.update(samples.attributes_of(str(name)))
        return dataset

    def save(self, /, path: FilePath, expressions: str | Sequence[str] = (), **axes: ArrayLike) -> None:
        """Writes `.nc`, which `pdsl.load` reads back, or exports `.csv`, `.vtu`, `.vtk` or the series `.pvd`.

        `expressions` are written beside the fields. Other keywords choose the values of coordinates.
        """
        target = export.checked_target(self.statement, path, axes)
        texts = [expressions] if isinstance(expressions, str) else list(expressions)
        if target.suffix.lower() in vtk.VTK_SUFFIXES:
            vtk.write_vtk(target, self.statement, self.fields, axes, texts)
        elif target.suffix.lower() == ".csv":
            export.write_csv(target, self._samples(axes, texts))
        else:
            storage.write_solution(target, self._samples(axes, texts), self)

    def _samples(self, axes: Mapping[str, ArrayLike], texts: Sequence[str] = ()) -> Samples:
        """The fields, identified functions and expressions in `texts` on a grid, with the attributes for a file."""
        attributes: dict[str, str | float] = {
            "title": self.statement.name,
            "description": self.statement.description,
            "method": self.report.method,
            "tol": self.report.tol,
            "error_estimate": self.error_estimate,
            "status": "checked" if self.checked else "unchecked",
        }
        for name, estimate in self.parameters.items():
            attributes |= {f"{name}_estimate": estimate.value, f"{name}_stderr": estimate.stderr}
        chosen = chosen_axes(self.statement, self.fields, axes)
        samples = sample_fields(self.statement, self.fields, chosen, attributes)
        functions = [self[name] for name in (*self.statement.functions, *texts)]
        more = {f.text: (f.coordinates, f(**open_mesh({c: chosen[c] for c in f.coordinates}))) for f in functions}
        return replace(samples, variables={**samples.variables, **more})


def load(path: FilePath, network: Callable[..., Any] | None = None) -> Solution:
    """Reads what `Solution.save` wrote. Nothing in the file is executed, so a `network` of your own is given again."""
    with using(network):
        return Solution.of(storage.read_solution(path))

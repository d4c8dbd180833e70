"""The Solution: the user's way to a solved problem's values, summary, pictures and files.

A hole is a part of the box outside the domain. A family is a coordinate that stands for a parameter. After a fit, the
readings are the measured data, and a function's band is its confidence interval at each point.
"""

from __future__ import annotations

import html
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike
from sympy import Expr

from pdsl.fields.base import using
from pdsl.language.build import parse_complex, parse_expression
from pdsl.language.cuts import at_own_cuts
from pdsl.language.derived_units import unit_label
from pdsl.language.errors import ProblemError, suggestion
from pdsl.language.tables import notes_on_tables
from pdsl.results import export, storage, vtk
from pdsl.results.complex_quantity import ComplexQuantity
from pdsl.results.data import SolutionData
from pdsl.results.files import FilePath
from pdsl.results.functions import IdentifiedFunction
from pdsl.results.quantity import FRAMES, Quantity
from pdsl.results.readings.singular import summary_of_singularities
from pdsl.results.sampling import Samples, axes_for, chosen_axes, open_mesh
from pdsl.results.tessellation import is_shape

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

    def __getitem__(self, expression: str | Expr) -> Any:
        """Any expression in the problem's language, as a `Quantity` or a `ComplexQuantity` of the coordinates."""
        if self.fit and str(expression) in self.statement.functions:
            return self.identified(str(expression))
        if isinstance(expression, str) and expression in self.fields:
            return Quantity.of(self, expression)
        real, imaginary = (at_own_cuts(self.statement, part) for part in parse_complex(self.statement, expression))
        if imaginary == 0:
            return Quantity(self, str(expression), real)
        parts = Quantity(self, f"re({expression})", real), Quantity(self, f"im({expression})", imaginary)
        return ComplexQuantity(str(expression), *parts)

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
        part = self.report.open_ends.get("measured", {})
        measured = " and ".join(f"{name} in [{lower:g}, {upper:g}]" for name, (lower, upper) in part.items())
        rows = {
            "fields": ", ".join(f"{name}({', '.join(over)})" for name, over in self._whole_fields().items()),
            "domain": ", ".join(self._interval(name) for name in statement.domain),
            "eigenvalue": f"{statement.eigenvalue} = {self[statement.eigenvalue].read()}"
            if statement.eigenvalue
            else "",
            "units": ", ".join(
                f"{name} in {unit}"
                for name, unit in statement.units.items()
                if name not in statement.source.get("parameters", ())
            ),
            "result": self.verdict(),
            "measured": measured and f"over {measured}, where the solution varies",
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

    def _whole_fields(self) -> dict[str, tuple[str, ...]]:
        """The coordinates of each field as the user named it, and not by its real and imaginary parts."""
        return {self.statement.whole_field(name): over for name, over in self.statement.fields.items()}

    def _interval(self, name: str) -> str:
        """A coordinate's interval for the summary. One with a bound that moves or is infinite is shown as written."""
        statement = self.statement
        is_open = name in statement.moving or name in statement.infinite
        ends = statement.source["domain"][name] if is_open else (f"{end:g}" for end in statement.domain[name])
        return f"{name} in [{', '.join(map(str, ends))}]"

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

        return picture_of([self[name] for name in self.statement.fields], fixed, path, error_view)

    def plot_convergence(self, /, path: FilePath | None = None) -> Picture:
        """The error estimate of each attempt against the time taken."""
        from pdsl.results.plots.layout import convergence_picture

        return convergence_picture(self, path)

    def animate(self, /, path: FilePath | None = None, frames: int = FRAMES, **fixed: float) -> Animation:
        """All fields as they move with time, or along a family. `path` is a .gif."""
        from pdsl.results.plots.animation import animation_of

        return animation_of(self._quantities(), fixed, path, frames, with_motion=True)

    def _quantities(self) -> list[Quantity]:
        """What pictures show: each real field, and the magnitude and the phase of each complex one."""
        wholes = [self[name] for name in self._whole_fields()]
        return [part for own in wholes for part in (own.polar() if isinstance(own, ComplexQuantity) else [own])]

    def plot_profiles(self, /, path: FilePath | None = None, names: str | Sequence[str] = ()) -> Picture:
        """After a fit, the profile of the likelihood in each of these constants, or in all."""
        from pdsl.results.plots.fit import picture_of_profiles

        return picture_of_profiles(self, [names] if isinstance(names, str) else names, path)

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
        for name, (real, imaginary) in self.statement.complex_fields.items():
            dataset[name] = (dataset[real] + 1j * dataset[imaginary]).assign_attrs(dataset[real].attrs)
            dataset = dataset.drop_vars([real, imaginary])
        return dataset

    def save(self, /, path: FilePath, expressions: str | Sequence[str] = (), **axes: ArrayLike) -> None:
        """Writes `.nc`, which `pdsl.load` reads back, or exports `.csv`, `.vtu`, `.vtk` or the series `.pvd`.

        `expressions` are written beside the fields. Other keywords choose the values of coordinates.
        """
        target = export.checked_target(self.statement, path, axes)
        texts = [expressions] if isinstance(expressions, str) else list(expressions)
        if target.suffix.lower() in vtk.VTK_SUFFIXES:
            if self.statement.infinite and not is_shape(self.statement, self.fields):
                axes = {**axes_for(self.shown, self.fields, self.statement.space), **axes}
            vtk.write_vtk(
                target,
                self.statement,
                self.fields,
                axes,
                [own.text for own in self._real_parts(texts)] if self.statement.complex_fields else texts,
            )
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
        if eigenvalue := self.statement.eigenvalue:
            attributes |= {own.text: own.read().value for own in self._real_parts([eigenvalue])}
        chosen = chosen_axes(self.shown, self.fields, axes)
        quantities = self._real_parts([*self.statement.fields, *self.statement.functions, *texts])
        variables = {
            own.text: (own.coordinates, own(**open_mesh({name: chosen[name] for name in own.coordinates})))
            for own in quantities
        }
        derived = {own.text: label for own in quantities if (label := unit_label(self.statement, own.text))}
        return Samples(chosen, variables, attributes, {**derived, **self.statement.units})

    def _real_parts(self, texts: Sequence[str]) -> list[Quantity]:
        """The quantities of these texts, with its real and its imaginary part in place of each complex one."""
        wholes = [self[text] for text in texts]
        return [
            part for own in wholes for part in ([own.real, own.imag] if isinstance(own, ComplexQuantity) else [own])
        ]


def load(path: FilePath, network: Callable[..., Any] | None = None) -> Solution:
    """Reads what `Solution.save` wrote. Nothing in the file is executed, so a `network` of your own is given again."""
    with using(network):
        return Solution.of(storage.read_solution(path))

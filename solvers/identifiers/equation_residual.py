"""The residual of the equations on a window's own values (the equation error), which needs no simulation.

Derivatives are estimated from the samples. Each residual is divided by what the noise in them would make of it.

A window is a few consecutive frames (time samples) of the fields, and a site is a grid point in one frame. A jet
variable is a field or one of its partial derivatives, and `measured` holds their estimates, by the filter that
`smoothing` numbers. The `variables` are the unknowns and their derivatives. A `Series` stands for an unknown function
in an expression. `design` says what a network reads and outputs.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import sympy
import torch
from torch import Tensor

from pdsl.fields.base import Floats
from pdsl.kernel.evaluator import Kernel
from pdsl.language.build import lower_statement
from pdsl.language.scope import Scope
from pdsl.language.source import normalise
from pdsl.language.statement import Statement
from pdsl.language.symbols import JetVariable, Series, jet_variables, nonlocal_terms, partial, symbol
from pdsl.numerics.arrays import Array, like
from pdsl.numerics.stencils import along
from pdsl.solvers.identifiers.dataset import in_equations
from pdsl.solvers.identifiers.derivatives import SmoothedDerivatives
from pdsl.solvers.identifiers.design import Design

_FEWEST_FRAMES = 3  # for a second derivative in time
_ROUGH_START = 0.05  # of a window, which is skipped, since a run may begin with a sudden condition
_TINY_VARIANCE = 1e-300  # keeps an equation that no noise enters from dividing by zero

Values = Mapping[str, Array]  # each unknown in its own units, as (batch, *its axes)


class UnknownTerm(NamedTuple):
    """An unknown, or a derivative of an unknown function."""

    name: str
    orders: tuple[int, ...] = ()


@dataclass(frozen=True)
class WeightedResiduals:
    """The weighted residuals and their derivatives by the unknowns, each as (batch, equations, frames, *grid)."""

    residuals: Tensor
    slopes: Mapping[UnknownTerm, Tensor]


class EquationResidual:
    """Evaluated at the frames of a window whose indices are `frames_used`. Not every design allows it: see `of`."""

    def __init__(self, design: Design, frames_used: np.ndarray) -> None:
        """Compiles each residual with its partial derivatives by the jet variables and by the unknown terms."""
        self.design = design
        self.derivatives = SmoothedDerivatives(design, frames_used)
        statement = _without_ranges(design.statement)
        residuals = [equation.residual for equation in statement.equations]
        whole = sympy.Tuple(*residuals)
        self.unknowns = [name for name in statement.unknowns if in_equations(statement, name)]
        symbols = {UnknownTerm(name): symbol(name) for name in self.unknowns if name not in statement.functions}
        plain = {}
        for term in sorted(whole.atoms(Series), key=str):
            variable = UnknownTerm(statement.functions[int(term.args[0])], term.orders)
            symbols[variable] = symbol(f"unknown#{len(symbols)}")
            # The function is guess + |guess| * series. Solved for the series, its own value becomes the input.
            guess = statement.unknowns[variable.name].guess
            plain[term] = (symbols[variable] - guess * (not any(term.orders))) / (abs(guess) or 1)
        residuals = [residual.xreplace(plain) for residual in residuals]
        self.jet_variables = jet_variables(whole)
        self.variables = list(symbols)
        self.needs_time = whole.has(symbol(str(design.layout.time)))
        moving = [*(jet.symbol for jet in self.jet_variables), *symbols.values()]
        outputs = [part for residual in residuals for part in (residual, *(partial(residual, s) for s in moving))]
        self._kernel = Kernel(statement, outputs, [*map(symbol, self.derivatives.axes), *moving])
        times, *grid = self.derivatives.axes.values()
        self._places = [part[None] for part in np.ix_(times[frames_used], *grid)]
        self._uploaded: dict[object, list[Array]] = {}  # the places, by device

    @classmethod
    def of(cls, design: Design, most_frames: int) -> "EquationResidual | None":
        """The residual at up to `most_frames` frames of the design's windows, or None if it cannot be evaluated there.

        All that the equations hold must be sampled in the window, or predicted as a constant or a function of space.

        So sensors in place of a grid, integrals or convolutions, and a field's value at a fixed point
        (`jet.at`) rule it out.
        """
        statement = design.statement
        layout = design.layout
        whole = sympy.Tuple(*(equation.residual for equation in statement.equations))
        if layout.sensors or nonlocal_terms(whole) or (layout.time and design.window < _FEWEST_FRAMES):
            return None
        if any(jet.at or jet.field not in layout.fields for jet in jet_variables(whole)):
            return None
        for term in whole.atoms(Series):
            of = statement.unknowns[statement.functions[int(term.args[0])]].of
            if not set(of) <= set(layout.grid) or term.arguments != tuple(map(symbol, of)):
                return None
        if any(in_equations(statement, name) and name not in design.outputs for name in statement.unknowns):
            return None
        return cls(design, inner_frames(design.window, most_frames))

    def on_sites(self, name: str, values: Array) -> Array:
        """Reshapes an unknown's values from (batch, *its axes) to (batch, 1, *grid), with length 1 where it is
        constant.
        """
        own = self.design.outputs[name]
        return values.reshape(len(values), *(len(own[c]) if c in own else 1 for c in self.derivatives.axes))

    def measured(self, frames: Array, smoothing: int) -> list[Array]:
        """Estimates each of `jet_variables`, the fields and derivatives that the equations hold, from the frames."""
        return [self.derivatives(frames, jet, smoothing) for jet in self.jet_variables]

    def __call__(
        self, measured: list[Tensor], smoothing: int, values: Values, starts: Tensor | None
    ) -> WeightedResiduals:
        """The weighted residuals and their slopes at these values of the unknowns, in torch.

        `starts` are the first times of the windows, if known.
        """
        rows = [
            [(part * weight).expand_as(measured[0]) for part in parts]
            for weight, parts in self._weighted(measured, smoothing, values, starts)
        ]
        residuals, *slopes = (torch.stack(parts, 1).nan_to_num(0, 0, 0) for parts in zip(*rows))
        return WeightedResiduals(residuals, dict(zip(self.variables, slopes)))

    def residuals(self, frames: Floats, smoothing: int, values: Values, starts: Floats | None) -> Floats:
        """The weighted residuals without their derivatives, over numpy, as (batch, equations, frames, *grid)."""
        measured = self.measured(frames, smoothing)
        rows = self._weighted(measured, smoothing, values, starts)
        result = np.empty((len(frames), len(self.design.statement.equations), *measured[0].shape[1:]))
        for number, (weight, parts) in enumerate(rows):
            result[:, number] = weight * parts[0]
        return np.where(np.isfinite(result), result, 0.0)

    def _weighted(
        self, measured: list[Array], smoothing: int, values: Values, starts: Array | None
    ) -> Iterator[tuple[Array, list[Array]]]:
        """Yields each equation's weight, and a list of its residual and that residual's slopes by the `variables`.

        The weight is one over the standard deviation that the samples' noise gives the residual, to first order. It is
        zero where the derivatives reach outside the shape.
        """
        reference = measured[0]
        if (key := (type(reference), reference.device)) not in self._uploaded:
            self._uploaded[key] = [like(part, reference) for part in self._places]
        places = list(self._uploaded[key])
        is_sound = self.derivatives.is_sound(self.jet_variables, smoothing, reference) if self.design.outside else 1.0
        if starts is not None:
            places[0] = places[0] + starts.reshape(-1, *[1] * len(places))
        unknowns = [self.variable(variable, values[variable.name]) for variable in self.variables]
        evaluate = self._kernel if isinstance(reference, np.ndarray) else self._kernel.on_torch
        outputs = evaluate(*places, *measured, *unknowns)
        gains = [self.derivatives.noise_gain(jet, smoothing, reference) for jet in self.jet_variables]
        width = 1 + len(self.jet_variables) + len(self.variables)
        for residual, *partials in (outputs[first : first + width] for first in range(0, len(outputs), width)):
            variance = sum(
                (gain * slope**2 for gain, slope in zip(gains, partials) if not _is_zero(slope)), _TINY_VARIANCE
            )
            yield is_sound * variance**-0.5, [residual, *partials[len(gains) :]]

    def variable(self, variable: UnknownTerm, values: Array) -> Array:
        """That derivative of an unknown, from its sampled values, shaped to broadcast against the sites."""
        for axis, (name, order) in enumerate(zip(self.design.outputs[variable.name], variable.orders), 1):
            if order:
                values = along(self.derivatives.matrix(name, order, 0, values), values, axis)
        return self.on_sites(variable.name, values)


def inner_frames(window: int, most: int) -> np.ndarray:
    """The indices of at most that many frames, spread evenly over the inside of a window."""
    return np.unique(np.linspace(_ROUGH_START * window, window - 1, most + 2)[1:-1].round()).astype(int)


def field_jet_variables(design: Design) -> list[JetVariable]:
    """The derivatives of observed fields that the equations hold."""
    found = jet_variables(sympy.Tuple(*(equation.residual for equation in design.statement.equations)))
    return [jet for jet in found if jet.derivative and not jet.at and jet.field in design.layout.fields]


def _is_zero(value: object) -> bool:
    """Whether a kernel has returned the constant zero, and not an array."""
    return isinstance(value, float) and not value


def _without_ranges(statement: Statement) -> Statement:
    """The statement with unbounded unknowns, in which an unknown function is linear in its series."""
    unknowns = {
        name: {"guess": repr(unknown.guess), **({"of": list(unknown.of)} if unknown.of else {})}
        for name, unknown in statement.unknowns.items()
    }
    return lower_statement(Scope(normalise({**statement.source, "unknowns": unknowns})))

"""A number read off a solution, with its error estimate."""

import cmath
import math
from collections.abc import Mapping
from dataclasses import dataclass

from pdsl.language.printing import place_text


@dataclass(frozen=True, repr=False)
class Reading:
    """A value, its error, and the place `at` which it was read.

    `error` is absolute, in the units of `value`, and inf if the solution was never checked. The value of a
    complex expression is complex.
    """

    value: float
    error: float
    at: Mapping[str, float]
    note: str = ""  # why there is no finite error, if that is known
    unit: str = ""

    def __float__(self) -> float:
        return float(self.value)

    def __complex__(self) -> complex:
        return complex(self.value)

    def __format__(self, specification: str) -> str:
        return format(self.value, specification) if specification else repr(self)

    def __repr__(self) -> str:
        place = f" at {place_text(self.at)}" if self.at else ""
        return self.with_error() + (self.unit and f" {self.unit}") + place + (f". {self.note}" if self.note else "")

    def with_error(self) -> str:
        """The value to the digits that its error leaves meaningful, and the error."""
        if not cmath.isfinite(self.value):
            return str(self.value)
        if not math.isfinite(self.error):
            return f"{self.value:.6g} (error unknown)"
        if self.error == 0:
            return f"{self.value:.15g} ± 0"
        last = math.floor(math.log10(self.error)) - 1
        real, imaginary = (round(part, -last) + 0.0 for part in (self.value.real, self.value.imag))
        return f"{complex(real, imaginary) if isinstance(self.value, complex) else real:.15g} ± {self.error:.2g}"

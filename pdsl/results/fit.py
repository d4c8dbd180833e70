"""What a fit found: estimates, their errors, and how well the readings are met.

Readings are the measured data, and a deviation is the standard deviation of their noise. `freedom` is the degrees of
freedom of Student's t.
"""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from pdsl.fields.base import Floats
from pdsl.language.errors import ProblemError

_NORMAL_FREEDOM = 1e12  # at which Student's t is the normal distribution, to rounding
_MOST_EXPONENT = 100  # which keeps the end of a vast interval finite
_STRONG_CORRELATION = 0.8  # a summary lists the pairs of constants beyond this,
_PAIRS_SHOWN = 4  # up to so many


def quantile(level: float, freedom: float = math.inf) -> float:
    """The half width, in standard errors, of an interval that holds the truth with that chance."""
    from scipy import special

    if not isinstance(level, Real) or not 0 < level < 1:
        raise ProblemError(f"the level of an interval is a chance between 0 and 1, such as 0.95, not {level!r}.")
    return float(special.stdtrit(min(freedom, _NORMAL_FREEDOM), (1 + level) / 2))


@dataclass(frozen=True, repr=False)
class ParameterEstimate:
    """One unknown constant. `freedom` is that of the estimated noise, and infinite if the noise was stated."""

    value: float
    stderr: float
    freedom: float = math.inf
    lower: float = -math.inf
    upper: float = math.inf
    logarithmic: bool = False
    sides: tuple[float, float] = (1.0, 1.0)  # the multiples of the error that apply below and above
    determined: bool = True  # False on a bound of its range, or if the data leave it open: go by `interval` then

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """The confidence interval at this level, within the unknown's range, and in the logarithm if that spans
        decades.
        """
        below, above = (quantile(level, self.freedom) * self.stderr * side for side in self.sides)
        if self.logarithmic:
            below, above = (math.exp(min(half / self.value, _MOST_EXPONENT)) for half in (below, above))
            return max(self.value / below, self.lower), min(self.value * above, self.upper)
        return max(self.value - below, self.lower), min(self.value + above, self.upper)

    def rounded(self, value: float) -> str:
        """A value with the digits that the error leaves meaningful."""
        digits = 4
        if value and math.isfinite(value) and self.determined and 0 < self.stderr < math.inf:
            # Down to the error's second digit.
            digits = math.floor(math.log10(abs(value))) - math.floor(math.log10(self.stderr)) + 2
        digits = min(max(digits, 2), sys.float_info.dig)
        return f"{value:#.{digits}g}".replace(".e", "e").rstrip(".")

    def __float__(self) -> float:
        return self.value

    def __repr__(self) -> str:
        if not self.determined:
            return f"{self.value:.4g}, not determined"
        return f"{self.rounded(self.value)} ± {self.stderr:.2g}"


@dataclass(frozen=True, eq=False)
class FittedColumn:
    """One observed quantity, with an entry for each row of the data and NaN where it has no reading."""

    readings: Floats
    fitted: Floats
    deviations: Floats
    noise: float | None  # the estimated deviation; None if it was stated
    errors: Floats | None = None  # the standard errors of the fitted values. Older files have none.

    @property
    def residuals(self) -> Floats:
        return self.readings - self.fitted

    @property
    def count(self) -> int:
        return int(np.isfinite(self.readings).sum())


class Profile(NamedTuple):
    """How far the log-likelihood falls short of its best when one constant is held and the others follow."""

    values: Floats  # of that constant, in rising order
    drops: Floats
    critical: float  # the drop at the ends of the 95% interval


@dataclass(frozen=True, eq=False, repr=False)
class FitResult:
    """The estimates of a fit with their covariance, and its diagnostics."""

    parameters: Mapping[str, ParameterEstimate]
    root: Floats  # times its transpose, the covariance of the constants and then of each function's coefficients
    columns: Mapping[str, FittedColumn]
    spent: float  # degrees of freedom taken by the unknowns
    misfit: float | None  # the RMS residual over the stated noise
    faults: tuple[str, ...]  # why this is not a good fit
    notes: tuple[str, ...]
    details: Mapping[str, Any]  # JSON
    tracer: Callable[[Sequence[str]], dict[str, Profile]] | None = None  # which the solvers supply

    @property
    def log_likelihood(self) -> float:
        """The logarithm of the likelihood of the readings that were kept, with all its constants and no prior."""
        return float(self.details.get("log_likelihood", math.nan))

    @property
    def aic(self) -> float:
        """Akaike's criterion, which counts the parameters of the noise too. Of two fits to the same readings, the one
        with the lower is the better.
        """
        return float(self.details.get("aic", math.nan))

    @property
    def freedom(self) -> float:
        """The degrees of freedom of Student's t in its intervals."""
        return min((estimate.freedom for estimate in self.parameters.values()), default=math.inf)

    @property
    def covariance(self) -> Floats:
        """The covariance matrix of the constants, in the order of `parameters`."""
        own = self.root[: len(self.parameters)]
        return own @ own.T

    def correlation(self, first: str, second: str) -> float:
        """The correlation coefficient of the estimates of two constants."""
        self._check_are_constants([first, second])
        names = list(self.parameters)
        one, other = (self.root[names.index(name)] / self.parameters[name].stderr for name in (first, second))
        return float(one @ other)

    def profiles(self, *names: str) -> dict[str, Profile]:
        """The profile of the likelihood in each of these constants, or in all. Each costs about twenty short fits."""
        wanted = list(map(str, names or self.parameters))
        self._check_are_constants(wanted)
        if self.details.get("smoothing") or not self.tracer:
            raise ProblemError("a fit with an unknown function has no profiles.")
        return self.tracer(wanted)

    def _check_are_constants(self, names: Sequence[str]) -> None:
        if absent := [name for name in names if name not in self.parameters]:
            raise ProblemError(f"'{absent[0]}' is not an identified constant. Those are: {', '.join(self.parameters)}.")

    def rows(self) -> list[tuple[str, str]]:
        """The labels and texts of a summary."""
        rows = []
        for name, estimate in self.parameters.items():
            lower, upper = map(estimate.rounded, estimate.interval())
            rows.append((name, f"{estimate}   (95%: {lower} to {upper})"))
        if self.details.get("smoothing"):
            freedom = self.spent - len(self.parameters)
            rows.append((", ".join(self.details["smoothing"]), f"smooth, with {freedom:.1f} degrees of freedom"))
        rows.append(("correlated", self._strong_correlations()))
        experiments = self.details.get("experiments", 1)
        readings = ", ".join(f"{column.count:,} of {name}" for name, column in self.columns.items())
        rows.append(("readings", readings + f", in {experiments} experiments" * (experiments > 1)))
        noise = ", ".join(f"{c.noise:.3g} in {name}" for name, c in self.columns.items() if c.noise is not None)
        rows.append(("noise", noise and f"estimated as {noise}"))
        rows.append(("misfit", "" if self.misfit is None else f"{self.misfit:.3g} times the stated noise"))
        if math.isfinite(self.aic):
            rows.append(("likelihood", f"logarithm {self.log_likelihood:.2f}, AIC {self.aic:.2f}"))
        rows += [("BAD FIT", fault) for fault in self.faults] + [("note", note) for note in self.notes]
        return [row for row in rows if row[1]]

    def _strong_correlations(self) -> str:
        """The most strongly correlated pairs of constants, as text for the summary."""
        determined = [name for name, estimate in self.parameters.items() if estimate.determined]
        pairs = {pair: self.correlation(*pair) for pair in combinations(determined, 2)}
        strong = [pair for pair, value in pairs.items() if abs(value) > _STRONG_CORRELATION]
        strong.sort(key=lambda pair: -abs(pairs[pair]))
        return ", ".join(f"{first} and {second} {pairs[first, second]:+.3f}" for first, second in strong[:_PAIRS_SHOWN])

    def __repr__(self) -> str:
        return "\n".join(f"{label:11} {text}" for label, text in self.rows())

"""What a solution consists of: a Statement, its solved fields, and how they were checked."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from sympy import Expr

from pdsl.fields.base import Field, Floats
from pdsl.language.statement import Frozen, Statement
from pdsl.results.fit import FitResult, ParameterEstimate
from pdsl.results.measure import is_in_absolute_norm, true_errors
from pdsl.results.report import Report
from pdsl.results.sampling import masked_values, sampled_errors
from pdsl.results.work import Work

SAMPLES = 256  # random points, which give a typical size to a tenth


class _Estimates(dict[str, Any]):
    """Estimates of the unknown constants by name. A sympy symbol serves as a name too.

    An unknown that is declared with `each: column` has its own value for each distinct entry, or label, in that column
    of the data. The parser replaces it by one constant for each label, called a member: `k` with `each: batch` becomes
    `k_batch_A`, `k_batch_B` and so on. A member's entry in the source records, under "member", the name that it comes
    from ("of") and its "label".
    """

    def __init__(self, estimates: Mapping[str, ParameterEstimate], statement: Statement) -> None:
        super().__init__(estimates)
        self._entries = statement.source["unknowns"]

    def __missing__(self, key: object) -> Any:
        """The estimate that a sympy symbol names, or for an unknown with `each`, its members' estimates by label."""
        if str(key) in self:
            return self[str(key)]
        members = {name: entry["member"] for name, entry in self._entries.items() if "member" in entry}
        if found := {member["label"]: self[name] for name, member in members.items() if member["of"] == str(key)}:
            return found
        raise KeyError(key)


class Perturbed(Protocol):
    """The problem of a fit with its unknowns moved by `step` standard errors, along one direction of their errors."""

    @property
    def statement(self) -> Statement: ...

    @property
    def step(self) -> float: ...

    def fields(self) -> Mapping[str, Field] | None:
        """Its solution, which is found when first asked for. None if it cannot be solved."""


@dataclass(frozen=True, eq=False, repr=False)
class SolutionData:
    """The solved fields of a problem (the statement), with the report of how they were checked.

    `companion` is the second approximation that the fields were measured against, or None if there was none. After a
    fit, the statement holds the estimates, and `fit` their errors. `work` is what a resumed solve goes on from.
    `perturbations` gives, for each independent direction of those errors, the problems on either side of the estimates.
    """

    statement: Statement
    fields: Mapping[str, Field]
    companion: Mapping[str, Field] | None
    report: Report
    fit: FitResult | None = None
    work: Work = field(default_factory=dict)
    perturbations: Callable[[], Sequence[Sequence[Perturbed]]] = field(default=tuple)

    @property
    def parameters(self) -> Mapping[str, ParameterEstimate]:
        """The identified constants."""
        return _Estimates(self.fit.parameters, self.statement) if self.fit else {}

    @property
    def error_estimate(self) -> float:
        """The worst field's estimated error in the sense of `tol`: its RMS error over its RMS variation."""
        return max(self.report.errors.values(), default=math.inf)

    @property
    def checked(self) -> bool:
        """False for the best attempt of a solve that failed or was interrupted, and for a bad fit."""
        return self.error_estimate <= self.report.tol and not (self.fit and self.fit.faults)

    @cached_property
    def shown(self) -> Statement:
        """The statement with the domain that pictures and files cover: of an infinite one, the part that varies."""
        part = {name: tuple(ends) for name, ends in self.report.open_ends.get("measured", {}).items()}
        return replace(self.statement, domain=Frozen({**self.statement.domain, **part})) if part else self.statement

    def scattered_values(self, expression: Expr) -> Floats:
        """The expression's finite values at random points of the part that is `shown`, the same for any expression."""
        if expression not in self._scattered:
            random = np.random.default_rng(0)
            spread = {name: random.uniform(*bounds, SAMPLES) for name, bounds in self.shown.domain.items()}
            values = masked_values(self.shown, expression, self.fields, spread)
            self._scattered[expression] = np.asarray(values[np.isfinite(values)])
        return self._scattered[expression]

    @cached_property
    def _scattered(self) -> dict[Expr, Floats]:
        return {}

    @cached_property
    def true_error(self) -> float | None:
        """The error of the worst field against the problem's `exact`, in the same sense. None without `exact`."""
        if not self.statement.exact:
            return None
        if self.report.open_ends:
            return max(sampled_errors(self.shown, self.fields, self.report.scales))
        return max(true_errors(self.statement, self.fields, self.report.scales).values())

    def verdict(self) -> str:
        """One line on how far the answer can be trusted."""
        known = math.isfinite(self.error_estimate)
        estimate = f"estimated error {self.error_estimate:.1e}" if known else "error unknown"
        warning = "" if self.checked else "BAD FIT: " if self.fit and self.fit.faults else "UNCHECKED: "
        norm = " as a mean absolute error" if any(map(is_in_absolute_norm, self.fields.values())) else ""
        return f"{warning}{self.report.method}, {estimate}{norm} (tol {self.report.tol:g})"

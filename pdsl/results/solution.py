"""The Solution: a Statement, its solved fields, and how they were checked."""

from collections.abc import Mapping
from dataclasses import dataclass

from pdsl.fields.base import Field
from pdsl.language.statement import Statement
from pdsl.results.quantity import Quantity
from pdsl.results.report import Report


@dataclass(frozen=True, eq=False, repr=False)
class Solution:
    """`companion` is the second approximation that the fields were measured against, or None if there was none."""

    statement: Statement
    fields: Mapping[str, Field]
    companion: Mapping[str, Field] | None
    report: Report

    def __getitem__(self, text: str) -> Quantity:
        return Quantity(self, text)

    @property
    def error_estimate(self) -> float:
        """The estimated error of the worst field, in the sense of `tol`."""
        return max(self.report.errors.values(), default=float("inf"))

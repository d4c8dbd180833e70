"""How a solution was reached and checked.

The companion is the second approximation that the answer was compared with. A candidate is one of the successive
answers that the solver proposed. An error in the sense of tol is an RMS error over the field's scale.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

# Of a field's error. A slope or an eigenvalue may be far better than the field, and then two passes can agree on it
# by chance, or share an error that comes from elsewhere. No estimate is taken for less than this.
POLLUTION = 1e-2
POINT_SAFETY = 2.0  # a pass that halves the mean error need not halve it at every point


@dataclass(frozen=True)
class Report:
    """The settings, error estimates and history of one solve. All of it is JSON."""

    method: str
    options: Mapping[str, Any]
    tol: float
    seed: int
    device: str
    seconds: float
    errors: Mapping[str, float]  # the estimate for each field, in the sense of tol; inf if never checked
    scales: Mapping[str, float]  # what each field's RMS error was divided by
    check: str  # what the answer was compared with
    factor: float  # error estimate = factor * difference from the companion fields + margin * scale
    margin: float
    history: tuple[tuple[float, float], ...]  # seconds and error estimate of every candidate
    details: Mapping[str, Any]
    audit: str = ""  # what the answer was audited against; empty if it was not
    notes: tuple[str, ...] = ()  # what else the user should know of this answer
    point_safety: float = 1.0  # on the factor and the margin, for a reading at a point
    eigenvalue_error: float = 0.0  # absolute, of the eigenvalue of a mode
    # Where a bound moves or is infinite: the "cuts", "stretches" and "gap" of the map to the box that was solved on,
    # the part that the error is "measured" over, and by field, coordinate and side the "degrees" of the far field.
    open_ends: Mapping[str, Any] = field(default_factory=dict)

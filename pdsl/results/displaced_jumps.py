"""The error measure where events make a solution jump, at times that are themselves computed.

Two answers whose jumps are a time d apart differ by the whole jump for that long. In a mean square over the span T that
would count as sqrt(d/T), so an error of 1e-8 in a time would fail a tol of 1e-4. It counts as d/T instead, as in
Skorokhod's metric (Billingsley, Convergence of Probability Measures, 2nd edition, Wiley, 1999, section 12).
"""

import numpy as np

from pdsl.fields.base import Field, Floats
from pdsl.language.statement import TIME

_SLIVER = 0.01  # of the steps around it: an interval so short holds little of any error but that of a displaced jump


def sliver_factors(first: Field, second: Field, times: Floats) -> Floats:
    """A factor on the fields' difference at these times: sqrt(d/T) between nearly equal ends of their steps, else 1."""
    own = [field.breaks(TIME) for field in (first, second)]
    edges = np.union1d(*own)
    widths = np.diff(edges)
    middles = edges[:-1] + widths / 2
    steps = [np.diff(part)[np.searchsorted(part[1:-1], middles, side="right")] for part in own]
    factors = np.where(widths < _SLIVER * np.minimum(*steps), np.sqrt(widths / np.ptp(edges)), 1.0)
    return factors[np.searchsorted(edges[1:-1], times, side="right")]

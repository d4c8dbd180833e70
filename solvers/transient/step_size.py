"""The step-size controller: the elementary one, with the prediction of Gustafsson (ACM Trans. Math. Softw. 20, 1994).

See also Hairer and Wanner, Solving Ordinary Differential Equations II (Springer, 2nd edition, 1996), section IV.8.
Errors are one at the tolerance, and steps have the sign of the march's direction.

A march is an integration in time, or along the coordinate that plays its part. Its span is its whole length. A break is
a time at which the data jump or kink, and a stop is any time at which a step must end. The iteration is Newton's, for a
step's stages.

A young layer is a boundary layer that a sudden condition has only just started, and that is still thinner than a
cell.
"""

import numpy as np

from pdsl.numerics.radau import Stages

_SAFETY = 0.8  # aims below the tolerance, so that few steps are rejected
_MOST_GROWTH = 4.0  # beyond it, the last step's error says little about the next
_WARY_GROWTH = 1.4  # after a breakdown in a young layer, where the iteration fails long before the error is too large
_LEAST_ERROR = float(np.finfo(float).eps) ** 2  # stands for an error of zero, which has no negative power
_MOST_CUT = 0.2  # of a rejected step, since its estimate may be far from asymptotic
# A step that follows a break starts a layer, whose error falls only as the square of the step.
_FIRST_SAFETY = 0.7
_FIRST_MOST_CUT = 0.03
_TELLING = 1e-3  # a step's error, below which it says little about the trend
_MOST_PREDICTED_CUT = 0.6  # one poor estimate must not halve the steps
_MOST_PREDICTED_GROWTH = 1.6  # as a layer heals, steps grow geometrically, and would else stay far below the tolerance
_AIMED_CONTRACTION = 0.3  # of a slow iteration, whose rate grows in proportion to the step
_MOST_ITERATION_CUT = 0.7  # the iteration did converge, so it needs no more
_KEPT = (0.85, 1.3)  # a change in this range is not worth new factors of the Jacobian
_MINUTE = 1e-10  # of the span: the error of a shorter step may be rounding, which must not hold it at its length
_HELD_BACK = (1.5, 2.0)  # the iteration allows less growth than the first, where the error allows more than the second
_STRETCH = 1.1  # a step may be made this much longer, to reach a stop
_SLIVER = 1.7  # steps: a stop that is nearer is reached in two equal ones

FAILED_ITERATION_CUT = 1 / 3  # the contraction improves in proportion
UNRESOLVED_CUT = 0.4  # of a step that hides a peak. It is not a half, so that the new stages fall elsewhere.


class StepSizeController:
    """Chooses the next step from the last one's error and from how quickly its iteration converged.

    `stages` is the order of the error estimate. A `wary` controller lets the steps grow only slowly, and a
    `bold` one expects steps that have been growing to go on.
    """

    def __init__(self, stages: int, span: float, wary: bool, bold: bool = False) -> None:
        """Starts with no earlier error. `span` is the length of the march, beside which a step may be minute."""
        self._order = stages
        self._span = span
        self._most_growth = _WARY_GROWTH if wary else np.inf
        self._most_trend = _MOST_PREDICTED_GROWTH if bold else 1.0
        self._last_error = 0.0
        self.is_held_back = False  # whether the last step was limited by its iteration, and not by its error

    def after_rejection(self, step: float, error: float, follows_a_break: bool) -> float:
        """The step to try after this one has made too large an error, or one that has no value."""
        error = np.inf if np.isnan(error) else error
        if follows_a_break:
            return step * max(_FIRST_SAFETY * error**-0.5, _FIRST_MOST_CUT)
        return step * max(self._elementary(error), _MOST_CUT)

    def predicted_change(self, step: float, error: float, last_step: float | None) -> float:
        """The factor that an accepted step's error allows for the next. `last_step` is None after a break."""
        change = self._elementary(error)
        if last_step is not None and min(error, self._last_error) > _TELLING:
            # Where the steps have been shrinking, as before a front forms, they will go on to.
            trend = step / last_step * (self._last_error / error) ** (1 / self._order)
            change = min(change * min(max(trend, _MOST_PREDICTED_CUT), self._most_trend), _MOST_GROWTH)
        self._last_error = error
        return change

    def next_step(self, step: float, change: float, iteration: Stages) -> float:
        """The step after an accepted one: by the `predicted_change`, as far as the iteration's convergence allows.

        `iteration.rate` is the factor by which Newton's corrections contracted. This also sets `is_held_back`.
        """
        limit = _AIMED_CONTRACTION / iteration.rate if iteration.slow and iteration.rate else np.inf
        self.is_held_back = limit < _HELD_BACK[0] and change > _HELD_BACK[1]
        change = min(change, max(limit, _MOST_ITERATION_CUT), self._most_growth)
        is_kept = _KEPT[0] < change < _KEPT[1] and abs(step / self._span) > _MINUTE
        return step if is_kept else step * change

    @staticmethod
    def worthwhile(step: float, following: float, remaining: float, cost: float) -> float:
        """The `following` step, unless it is longer and saves fewer steps to the next stop than new factors `cost`."""
        saved = remaining / step - remaining / following
        return step if 0 < saved < cost else following

    def _elementary(self, error: float) -> float:
        """The factor that would bring this error just below the tolerance, if it goes as a power of the step."""
        return float(min(_MOST_GROWTH, _SAFETY * max(error, _LEAST_ERROR) ** (-1 / self._order)))


def toward_stop(step: float, remaining: float, is_exact: bool) -> float:
    """The step, fitted to a stop that is near so as to leave no sliver. One that `is_exact` is only ever cut short."""
    if abs(step) * (1 if is_exact else _SLIVER) <= abs(remaining):
        return step
    return remaining if abs(step) * _STRETCH >= abs(remaining) else remaining / 2

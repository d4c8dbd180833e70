"""Refines a network's answers against the equations: by regression on frames, and otherwise by shooting.

A window is a few consecutive frames (time samples) of the fields, and its start is its first time. Shares are the
network's estimates of the unknowns, scaled so that each range is [-1, 1]. Regression minimises the equations' residual
on the window's own values: `smoothing` numbers its derivative filter, and `trust` is the weight of one grid point's
residual. Shooting simulates the window and fits that to the data. A doubt is a reason, as text, to distrust an answer.
"""

from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pdsl.fields.base import Floats
from pdsl.language.errors import ProblemError
from pdsl.numerics.threads import one_blas_thread
from pdsl.solvers.base import Task
from pdsl.solvers.identifiers.calibration import Calibration, chunk_size, is_regressed
from pdsl.solvers.identifiers.equation_residual import EquationResidual
from pdsl.solvers.identifiers.learner import Learner
from pdsl.solvers.identifiers.out_of_distribution import Inference, OutOfDistributionDetector
from pdsl.solvers.identifiers.regression import Regression
from pdsl.solvers.identifiers.shooting import Shooting

_MISFIT = "no values within the ranges make the equations fit it, given its start"
_NOISE_MARGIN = 2.5  # a fit may miss by this many times the noise level, which is estimated only roughly,
_MODEL_MARGIN = 2e-3  # plus this share of the fields' deviation, for the error of the simulation
_RANGE_MARGIN = 1.01  # an estimate may lie this many half ranges from the middle,
_ERROR_MARGIN = 4  # plus this many standard errors
_CHUNKS_SHOT_TOGETHER = 16  # a step of many small ODEs costs little more than a step of few
_SHOOTING_TOL = 1e-5  # a tenth of the least noise that a fit assumes
_UNAIDED_ITERATIONS = 8  # from the middle of the ranges, where the network's answer needs three
_SMOOTHED_TRUST = 0.1  # for each degree of smoothing, after which neighbouring places share their noise


class RefinedAnswers(NamedTuple):
    """For each window: the outputs, their errors, the calibration factors on those, and any reason for doubt."""

    shares: Floats
    errors: Floats
    factors: Any
    doubts: np.ndarray


class Refiner:
    """Improves the network's estimates by fitting them to the equations.

    Call it with windows, their first times and the network's inference on them.
    """

    def __init__(
        self,
        learner: Learner,
        residual: EquationResidual | None,
        calibration: Calibration,
        detector: OutOfDistributionDetector,
    ) -> None:
        """`learner` is the trained network, and `residual` that of the equations on a window, if it can be evaluated.
        `calibration` has the regression's settings and the factors on error bars, and `detector` gives the doubts.
        `chunk_size` is how many windows to refine at once.
        """
        self.learner = learner
        self.design = learner.design
        self.residual = residual
        self.calibration = calibration
        self.detector = detector
        self._regressed = is_regressed(self.design, residual)
        self.chunk_size = chunk_size(self.design) * (1 if self._regressed else _CHUNKS_SHOT_TOGETHER)

    @cached_property
    def _regression(self) -> Regression:
        assert self.residual
        return Regression(self.residual, self.learner.means)

    @cached_property
    def _baseline(self) -> Regression:
        """The regression of `unaided`. Of a series it takes every frame."""
        residual = self.residual if self.design.layout.grid else EquationResidual.of(self.design, self.design.window)
        if residual is None or not set(self.design.targets) <= set(residual.unknowns):
            raise ProblemError("a regression needs every field of the equations on a grid, and targets in them.")
        return Regression(residual, self.learner.means, iterations=_UNAIDED_ITERATIONS)

    @cached_property
    def _shooting(self) -> Shooting:
        return Shooting(self.design, Task(_SHOOTING_TOL, device=str(self.learner.means.device)))

    @one_blas_thread()
    def __call__(self, frames: Floats, starts: Floats, inference: Inference) -> RefinedAnswers:
        return (self._regress if self._regressed else self._shoot)(frames, starts, inference)

    @one_blas_thread()
    def unaided(self, frames: Floats, starts: Floats, smoothing: int) -> Floats:
        """The shares, as (windows, outputs), by regression from the middle of the ranges, with no network."""
        middles = np.zeros((len(frames), len(self.design.weights)))
        tensor = self.learner.tensor
        trust = _SMOOTHED_TRUST**smoothing if self.design.layout.grid else 1.0
        return self._baseline(tensor(frames), tensor(starts), middles, middles + 1, smoothing, trust)

    def _regress(self, frames: Floats, starts: Floats, inference: Inference) -> RefinedAnswers:
        """Refines by regression, with the settings that calibration chose for each window's class of noise."""
        tensor = self.learner.tensor
        shares = inference.shares.copy()
        classes = self.calibration.classes(inference.levels)
        for number, (smoothing, trust) in enumerate(self.calibration.regressions):
            if trust and (some := classes == number).any():
                given = tensor(frames[some]), tensor(starts[some]), shares[some], inference.errors[some]
                shares[some] = self._regression(*given, int(smoothing), trust)
        doubts = self.detector.doubts(replace(inference, shares=shares))
        return RefinedAnswers(shares, inference.errors, self.calibration.refined_factors[classes], doubts)

    def _shoot(self, frames: Floats, starts: Floats, inference: Inference) -> RefinedAnswers:
        """Refines by shooting. A window that cannot be fitted keeps the network's answer, and gets a doubt.

        A fit counts if its RMS misfit is near the window's noise level and its targets are within their ranges. Its
        errors are the fit's own standard errors, so their factor is one.
        """
        fit = self._shooting(frames, starts, inference.shares, inference.errors)
        fits = fit.misfits <= _NOISE_MARGIN * inference.levels + _MODEL_MARGIN
        for name in self.design.targets:
            shares, errors = (part[:, self.design.columns[name]] for part in (fit.shares, fit.errors))
            fits &= (np.abs(shares) <= _RANGE_MARGIN + _ERROR_MARGIN * errors).all(1)
        shares = np.where(fits[:, None], fit.shares, inference.shares)
        return RefinedAnswers(shares, fit.errors, 1.0, np.where(fits, "", _MISFIT))

"""Polishing a network's answers against the equations, in the way that suits its design."""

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
_MISFIT_LIMIT = (2.5, 2e-3)  # times the noise level, plus this share of the fields' deviation
_CHUNKS_SHOT_TOGETHER = 16


class Refined(NamedTuple):
    shares: Floats
    errors: Floats
    factors: Any
    doubts: np.ndarray


class Refiner:
    def __init__(
        self,
        learner: Learner,
        balance: EquationResidual | None,
        calibration: Calibration,
        detector: OutOfDistributionDetector,
    ) -> None:
        self.learner, self.design, self.balance = learner, learner.design, balance
        self.calibration, self.detector = calibration, detector
        self._regressed = is_regressed(self.design, balance)
        self.chunk_size = chunk_size(self.design) * (1 if self._regressed else _CHUNKS_SHOT_TOGETHER)

    @cached_property
    def _regression(self) -> Regression:
        assert self.balance
        return Regression(self.balance, self.learner.means)

    @cached_property
    def _baseline(self) -> Regression:
        """It starts far off and so iterates longer, and it takes every time of a series."""
        balance = self.balance if self.design.layout.grid else EquationResidual.of(self.design, self.design.window)
        if balance is None or not set(self.design.targets) <= set(balance.unknowns):
            raise ProblemError("a regression needs every field of the equations on a grid, and targets in them.")
        return Regression(balance, self.learner.means, iterations=8)

    @cached_property
    def _shooting(self) -> Shooting:
        return Shooting(self.design, Task(1e-5, device=str(self.learner.means.device)))

    @one_blas_thread()
    def __call__(self, frames: Floats, starts: Floats, reading: Inference) -> Refined:
        return (self._regress if self._regressed else self._shoot)(frames, starts, reading)

    @one_blas_thread()
    def unaided(self, frames: Floats, starts: Floats, smoothing: int) -> Floats:
        """The regression from the middle of the ranges, with no network."""
        middles, tensor = np.zeros((len(frames), len(self.design.weights))), self.learner.tensor
        trust = 0.1**smoothing if self.design.layout.grid else 1.0  # neighbouring places share their noise
        return self._baseline(tensor(frames), tensor(starts), middles, middles + 1, smoothing, trust)

    def _regress(self, frames: Floats, starts: Floats, reading: Inference) -> Refined:
        tensor, shares, classes = self.learner.tensor, reading.shares.copy(), self.calibration.classes(reading.levels)
        for number, (smoothing, trust) in enumerate(self.calibration.regressions):
            if trust and (some := classes == number).any():
                given = tensor(frames[some]), tensor(starts[some]), shares[some], reading.errors[some]
                shares[some] = self._regression(*given, int(smoothing), trust)
        doubts = self.detector.doubts(replace(reading, shares=shares))
        return Refined(shares, reading.errors, self.calibration.refined_factors[classes], doubts)

    def _shoot(self, frames: Floats, starts: Floats, reading: Inference) -> Refined:
        polished = self._shooting(frames, starts, reading.shares, reading.errors)
        fits = polished.misfits <= _MISFIT_LIMIT[0] * reading.levels + _MISFIT_LIMIT[1]
        for name in self.design.targets:
            shares, errors = (part[:, self.design.columns[name]] for part in (polished.shares, polished.errors))
            fits &= (np.abs(shares) <= 1.01 + 4 * errors).all(1)
        shares = np.where(fits[:, None], polished.shares, reading.shares)
        return Refined(shares, polished.errors, 1.0, np.where(fits, "", _MISFIT))

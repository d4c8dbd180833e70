"""A forward model for solutions that jump or kink at times which move with the unknowns: events, impulses and delays.

A wide difference would span such a time for many readings, and mistake the jump for a slope. So the differences here
are tiny. The solves at their two ends then take the same decisions, on meshes and steps that follow the jumps smoothly,
and their errors cancel, as in internal numerical differentiation (Bock, Numerical treatment of inverse problems in
chemical reaction kinetics, in Modelling of Chemical Reaction Systems, Springer, 1981).

A reading is a measured value, which the model predicts from the `values` of the unknowns. A bracket is the values with
one constant or coefficient moved down and up. `trials` keeps the solves at and around one set of values.
"""

import numpy as np

from pdsl.compiler.discontinuities.fluxes import differentiated_jumps
from pdsl.fields.base import Floats
from pdsl.language.statement import TIME, Statement
from pdsl.solvers.discretisation.parameter_derivatives import Bracket, Values, brackets
from pdsl.solvers.inverse.black_box import BlackBoxModel, DifferenceTrials

# Of an unknown's size: rounding leaves such a difference eight digits. The second is for when a decision flips.
_STEPS = (1e-6, 1e-7)
_AGREEMENT = 0.01  # of the slopes, between those to either side: a standard error is given to two digits
_JUMP = 10.0  # times tol, of the readings' range: no error of a solve changes a reading by as much


def has_moving_jumps(statement: Statement) -> bool:
    """Whether the solution may jump or kink in time, at places that differ from one trial to the next."""
    has_impulses = any(differentiated_jumps(statement, equation, TIME) for equation in statement.equations)
    return bool(statement.events or statement.delays or has_impulses)


class JumpingModel(BlackBoxModel):
    """Predicts the readings by a whole solve, and their Jacobian by differences that span no jump."""

    def _jacobian(self, values: Values, trials: DifferenceTrials) -> Floats:
        """The sensitivities, as (readings, constants and coefficients). If one is not smooth, all are taken widely."""
        columns = []
        for name in values:
            unknown = self.experiment.statement.unknowns[name]
            for narrowing in zip(*(brackets(unknown, values, step) for step in _STEPS)):
                tries = (self._narrow_slopes(values, bracket, trials) for bracket in narrowing)
                if (column := next((slopes for slopes in tries if slopes is not None), None)) is None:
                    return super()._jacobian(values, trials)
                columns.append(column)
        return np.column_stack(columns)

    def _narrow_slopes(self, values: Values, bracket: Bracket, trials: DifferenceTrials) -> Floats | None:
        """The central differences across a bracket, or None if those to its two sides disagree.

        A reading that lies right at a jump takes the side on which it does not jump.
        """
        slopes = np.array(self._slopes(values, bracket, trials, both=True))
        gaps = np.abs(slopes[0] - slopes[-1])
        readings = self._readings(values, trials)
        has_jumped = gaps * bracket.width > _JUMP * trials.accuracy.tol * np.ptp(readings)
        gentler = np.take_along_axis(slopes, np.abs(slopes).argmin(axis=0)[None], axis=0)[0]
        column = np.where(has_jumped, gentler, slopes.mean(axis=0))
        return column if np.linalg.norm(gaps[~has_jumped]) <= _AGREEMENT * np.linalg.norm(column) else None

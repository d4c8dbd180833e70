"""Opens the band of an unknown function where no reading feels it. The prior alone would vouch for it there.

This is a spike test, as in tomography: a tall, local bump is added at each of some places, to see if the readings move.

A reading is a measured value. An unknown function is a cosine series over a span of each argument, and its band is its
pointwise confidence interval. A root of the covariance is a matrix that, times its transpose, gives it.
"""

import numpy as np

from pdsl.fields.base import Floats
from pdsl.numerics.gauss_newton import triangular
from pdsl.solvers.inverse.scoring import Iterate

_BUMPS = 9  # along each argument, so that neighbours overlap
_WIDTH = 0.1  # of the span
_FELT = 2.0  # standard errors, at which the readings would notice
_SHARPNESS = 4  # the power by which a bump fades as it is felt, so that a well-observed band is left as it is


def with_unobserved_bumps(best: Iterate, covariance_root: Floats) -> Floats:
    """The root of the covariance, widened by each bump that would not move the readings beyond their noise.

    `best` is the fit. Its `reduced_jacobian` takes a change of the coefficients to a vector whose length is the change
    of the readings, in units of their noise.
    """
    space = best.problem.space
    rows = [covariance_root.T]
    for name in space.expansions:
        bumps = _bumps(best, name)
        felt = np.linalg.norm(bumps @ best.reduced_jacobian[:, space.columns[name]].T, axis=1, keepdims=True)
        added = np.zeros((len(bumps), space.size))
        added[:, space.columns[name]] = bumps / (1 + (felt / _FELT) ** _SHARPNESS)
        rows.append(added)
    return triangular(np.vstack(rows)).T.copy() if space.expansions else covariance_root


def _bumps(best: Iterate, name: str) -> Floats:
    """The series' coefficients of Gaussian bumps on a grid over the function's spans, as (bumps, coefficients).

    A bump's height is much of the function's range if it has one, and otherwise the function's RMS size.
    """
    unknown = best.problem.space.unknowns[name]
    expansion = best.prediction.values[name]
    centres = np.ix_(*(np.linspace(span.lower, span.upper, _BUMPS) for span in expansion.spans))
    design = expansion.design([0] * len(centres), *centres).reshape(-1, expansion.size)
    bumps = design * expansion.variances([_WIDTH] * len(centres))
    bumps /= (bumps * design).sum(1, keepdims=True)
    if unknown.bounded:  # a series of one spans much of a range
        return np.asarray(bumps)
    relative_values = np.sign(unknown.guess) + design @ expansion.coefficients.ravel()
    return np.asarray(bumps * np.sqrt(np.mean(np.square(relative_values))))

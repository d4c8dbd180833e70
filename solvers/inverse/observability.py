"""Where no reading feels an unknown function, its band opens. The prior alone would vouch for it there."""

import numpy as np

from pdsl.fields.base import Floats
from pdsl.solvers.inverse.forward_model import triangular
from pdsl.solvers.inverse.scoring import Iterate

_BUMPS = 9  # along each argument
_WIDTH = 0.1  # of the span
_FELT = 2.0  # standard errors


def with_unobserved_modes(local: Iterate, root: Floats) -> Floats:
    """The root of the covariance, with that of every tall, local bump which the readings would not notice."""
    space, added = local.objective.space, []
    for name in space.expansions:
        expansion, columns = local.prediction.values[name], space.columns[name]
        places = np.ix_(*(np.linspace(span.lower, span.upper, _BUMPS) for span in expansion.spans))
        design = expansion.design([0] * len(places), *places).reshape(-1, expansion.size)
        bumps = design * expansion.variances([_WIDTH] * len(places))
        bumps /= (bumps * design).sum(1, keepdims=True)
        if not (unknown := space.unknowns[name]).bounded:  # a series of 1 spans much of a range; here its size must do
            bumps *= np.sqrt(np.mean(np.square(np.sign(unknown.guess) + design @ local.place[columns])))
        felt = np.linalg.norm(bumps @ local.root[:, columns].T, axis=1, keepdims=True) / _FELT
        added.append(np.zeros((len(bumps), space.size)))
        added[-1][:, columns] = bumps / (1 + felt**4)
    return triangular(np.vstack([root.T, *added])).T.copy() if added else root

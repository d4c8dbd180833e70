"""Looks along lines through any solution for a peak too narrow for scattered points to find."""

from collections.abc import Mapping

import numpy as np

from pdsl.compiler.evaluation import evaluate, inside
from pdsl.compiler.hidden import HiddenPeaks, inputs_of
from pdsl.compiler.probes import scattered
from pdsl.fields.base import Field, Floats
from pdsl.language.statement import Relation, Statement
from pdsl.numerics.cells import Cells
from pdsl.numerics.polynomials import composite_gauss, gauss

_CELLS = 2048  # on all lines together
_LINES = 8
_NODES = 4


def too_narrow(statement: Statement, fields: Mapping[str, Field]) -> Relation | None:
    """A relation with a term of the solution that peaks over less than about a thousandth of the domain."""
    for relation in statement.relations:
        inputs = inputs_of(statement, [relation.residual])
        if relation.surface or not (peaks := HiddenPeaks(statement, [relation.residual], inputs)):
            continue
        lines = _LINES if len(relation.free) > 1 else 1
        cells = Cells([lines, _CELLS // lines], [(0.0,), tuple(gauss(_NODES)[0])])
        for name in relation.free:
            points: dict[str, Floats] = {c: places[:, None] for c, places in scattered(statement, lines).items()}
            points |= {c: np.array(place) for c, place in relation.fixed.items()}
            points[name] = composite_gauss(np.linspace(*statement.domain[name], cells.counts[1] + 1), _NODES)[0]
            values = [evaluate(statement, item if item in peaks.reads else 0, fields, points) for item in inputs]
            holds = inside(statement, points) & (evaluate(statement, relation.where, fields, points) > 0)
            if np.any((peaks.missed(cells, values) >= 0) & (cells.extremes(cells.split(holds.astype(float)))[0] > 0)):
                return relation
    return None

"""The times at which a march's steps must end, as far as they are known before it starts.

A march is an integration in time, or along the coordinate that plays its part. A break is a time at which the data jump
or kink. A stop is any time at which a step must end, breaks included. An event's level is positive where its inequality
holds. `If(level, a, b)` is a where its level is positive, and b elsewhere.
"""

from collections.abc import Sequence

import numpy as np
import sympy

from pdsl.compiler.auxiliary_fields import delayed_values
from pdsl.compiler.discontinuities.breaks import breaks, merged_edges, slightly_early, with_breaks
from pdsl.compiler.lengthscales.features import feature_edges
from pdsl.compiler.plan import Plan
from pdsl.fields.base import Floats
from pdsl.language.symbols import If
from pdsl.solvers.transient.clock import in_pairs, with_stops

_MANY_STOPS = 100  # as a moving source makes: then they, and not the error, would set the cost


def breaks_and_stops(plan: Plan, forced: Sequence[float] | Floats) -> tuple[list[float], list[float]]:
    """Both lists in the order of the march, with its ends. No step between two stops can stride over a pulse.

    `forced` are further stops. Events that time alone sets off are breaks, so that they happen at exactly their times.
    """
    assert plan.march
    statement = plan.statement
    name = plan.march.coordinate
    edges = np.union1d(statement.domain[name], breaks(statement)[name])
    stops = feature_edges(statement)[name]
    if plan.grid and len(stops) > _MANY_STOPS:
        stops = np.union1d(in_pairs(stops), edges)
    timed = [If(event.level, 1, 0) for event in statement.events]
    timed += [value.time for value in delayed_values(statement).values()]
    if timed:
        more = with_breaks(statement, sympy.Tuple(*timed), {name: edges})[name]
        edges = merged_edges(edges, slightly_early(more[1:-1]))
        stops = merged_edges(edges, stops)
    direction = 1 if plan.march.end > plan.march.start else -1
    return edges[::direction].tolist(), with_stops(stops, forced)[::direction].tolist()

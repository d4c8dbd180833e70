"""The collocation points that a user's options prescribe."""

from math import ceil

from pdsl.compiler.residuals.batch import CollocationBatch
from pdsl.compiler.residuals.lowering import points_for_a_condition
from pdsl.language.statement import TIME
from pdsl.solvers.neural.collocation import AdaptiveCollocation
from pdsl.solvers.neural.methods import Pinn

DRAWN_PEAKS = 64  # places that are drawn by the residual in each round, since a dense network has no units to follow

_POINTS_PER_WEIGHT = 2  # where the options leave their number open


def stated_points(options: Pinn, points: AdaptiveCollocation, weights: int) -> CollocationBatch:
    """Points for a round of training that many weights, in the numbers, spacing and weighting that are asked for."""
    statement = points.statement
    inner = options.points or _POINTS_PER_WEIGHT * weights
    initial = [TIME in relation.fixed for relation in statement.conditions]
    usual = points_for_a_condition(inner)
    on_faces = ceil((options.boundary_points or 0) / max(1, initial.count(False))) or usual
    counts = [inner] * len(statement.equations)
    counts += [(options.initial_points or usual) if at_start else on_faces for at_start in initial]
    boxes = points.peaks if options.sampling == "adaptive" else None
    return points.residuals.sample(counts, points.random, boxes, options.sampling, weighted=options.weighted)

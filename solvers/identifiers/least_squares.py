"""Gauss-Newton for a batch of small fits, each with its own noise, which is estimated along the way."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pdsl.fields.base import Floats

Predict = Callable[[np.ndarray, Floats], Floats]  # (members, (copies, members, size)) -> (members, ..., fields, copies)

_ITERATIONS = 60
_REWEIGHTINGS = 8  # then the noise is fixed, as two mixes of it can take turns for ever
_SETTLED = 0.02  # a step's squared length, in standard errors
_KNEES = np.array([1e3, 1, 0.3, 0.1, 0.03, 0.01])  # of a field's deviation: above it, noise grows with the value
_LEAST_NOISE = 1e-4  # of a field's deviation, for the error of the simulation


@dataclass(frozen=True)
class Optimum:
    places: Floats
    covariances: Floats
    misfits: Floats  # RMS, relative to the fields' deviations; infinite where the fit did not settle


def noise_weights(misses: Floats, fitted: Floats, determined: Floats) -> Floats:
    """By the likeliest mix of additive and proportional noise. Arrays are (members, readings, fields), scaled.

    `determined` counts the unknowns that the readings decide, and not the prior.
    """
    shapes = np.square(fitted) + np.square(_KNEES)[:, None, None, None]
    freedom = misses[0].size / np.maximum(misses[0].size - determined[:, None, None], 1)
    variances = shapes * (np.square(misses) / shapes).mean(2, keepdims=True) * freedom + _LEAST_NOISE**2
    costs = np.log(variances).sum((2, 3))
    costs[0] -= 4  # additive noise, unless the readings speak clearly against it
    return variances[costs.argmin(0), np.arange(len(misses))] ** -0.5


def minimise(
    predict: Predict, readings: Floats, start: Floats, centres: Floats, doubts: Floats, nudge: float
) -> Optimum:
    """`readings` are divided by their fields' deviations, as predictions are. The prior is normal about `centres`."""
    count, size = start.shape
    readings = readings.reshape(count, -1, readings.shape[-1])
    places, steps, costs = start.copy(), np.zeros_like(start), np.full(count, np.inf)
    weights, misfits = np.ones_like(readings), np.full(count, np.inf)
    normals, covariances = (np.tile(np.diag(doubts**power), (count, 1, 1)) for power in (-2, 2))
    members = np.arange(count)

    def cost(who: np.ndarray, misses: Floats, where: Floats) -> Floats:
        return np.square(misses * weights[who]).sum((1, 2)) + np.square((where - centres[who]) / doubts).sum(1)

    for count_so_far in range(_ITERATIONS):
        trials = places[members] + steps[members]
        values = predict(members, trials + nudge * np.eye(size + 1, size, -1)[:, None])
        values = values.reshape(len(members), *readings.shape[1:], size + 1)
        misses = values[..., 0] - readings[members]
        better = (cost(members, misses, trials) < costs[members]) & np.isfinite(values).all((1, 2, 3))
        steps[members[~better]] /= 4
        if (moved := members[better]).size:
            values, misses, places[moved] = values[better], misses[better], trials[better]
            if count_so_far < _REWEIGHTINGS:
                determined = size - np.einsum("mii->mi", covariances[moved]) @ doubts**-2
                weights[moved] = noise_weights(misses, values[..., 0], determined)
            costs[moved], misfits[moved] = cost(moved, misses, places[moved]), np.sqrt(np.square(misses).mean((1, 2)))
            slopes = ((values[..., 1:] - values[..., :1]) * (weights[moved, ..., None] / nudge)).reshape(
                len(moved), -1, size
            )
            normals[moved] = slopes.mT @ slopes + np.diag(doubts**-2)
            gradients = slopes.mT @ (misses * weights[moved]).reshape(len(moved), -1, 1)
            gradients += ((places[moved] - centres[moved]) / doubts**2)[:, :, None]
            covariances[moved] = _inverted(normals[moved])
            steps[moved] = -(covariances[moved] @ gradients)[:, :, 0]
        lengths = np.einsum("mi,mij,mj->m", steps[members], normals[members], steps[members])
        if not (members := members[lengths > _SETTLED]).size:
            break
    misfits[members] = np.inf
    steps[members] = 0
    return Optimum(places + steps, covariances, misfits)


def _inverted(normals: Floats) -> Floats:
    scales = np.einsum("mii->mi", normals) ** -0.5
    both = scales[:, :, None] * scales[:, None]
    return np.linalg.inv(normals * both + 1e-13 * np.eye(normals.shape[1])) * both

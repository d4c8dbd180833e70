"""Read a grid solution at scattered points, so accurately that the error measured is the grid's own."""

import numpy as np
from scipy import fft, interpolate


def trigonometric(axes, values, *coordinates):
    """Interpolate on a uniform periodic grid of one or two axes."""
    waves = [
        np.exp(2j * np.pi * np.outer(x - axis[0], fft.fftfreq(len(axis), axis[1] - axis[0])))
        for axis, x in zip(axes, coordinates)
    ]
    summed = waves[0] @ fft.fftn(values, norm="forward")
    return (summed if len(axes) == 1 else (summed * waves[1]).sum(axis=1)).real


def spline(axes, values, x, y):
    """Interpolate on the cell centres of the unit square."""
    return interpolate.RectBivariateSpline(*axes, values, bbox=[0, 1, 0, 1], kx=5, ky=5).ev(x, y)


def in_time(interpolant, axes, frames, *coordinates):
    """Interpolate in space alone. Time is the last coordinate, and each of its values has a frame, in order.

    A frame may hold several fields along a first axis, and then the result has a column for each.
    """
    *space, t = coordinates
    places, values = [], []
    for time, frame in zip(np.unique(t), frames, strict=True):
        now = np.flatnonzero(t == time)
        fields = np.reshape(frame, (-1, *map(len, axes)))
        places.append(now)
        values.append(np.column_stack([interpolant(axes, field, *(x[now] for x in space)) for field in fields]))
    return np.concatenate(values)[np.argsort(np.concatenate(places))].squeeze()

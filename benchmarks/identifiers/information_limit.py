"""The error that the frames of `ablations plate` allow, whatever reads them.

    python -m benchmarks.identifiers.information_limit [--grid 64]

It is that of the posterior mean under the very prior that draws the plates, in the model linearised about each true
plate (the Laplace approximation). The model is solved here by explicit differences, with
its derivatives by the coefficients of r's series, so that it shares nothing with a fit.
"""

import argparse
import math

import numpy as np

import pdsl
from benchmarks.identifiers.ablations import NEW_RUNS, WINDOW
from pdsl.solvers.batches.draws import draw
from tutorials.common import print_table

DT = 0.002
NOISES = (0.01, 0.05)
NOISE_DRAWS = 100
NEGLIGIBLE = 2e-3  # of the largest prior deviation: such terms are taken as known
MARGIN = 0.1  # of the side
INNER = (slice(1, -1), slice(1, -1))


def laplacian(values):
    neighbours = values[2:, 1:-1] + values[:-2, 1:-1] + values[1:-1, 2:] + values[1:-1, :-2]
    return (neighbours - 4 * values[INNER]) * (len(values) - 1) ** 2


def information(start, r, slopes):
    """Fisher's matrix of one window under a proportional noise of one. `slopes` are r's by the coefficients."""
    substeps = math.ceil(4 * DT * (len(r) - 1) ** 2)  # stable, since r is below one
    step = DT / substeps
    u, tangents, total = start.copy(), np.zeros_like(slopes), 0
    for _ in range(WINDOW - 1):
        for _ in range(substeps):
            curvature = laplacian(u)
            tangents[INNER] += step * (r[INNER][..., None] * laplacian(tangents) + slopes[INNER] * curvature[..., None])
            inner = u[INNER] + step * r[INNER] * curvature
            u += 2 * step
            u[INNER] = inner
        jacobian = (tangents / u[..., None]).reshape(u.size, -1)
        total += jacobian.T @ jacobian
    return total


def main(grid):
    statement = pdsl.Problem.load("learn_diffusivity").statement
    unknown = statement.unknowns["r"]
    stream = np.random.SeedSequence(1).spawn(2)[0]  # that of `simulate(seed=1)`
    series = draw(statement, {"x": (0, 1), "y": (0, 1)}, NEW_RUNS, stream)["r"]
    deviations = np.sqrt(series.variances([unknown.length] * 2))
    kept = deviations > NEGLIGIBLE * deviations.max()
    x, y = np.meshgrid(*[np.linspace(0, 1, grid)] * 2, indexing="ij")
    basis = series.design([0, 0], x, y)
    places = {"the plate": x >= 0, "without a margin": np.maximum(abs(x - 0.5), abs(y - 0.5)) < 0.5 - MARGIN}
    middle, half = unknown.band
    generator = np.random.default_rng(0)
    errors = {(noise, name): [] for noise in NOISES for name in places}
    for coefficients in series.coefficients.reshape(NEW_RUNS, -1):
        share = np.tanh(basis @ coefficients)
        r = middle + half * share
        slopes = half * (1 - share**2)[..., None] * (basis * deviations)[..., kept]
        powers, directions = np.linalg.eigh(information(x**2 + y**2, r, slopes))
        truth = directions.T @ (coefficients / deviations)[kept]
        for noise in NOISES:
            gains = np.sqrt(powers.clip(0)) / noise
            misses = (gains * generator.standard_normal((NOISE_DRAWS, len(gains))) - truth) / (1 + gains**2)
            maps = slopes @ (directions @ misses.T)
            for name, where in places.items():
                errors[noise, name].append(np.linalg.norm(maps[where], axis=0).mean() / np.linalg.norm(r[where]))
    rows = [[f"{noise:.0%}", name, np.mean(own), min(own), max(own)] for (noise, name), own in errors.items()]
    print_table("The least relative error in r", ["noise", "over", "mean", "best plate", "worst plate"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--grid", type=int, default=64)
    main(parser.parse_args().grid)

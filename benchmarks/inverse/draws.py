"""What the studies of coverage share: their options, and their loop over draws of the noise."""

import argparse
from contextlib import suppress

import numpy as np

from pdsl import PdslError


def options(description, kinds):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", default=list(kinds))
    parser.add_argument("--draws", type=int, default=200)
    return parser


def unrefused(fit, draws):
    """What `fit` returns for each of so many seeded generators, but for those whose data pdsl refuses."""
    results = []
    for seed in range(draws):
        with suppress(PdslError):
            results.append(fit(np.random.default_rng(seed)))
    return results

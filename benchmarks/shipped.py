"""The shipped equations, beside another checkout. Run as `python -m benchmarks.shipped FOLDER [NAME ...]`.

By default they are the solves and fits that both checkouts ship, in a box of up to three dimensions, but for flows.
On the rest, older commits train a network for minutes.

A time is the processor's, for reading, compiling, solving and checking, in a process that has solved two other problems
and so has its imports behind it. The two checkouts take turns, and each ratio is of the medians of three.
"""

import os
import statistics
import subprocess
import sys
from pathlib import Path

import pdsl
from pdsl import equations
from pdsl.results.vectors import velocity_of
from tutorials.common import print_table

ROUNDS = 3
TIMING = """
import gc, sys, time
import pdsl

warm = {"fields": "w", "equations": "laplace(w) = exp(w)", "conditions": "w = 0 on boundary"}
pdsl.Problem(domain={"a": [0, 1], "b": [0, 1]}, **warm).solve()
warm |= {"equations": "w_t = w_aa + sin(w)", "conditions": ["w = a on boundary", "w(a, 0) = a"]}
pdsl.Problem(domain={"a": [0, 1], "t": [0, 1]}, **warm).solve()
for name in sys.argv[1:]:
    gc.collect()  # else a collection that earlier solves made due would fall on this one
    began = time.process_time()
    pdsl.Problem.load(name).solve(max_seconds=300)
    print(time.process_time() - began)
"""


def seconds(checkout, names):
    environment = os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", TIMING, *names]
    return list(map(float, subprocess.check_output(command, cwd=checkout, env=environment).split()))


def is_comparable(name, other):
    statement = pdsl.Problem.load(name).statement
    is_solvable = not statement.unknowns or statement.data is not None
    is_in_both = Path(other, "pdsl", "equations", f"{name}.yaml").exists()
    return is_in_both and is_solvable and statement.is_box and len(statement.space) <= 3 and not velocity_of(statement)


def main(other, *names):
    names = names or [name for name in equations.names() if is_comparable(name, other)]
    checkouts = Path(other).absolute(), Path(__file__).parents[1]
    rounds = [[seconds(checkout, names) for checkout in checkouts] for _ in range(ROUNDS)]
    theirs, ours = ([statistics.median(times) for times in zip(*side)] for side in zip(*rounds))
    ratios = [own / other for own, other in zip(ours, theirs)]
    rows = [[name, f"{ratio:.2f}"] for name, ratio in zip(names, ratios)]
    rows.append(["median of the ratios", f"{statistics.median(ratios):.2f}"])
    rows.append(["ratio of the medians", f"{statistics.median(ours) / statistics.median(theirs):.2f}"])
    print_table("This checkout's time over the other's", ["equation", "ratio"], rows)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(*sys.argv[1:])

"""The processor time from an equation file to a checked solution, as a system of ODEs grows.

    python benchmarks/large_systems.py [SIZE ...]

The system is a ring of reactions, with a field, a parameter, a defined rate, an equation and a condition for each.
It conserves the sum of its fields, whose drift is shown. The largest size, 20000, takes some ten minutes.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import pdsl


def ring(size: int) -> str:
    """The text of the equation file."""
    members = range(size)
    lines = ["domain: {t: [0, 1]}", f"fields: [{', '.join(f'y{i}' for i in members)}]"]
    lines += ["parameters:", *(f"  k{i}: {1 + i % 7 / 7}" for i in members)]
    lines += ["define:", *(f"  r{i}: k{i}*y{i}/(1 + y{i})" for i in members)]
    lines += ["equations:", *(f"  - y{i}' = r{(i - 1) % size} - r{i}" for i in members)]
    lines += ["conditions:", *(f"  - y{i}(0) = {1 + i % 5}" for i in members)]
    return "\n".join(lines)


def measured(size: int) -> str:
    """Loads and solves one system, and returns its row of the table."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "ring.yaml"
        file.write_text(ring(size))
        began = time.process_time()
        problem = pdsl.Problem.load(file)
    loaded = time.process_time()
    solution = problem.solve(max_seconds=7200)
    solved = time.process_time()
    first, last = sum(field.on_grid([np.array([0.0, 1.0])]) for field in solution.fields.values())
    each = 1000 * (solved - began) / size
    return f"{size:>9} {loaded - began:>8.2f} {solved - loaded:>9.2f} {each:>17.1f} {abs(last / first - 1):>8.0e}"


if __name__ == "__main__":
    measured(3)  # pays for the imports
    print("equations   load s   solve s   ms per equation    drift")
    for size in map(int, sys.argv[1:] or (200, 2000)):
        print(measured(size), flush=True)

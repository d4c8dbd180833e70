"""What the tutorials share: their command line, their tables, and a way to run a fixed recipe."""

import argparse
from pathlib import Path

import pdsl


def options(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--quick", action="store_true", help="seconds instead of the full study, with far less training"
    )
    parser.add_argument("--output", type=Path, default=Path(), metavar="FOLDER", help="for the pictures")
    return parser


def print_table(title, header, rows):
    cells = [header, *([f"{cell:.2g}" if isinstance(cell, float) else str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    print(f"\n{title}")
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip(), flush=True)


def best_attempt(problem, method, **settings):
    """A recipe with a fixed number of steps may miss any tol, and its result is still wanted for the comparison."""
    try:
        return problem.solve(method, **{"max_seconds": 86_400, **settings})
    except pdsl.ConvergenceError as error:
        if error.solution is None:
            raise
        return error.solution


def kept_identifier(path, problem, method, **settings):
    """Trains only if the file is not there, so that a study can be continued."""
    if not path.exists():
        problem.train(method, **settings).save(path)
    return pdsl.load(path)

"""Solves eleven problems of the PINNacle benchmark (Hao et al., 2024) with nothing but `tol`.

    python -m benchmarks.pinnacle [NAME ...] [--method pinn auto] [--seconds 120]

The true error is given where the problem has a closed form. Otherwise the estimate is all that is known.
"""

import argparse
import time
from pathlib import Path

import pdsl

FOLDER = Path(__file__).parent
NAMES = sorted(path.stem for path in FOLDER.glob("*.yaml"))


def attempt(name, method, tol, seconds):
    """Whether the problem was solved, and a line that says how it went."""
    began = time.process_time()
    try:
        solution = pdsl.Problem.load(FOLDER / f"{name}.yaml").solve(method, tol=tol, max_seconds=seconds)
    except pdsl.PdslError as error:
        return False, f"{time.process_time() - began:6.1f} s  {str(error).splitlines()[0]}"
    report = solution.report
    line = f"{time.process_time() - began:6.1f} s  {report.method}, estimate {solution.error_estimate:.1e}"
    return True, line + ("" if solution.true_error is None else f", true error {solution.true_error:.1e}")


def main(names, methods, tol, seconds):
    for method in methods:
        solved = 0
        for name in names or NAMES:
            is_solved, line = attempt(name, method, tol, seconds)
            solved += is_solved
            print(f"{name:21} {method:5} {line}", flush=True)
        print(f"{method} solved {solved} of {len(names or NAMES)} to {tol:g}, given {seconds:g} s each.\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NAMES))
    parser.add_argument("--method", nargs="+", default=["pinn", "auto"], dest="methods")
    parser.add_argument("--tol", type=float, default=1e-3)
    parser.add_argument("--seconds", type=float, default=10, help="for each solve (default 10)")
    given = parser.parse_args()
    if unknown := set(given.names) - set(NAMES):
        parser.error(f"there is no problem {', '.join(sorted(unknown))}")
    main(**vars(given))

"""Time pdsl beside its peers, to the same true error.

Peers are installed on first use under .peers/, or under the folder that PDSL_PEERS names.
"""

import argparse
import math
import sys
from pathlib import Path

from benchmarks import report
from benchmarks.compare import time_ours, time_peer
from benchmarks.comparisons import COMPARISONS
from benchmarks.measure import Bench

FILTERS = ("suite", "problem", "peer")


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    for name in FILTERS:
        choices = sorted({getattr(comparison, name) for comparison in COMPARISONS})
        parser.add_argument(
            f"--{name}", nargs="+", choices=choices, default=choices, metavar="NAME", help=", ".join(choices)
        )
    parser.add_argument("--seeds", type=count, default=3, help="trials behind each median (default 3)")
    parser.add_argument("--slow-seeds", type=count, default=1, help="the same for DeepXDE (default 1)")
    parser.add_argument("--cap", type=float, default=600.0, metavar="SECONDS", help="limit on a trial (default 600)")
    parser.add_argument("--reuse", action="store_true", help="take the peers' stored curves of the same set-up and cap")
    parser.add_argument("--peers-only", action="store_true", help="do not run pdsl")
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results", metavar="FOLDER")
    return parser.parse_args()


def count(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main():
    options = parse_arguments()
    chosen = [c for c in COMPARISONS if all(getattr(c, name) in getattr(options, name) for name in FILTERS)]
    if not chosen:
        sys.exit("No comparison matches all of these filters.")
    bench = Bench(options.output.absolute(), options.cap, options.reuse)
    outcomes = []
    for comparison in chosen:
        outcome = time_peer(comparison, bench, options.slow_seeds if comparison.slow else options.seeds)
        outcomes.append(outcome if options.peers_only else time_ours(outcome, bench, options.seeds))
    print(report.write(outcomes, bench.folder))
    print(f"The curves, tables and figure are in {bench.folder}", file=sys.stderr)
    return int(any(math.inf in (outcome.peer_seconds, outcome.our_seconds) for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())

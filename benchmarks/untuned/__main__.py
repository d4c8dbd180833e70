"""Runs every method on every problem of a folder with its defaults, and tallies the outcomes."""

import argparse
import importlib
import json
import sys
import zlib
from collections import Counter
from pathlib import Path
from typing import Any

from benchmarks.untuned.run import CRASH, DECLINED, INTERFACES, OUTCOMES, REACHED, WRONG, run

HERE = Path(__file__).parent
METHODS = ("fd", "ednn", "ednn-sav", "pinn", "lagaris", "auto")
_SHARED = ("torch", "xarray", "h5netcdf", "typer", "pdsl.solvers.solving")  # imported once, and charged to no run


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.untuned", description=__doc__)
    parser.add_argument("problems", nargs="*", help="names of files, without .yaml; all by default")
    parser.add_argument("--folder", default=".", help="a folder of problems, or a subfolder of the set such as later")
    parser.add_argument("--method", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--interface", choices=INTERFACES, help="by default the runs take turns")
    parser.add_argument("--limit", type=float, default=40, help="CPU seconds for each run")
    parser.add_argument("--cache", type=Path, default=HERE.parent / "results" / "untuned.jsonl")
    parser.add_argument("--again", choices=["all", "failed"], help="repeat these runs, although they are in the cache")
    options = parser.parse_args()
    folder = Path(options.folder) if options.folder != "." and Path(options.folder).is_dir() else HERE / options.folder
    paths = [folder / f"{name}.yaml" for name in options.problems] or sorted(folder.glob("*.yaml"))
    if not paths or not all(path.is_file() for path in paths):
        parser.error(f"no such problems in {folder}")
    for module in _SHARED:
        importlib.import_module(module)
    options.cache.parent.mkdir(parents=True, exist_ok=True)
    options.cache.touch()
    cached = {(row["problem"], row["method"]): row for row in map(json.loads, options.cache.read_text().splitlines())}
    rows = []
    for method in options.method:
        for path in paths:
            row = cached.get((path.stem, method))
            if not row or options.again == "all" or (options.again and row["outcome"] != REACHED):
                turn = zlib.crc32(path.stem.encode()) + METHODS.index(method)
                interface = options.interface or INTERFACES[turn % len(INTERFACES)]
                row = {"problem": path.stem, "method": method, "interface": interface}
                row |= run(path, method, interface, options.limit)
                with options.cache.open("a") as cache:
                    print(json.dumps(row), file=cache)
            rows.append(row)
            print(
                "{problem:22} {method:8} {interface:7} {outcome:11} {seconds:5.1f} s  {note}".format(**row), flush=True
            )
    print(_tally(rows))
    return int(any(row["outcome"] in (CRASH, WRONG) for row in rows))


def _tally(rows: list[dict[str, Any]]) -> str:
    table = [["method", *OUTCOMES, "share reached"], ["---"] * (len(OUTCOMES) + 2)]
    for method in [*dict.fromkeys(row["method"] for row in rows), "all"]:
        counts = Counter(row["outcome"] for row in rows if method in (row["method"], "all"))
        share = counts[REACHED] / max(counts.total() - counts[DECLINED], 1)
        table.append([method, *(str(counts[outcome]) for outcome in OUTCOMES), f"{share:.0%}"])
    return "\n" + "\n".join(f"| {' | '.join(line)} |" for line in table)


if __name__ == "__main__":
    sys.exit(main())

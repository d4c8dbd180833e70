"""How the time to load, solve and check grows with the rows of a table that drives a problem, read from a CSV file.

The table is an hourly temperature with a daily swing and a random drift, so that its slope jumps at every row.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from scipy.signal import lfilter

import pdsl

DRIVEN = {
    "body": {"domain": {}, "equations": "T' = (air(t) - T)/5", "conditions": "T(0) = 10"},
    "wall": {
        "domain": {"x": [0, 0.3]},
        "equations": "T_t = 0.002*T_xx",
        "conditions": ["T(x, 0) = 10", "T(0, t) = air(t)", "T(0.3, t) = 10"],
    },
}


def seconds(name, rows, folder):
    hours = np.arange(rows)
    drift = lfilter([1], [1, -0.98], 0.3 * np.random.default_rng(0).standard_normal(rows))
    air = 10 + 5 * np.sin(2 * np.pi * hours / 24) + drift - drift[0]
    file = Path(folder, "air.csv")
    np.savetxt(file, np.column_stack([hours, air]), "%.10g", ",", header="t,air", comments="")
    keys = DRIVEN[name] | {"domain": DRIVEN[name]["domain"] | {"t": [0, rows - 1]}}
    began = time.process_time()
    pdsl.Problem(**keys, fields="T", tables={"air": str(file)}).solve(max_seconds=3600)
    return time.process_time() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(DRIVEN))
    parser.add_argument("--rows", type=int, default=10_000)
    arguments = parser.parse_args()
    rows = arguments.rows
    print(f"| problem | {rows:,} rows (s of CPU) | {10 * rows:,} rows | ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.names:
            seconds(name, rows // 10, folder)  # so that imports are not timed
            short, long = (seconds(name, count, folder) for count in (rows, 10 * rows))
            print(f"| `{name}` | {short:.2f} | {long:.2f} | {long / short:.1f} |", flush=True)


if __name__ == "__main__":
    main()

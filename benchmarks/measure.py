"""Run trials, each in a process of its own, and store their curves."""

import hashlib
import json
import math
import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from benchmarks.environments import ROOT, python_for
from benchmarks.problems import PROBLEMS

SOURCES = Path(__file__).parent
GRACE_SECONDS = 120  # For what the cap does not count: imports, and measuring errors.


@dataclass
class Bench:
    folder: Path
    cap: float
    reuse: bool
    _fresh: set[Path] = field(default_factory=set)

    def curve(self, entry, problem, seed, target=None, cap=math.inf):
        """Return the (seconds, true error) pairs of one trial, or none if it failed."""
        job = {"runner": entry.runner, "setup": entry.setup, "threads": entry.threads}
        job |= {"problem": problem, "seed": seed, "target": target, "cap": min(cap, self.cap)}
        path = self.folder / "curves" / f"{problem}-{entry.runner}-{seed}-{_digest(json.dumps(job))}.json"
        reusable = self.reuse and not entry.runner.startswith("pdsl") and path.exists()
        if not reusable and path not in self._fresh:
            self._run(job, path)
            self._fresh.add(path)
        curve = json.loads(path.read_text())["curve"] if path.exists() else []
        outcome = "{1:.1e} in {0:.3g} s".format(*curve[-1]) if curve else f"failed, see {path.with_suffix('.log')}"
        print(f"{problem}, {entry.runner}, seed {seed}: {outcome}", file=sys.stderr)
        return curve

    def _run(self, job, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        command = [
            python_for(job["runner"]),
            "-m",
            "benchmarks.trial",
            json.dumps(job),
            self._probe(job["problem"]),
            path,
        ]
        threads = {"OMP_NUM_THREADS": str(job["threads"])} if job["threads"] else {}
        inherited = {name: value for name, value in os.environ.items() if name != "GOMP_SPINCOUNT"}  # pdsl's choice
        with path.with_suffix(".log").open("w") as log:
            try:
                subprocess.run(
                    command,
                    cwd=ROOT,
                    env=inherited | threads,
                    stdout=log,
                    stderr=log,
                    timeout=job["cap"] + GRACE_SECONDS,
                )
            except subprocess.TimeoutExpired:
                log.write("Stopped at the time cap.\n")

    def _probe(self, name):
        """Return a file of a problem's points and true values. It is made again if the code behind it changes."""
        code = "".join((SOURCES / module).read_text() for module in ("problems.py", "truths.py", "interpolation.py"))
        path = self.folder / "truths" / f"{name}-{_digest(code)}.npz"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            points = PROBLEMS[name].probe()
            np.savez(path, points=points, truth=PROBLEMS[name].truth(*points))
        return path


def _digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:8]

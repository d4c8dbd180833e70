"""Whole jobs from Python, from a file and from the command line. Run as `python -m benchmarks.interfaces [NAME ...]`.

Each job has a usual size, and one that is ten times that. Times are the processor's, and the unit is one `fd` solve of
the README's slab. Only those of the command line include imports.
"""

import contextlib
import resource
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import yaml

import pdsl
from benchmarks.features import chain, seconds, unit_seconds
from tutorials.common import print_table


@dataclass(frozen=True)
class Job:
    """The keys of a problem, what is done with it in Python, and the command that does the same with `FILE`."""

    keys: dict
    action: Callable = pdsl.Problem.solve
    command: str = "solve FILE"


def logged(columns):
    """Writes a logger's file, with noise in all but the times."""
    rows = np.column_stack(list(columns.values()))
    rows[:, 1:] += 0.01 * np.random.default_rng(0).standard_normal(rows[:, 1:].shape)
    np.savetxt("log.csv", rows, "%.7g", ",", header=",".join(columns), comments="")
    return "log.csv"


def rod(end, warm_side="80", **keys):
    conditions = ["T(x, 0) = 20", f"T(0, t) = {warm_side}", "T_x(0.1, t) = 0"]
    domain = {"x": [0, 0.1], "t": [0, end]}
    return {"domain": domain, "fields": "T", "equations": "T_t = 1e-5*T_xx", "conditions": conditions, **keys}


def pierced_strip(holes):
    region = {f"hole{n}": f"(x - {n + 0.5})^2 + (y - 0.45)^2 > 0.2^2" for n in range(holes)}
    conditions = ["T = 20 on box", *(f"dn(T) = 0 on {name}" for name in region)]
    domain = {"x": [0, holes], "y": [0, 1]}
    return {"domain": domain, "region": region, "fields": "T", "equations": "laplace(T) = -9", "conditions": conditions}


def kinetics(size):
    return Job(chain(10 * size, parameters={"k": 0.4}))


def named_units(size):
    keys = chain(10 * size, parameters={"k": "0.4 L/(mol*min)", "turn": "90 s", "feed": "1 mol/L"})
    inflows = ["feed", *keys["fields"]]
    keys["equations"] = [f"{c}' = ({inflow} - {c})/turn - k*{c}^2" for c, inflow in zip(keys["fields"], inflows)]
    return Job(keys | {"units": {"t": "min", **dict.fromkeys(keys["fields"], "mol/L")}})


def doses(size):
    keys = {"domain": {"t": [0, 60 * size]}, "fields": "c", "conditions": "c(0) = 0"}
    return Job(keys | {"equations": "c' = 5*delta(mod(t, 12)) - 0.6*c/(2 + c)"})


def delay(size):
    keys = {"domain": {"t": [0, 10 * size]}, "fields": "N", "conditions": "N = 0.3 where t <= 0"}
    return Job(keys | {"equations": "N' = 1.2*N*(1 - N(t - 1))"})


def driven_by_a_table(size):
    times = 600.0 * np.arange(200 * size + 1)
    file = logged({"t": times, "air": 20 + 5 * np.sin(times / 14_000)})
    return Job(rod(float(times[-1]), "air(t)", tables={"air": {"file": file, "columns": ["t", "air"]}}))


def extremes(size):
    def action(problem):
        return problem.solve()["T"].max(x=0.05)

    return Job(rod(900 * size, "20 + 30*sin(t/100)"), action, "solve FILE --max T --at x=0.05")


def saved_as(name, keys):
    def action(problem):
        solution = problem.solve()
        return solution.plot().savefig(name) if name.endswith("png") else solution.save(name)

    return Job(keys, action, f"solve FILE {'--plot' if name.endswith('png') else '-o'} {name}")


def spreadsheet(size):
    return saved_as("out.csv", rod(900 * size, "20 + 30*sin(t/100)"))


def shape_saved(size):
    return saved_as("out.nc", pierced_strip(size))


def shape_exported(size):
    return saved_as("out.vtu", pierced_strip(size))


def shape_plotted(size):
    return saved_as("out.png", pierced_strip(size))


def modes(size):
    keys = {"domain": {"x": [0, 1.3], "y": [0, 1]}, "fields": "w", "eigenvalue": "m", "conditions": "w = 0 on boundary"}
    keys["equations"] = "-laplace(w) = m*(1 + x*y)*w"
    return Job(keys, lambda problem: problem.modes(3 * size), f"solve FILE --modes {3 * size}")


def traffic(size):
    keys = {"domain": {"x": [0, 4], "t": [0, 2]}, "periodic": "x", "fields": "n"}
    keys |= {"equations": "n_t + diff(n*(1 - n), x) = 0", "conditions": "n(x, 0) = if(abs(x - 1.3) < 0.4, 0.9, 0.2)"}
    return Job(keys, lambda problem: problem.solve(tol=1e-2 / size), f"solve FILE --tol {1e-2 / size}")


def fit(size):
    times = np.linspace(0, 20, 5000 * size)
    clean = pdsl.Problem(**chain(3, parameters={"k": 0.3})).solve()["c2"](t=times)
    return Job(chain(3, unknowns={"k": {"guess": 1}}, data=logged({"t": times, "c2": clean})))


def runs(size):
    def action(problem):
        return problem.simulate(500 * size, 0.1).to_netcdf("out.nc")

    keys = chain(3, unknowns={"k": {"range": [0.1, 1]}})
    return Job(keys, action, f"simulate FILE --runs {500 * size} --dt 0.1 -o out.nc")


def by_method(method, size):
    keys = rod(900, "20 + 30*sin(t/300)^2")
    tol = 1e-3 / size
    return Job(keys, lambda problem: problem.solve(method, tol), f"solve FILE --method {method} --tol {tol}")


def pinn(size):
    return by_method("pinn", size)


def ednn(size):
    return by_method("ednn", size)


JOBS = {  # and the usual size
    kinetics: "10 equations",
    named_units: "10 equations",
    doses: "5 doses",
    delay: "10 delays",
    driven_by_a_table: "200 rows",
    extremes: "1.4 periods",
    spreadsheet: "1.4 periods",
    shape_saved: "1 hole",
    shape_exported: "1 hole",
    shape_plotted: "1 hole",
    modes: "3 modes",
    traffic: "1/tol = 100",
    fit: "5,000 readings",
    runs: "500 runs",
    pinn: "1/tol = 1,000",
    ednn: "1/tol = 1,000",
}


def by_each_interface(job):
    """The job's seconds from Python, from a file, and from the command line."""
    Path("job.yaml").write_text(yaml.safe_dump(job.keys, sort_keys=False))
    from_python = seconds(lambda: job.action(pdsl.Problem(**job.keys)))
    from_a_file = seconds(lambda: job.action(pdsl.Problem.load("job.yaml")))
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    words = shlex.split(job.command.replace("FILE", "job.yaml"))
    subprocess.run([sys.executable, "-m", "pdsl", *words], check=True, capture_output=True)
    return from_python, from_a_file, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def main(names):
    unit = unit_seconds()
    rows = []
    for job, size in JOBS.items():
        if not names or job.__name__ in names:
            with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
                first = job(1)
                first.action(pdsl.Problem(**first.keys))  # imports
                times = [part / unit for factor in (1, 10) for part in by_each_interface(job(factor))]
            rows.append([job.__name__.replace("_", " "), size, *(f"{part:.3g}" for part in times)])
            print(*rows[-1], file=sys.stderr)
    columns = [f"{interface}{size}" for size in ("", " at 10x") for interface in ("Python", "file", "command")]
    print_table(f"The unit took {unit:.3f} s", ["job", "usual size", *columns], rows)


if __name__ == "__main__":
    main(sys.argv[1:])

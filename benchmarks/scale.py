"""How `fd` grows with the grid, and how long the command takes to start. Run as `python -m benchmarks.scale`."""

import json
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

CUBE = {"x": [0, 1], "y": [0, 1], "z": [0, 1]}
# Each is run on a grid of that many points a side, and on one with at least ten times the unknowns.
PROBLEMS = {
    "Poisson, 3-D": (56, 128, CUBE, "laplace(u) = 0"),
    "varying conductivity, 3-D": (56, 128, CUBE, "div((1 + x*y + z^2)*grad(u)) = 0"),
    "Poisson, 2-D": (320, 1016, {"x": [0, 1], "y": [0, 1]}, "laplace(u) = 0"),
}


def measure(name, points):
    import pdsl
    from pdsl.solvers import FiniteDifferences

    *_, domain, equation = PROBLEMS[name]
    problem = pdsl.Problem(domain=domain, fields="u", equations=equation, conditions="u = 0 on boundary")
    problem = problem.manufacture(u=f"sin(3*x + 2*y)*exp({list(domain)[-1]})")
    problem.solve()  # imports
    began = time.perf_counter()
    solution = problem.solve(FiniteDifferences(points=points, memory_gb=3.5), tol=1e-6)
    seconds, gigabytes = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(json.dumps([solution.report.details["unknowns"], seconds, gigabytes, solution.true_error]))


def growth():
    for name, (small, large, *_) in PROBLEMS.items():
        runs = []
        for points in (small, large):
            code = f"from benchmarks.scale import measure; measure({name!r}, {points})"
            runs.append(json.loads(subprocess.check_output([sys.executable, "-c", code])))
            print(
                "{}: {} a side, checked on {:,} unknowns, {:.2f} s, {:.2f} GB, error {:.0e}".format(
                    name, points, *runs[-1]
                )
            )
        print("  growth: unknowns {:.1f}x, time {:.1f}x, memory {:.1f}x".format(*(b / a for a, b in zip(*runs))))


def start_up():
    def seconds(*command):
        began = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        return time.perf_counter() - began

    command = Path(sys.executable).with_name("pdsl")
    pairs = [
        (seconds(command, "solve", "heat_flux"), seconds(sys.executable, "-c", "import sympy, scipy.integrate"))
        for _ in range(5)
    ]
    ours, imports = map(statistics.median, zip(*pairs))
    print(f"pdsl solve heat_flux: {ours:.2f} s, {ours / imports:.2f}x the import of sympy and scipy.integrate")


if __name__ == "__main__":
    growth()
    start_up()

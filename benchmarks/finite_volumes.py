"""Finite volumes beside PyClaw and FiPy, in CPU seconds to the same true error.

    OMP_NUM_THREADS=1 python -m benchmarks.finite_volumes [NAME ...]

pdsl is given only `tol`. It is charged for parsing, compiling, all its passes, its record of all times and its check. A
peer is charged for one run, on the grid that two coarse runs predict for pdsl's error. No time is extrapolated: if that
run does better than pdsl, its time is reduced by interpolation, and if it does worse the ratio is a lower bound. The
error is the worst field's mean absolute one at the last time, over its mean absolute deviation.

    python -m benchmarks.finite_volumes threads

gives the seconds on the clock for the radial dam break, on all cores and on one.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from scipy import special
from scipy.integrate import solve_ivp
from scipy.interpolate import RegularGridInterpolator
from scipy.optimize import brentq

import pdsl
from benchmarks.environments import python_for
from pdsl.solvers import solving  # noqa: F401  Imports are charged to no one.

_MOST_SECONDS = 35  # that a peer's run is planned to take
_STEP = 2  # in a peer's cells, from its first coarse run to its second

RADIAL = {
    "domain": {"x": [-2.5, 2.5], "y": [-2.5, 2.5], "t": [0, 1]},
    "fields": ["h", "m", "n"],
    "equations": [
        "h_t + m_x + n_y = 0",
        "m_t + diff(m^2/h + h^2/2, x) + diff(m*n/h, y) = 0",
        "n_t + diff(m*n/h, x) + diff(n^2/h + h^2/2, y) = 0",
    ],
    "conditions": [
        "h(x, y, 0) = if(x^2 + y^2 < 0.25, 2, 1)",
        "m(x, y, 0) = 0",
        "n(x, y, 0) = 0",
        "dot([m, n], normal) = 0 on boundary",
    ],
}


def sod_tube(x):
    """The exact solution of the Riemann problem."""
    sound = np.sqrt(1.4)
    pressure = brentq(lambda p: 5 * sound * (p ** (1 / 7) - 1) + (p - 0.1) * np.sqrt(20 / 3 / (p + 0.1 / 6)), 0.1, 1)
    velocity = 5 * sound * (1 - pressure ** (1 / 7))
    behind = 0.125 * (6 * pressure + 0.1) / (pressure + 0.6)
    speed = (x - 0.5) / 0.2
    u = np.clip((sound + speed) / 1.2, 0, velocity)
    is_ahead = speed > velocity * behind / (behind - 0.125)
    rho = np.select([speed < velocity, is_ahead], [(1 - u / (5 * sound)) ** 5, 0.125], behind)
    p = np.where(is_ahead, 0.1, (1 - u / (5 * sound)) ** 7)
    u = np.where(is_ahead, 0, u)
    return {"rho": rho, "m": rho * u, "E": p / 0.4 + rho * u**2 / 2}


def radial_dam_break(x, y):
    """The same problem along the radius alone, solved by pdsl some twenty times more closely."""
    problem = pdsl.Problem(
        domain={"r": [0, 4], "t": [0, 1]},
        fields=["h", "q"],
        equations=["diff(r*h, t) + diff(r*q, r) = 0", "q_t + diff(r*q^2/h, r)/r + diff(h^2/2, r) = 0"],
        conditions=["h(r, 0) = if(r < 0.5, 2, 1)", "q(r, 0) = 0", "q = 0 on boundary"],
    )
    return {"h": problem.solve("fv", tol=1e-3)["h"](r=np.hypot(x, y), t=1)}


def freezing_water(x):
    """Neumann's closed form."""
    ice, water = np.sqrt(4 * 2.2 / 2.1e6), np.sqrt(4 * 0.6 / 4.2e6)

    def stefan(s):
        drawn = 44 / ice * np.exp(-((s / ice) ** 2)) / special.erf(s / ice)
        return (drawn - 6 / water / special.erfcx(s / water)) * 4 / np.sqrt(np.pi) - 3.34e8 * s

    front = brentq(stefan, 1e-5, 1e-3, xtol=1e-16)
    s = x / np.sqrt(36000)
    frozen = -20 * 2.1e6 * (1 - special.erf(s / ice) / special.erf(front / ice))
    return {
        "H": np.where(s < front, frozen, 3.34e8 + 4.2e7 * (1 - special.erfc(s / water) / special.erfc(front / water)))
    }


def infiltration(z):
    """scipy's method of lines on 4,000 intervals."""
    nodes = np.linspace(0, 1, 4001)

    def rates(_, inner):
        h = np.concatenate([[-10], inner, [-0.75]])
        s = (1 + (3.35 * h) ** 2) ** -0.5
        k = 9.22e-5 * np.sqrt(s) * (1 - np.sqrt(1 - s**2)) ** 2
        flux = (k[1:] + k[:-1]) / 2 * (np.diff(h) / nodes[1] + 1)
        return np.diff(flux) / nodes[1] / (-0.266 * 3.35**2 * inner * s[1:-1] ** 3)

    found = solve_ivp(rates, (0, 86400), np.full(3999, -10.0), "LSODA", [86400], rtol=1e-6, lband=1, uband=1).y[:, 0]
    return {"h": np.interp(z, nodes, np.concatenate([[-10], found, [-0.75]]))}


# The answer, the peer, pdsl's tol, and the peer's first cells.
CASES = {
    "sod_tube": (sod_tube, "PyClaw", 1e-3, 1000),
    "radial_dam_break": (radial_dam_break, "PyClaw", 2e-2, 120),
    "freezing_water": (freezing_water, "FiPy", 1e-3, 50),
    "infiltration": (infiltration, "FiPy", 3e-3, 40),
}


def cpu_seconds():
    """Of this process, and of the compiler that it has run."""
    return sum(os.times()[:4])


def error_of(values, truth):
    return max(
        np.abs(own - true).mean() / np.abs(true - true.mean()).mean() for own, true in zip(values, truth.values())
    )


def peer_run(peer, name, cells, points, truth):
    """The peer's error and seconds on so many cells."""
    with tempfile.TemporaryDirectory() as folder:
        print(name, round(cells), Path(folder, "run.npz"), file=peer.stdin, flush=True)
        seconds = float(peer.stdout.readline())
        with np.load(Path(folder, "run.npz")) as run:
            fields = [
                RegularGridInterpolator(run["axes"], own, bounds_error=False, fill_value=None) for own in run["values"]
            ]
    return error_of([field(np.stack(points, -1)) for field in fields], truth), seconds


def peer_result(peer, name, cells, points, truth, target):
    """The error that the peer reaches, which is no less than the target, and the seconds that it takes."""
    first, second = (np.log(peer_run(peer, name, own, points, truth)) for own in (cells, _STEP * cells))
    steps = (np.log([target, _MOST_SECONDS]) - second) / (second - first)  # to the target, and to the limit on time
    further = steps.min() if second[0] < first[0] else steps[1]
    last = np.log(peer_run(peer, name, cells * _STEP ** (1 + further), points, truth)) if further > 0 else first
    errors, seconds = np.transpose(sorted([first, second, last], key=lambda run: run[0]))
    reached = max(np.log(target), errors[0])
    return np.exp([reached, np.interp(reached, errors, seconds)])


def compare(peer, name):
    """A row of the table."""
    answer, rival, tol, cells = CASES[name]
    times = []
    for _ in range(2):  # the second time, its loops are compiled already
        began = cpu_seconds()
        problem = pdsl.Problem(**RADIAL) if name == "radial_dam_break" else pdsl.Problem.load(name)
        solution = problem.solve("fv", tol=tol)
        times.append(cpu_seconds() - began)
    *space, (_, (_, end)) = solution.statement.domain.items()
    shares = (np.arange(200_000)[:, None] * [0.7548776662466927, 0.5698402909980532] % 1).T
    points = {axis: np.interp(own, (0, 1), ends) for own, (axis, ends) in zip(shares, space)}
    truth = answer(**points)
    error = error_of([solution[field](**points, t=end) for field in truth], truth)
    reached, seconds = peer_result(peer, name, cells, [*points.values()], truth, error)
    ours = " | ".join(f"{own:.2f} s ({seconds / own:.1f}x)" for own in times)
    return f"| `{name}` | {tol:g} | {error:.1e} | {rival} {seconds:.2f} s for {reached:.1e} | {ours} |"


def threads():
    """Prints the median of three runs on all cores, and on one, taken in turn. The loops are compiled first."""
    pdsl.Problem(**RADIAL).solve(pdsl.solvers.FiniteVolumes(compiled=True), tol=0.3)
    seconds = {len(os.sched_getaffinity(0)): [], 1: []}
    for count in 3 * [*seconds]:
        os.environ["OMP_NUM_THREADS"] = str(count)
        began = time.perf_counter()
        pdsl.Problem(**RADIAL).solve("fv", tol=CASES["radial_dam_break"][2])
        seconds[count].append(time.perf_counter() - began)
    print("| threads | seconds |\n|---|---|")
    for count, own in seconds.items():
        print(f"| {count} | {np.median(own):.2f} |")


def main():
    command = [python_for("finite_volumes"), Path(__file__).parent / "runners" / "finite_volume_peers.py"]
    print("| problem | `tol` | true error | peer | pdsl | once compiled |\n|---|---|---|---|---|---|")
    # PyClaw writes a log where it runs. -P keeps this folder's other runners from hiding installed packages.
    with tempfile.TemporaryDirectory() as folder:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": folder}
        with subprocess.Popen([command[0], "-P", command[1].absolute()], **pipes) as peer:
            for name in sys.argv[1:] or CASES:
                print(compare(peer, name), flush=True)


if __name__ == "__main__":
    threads() if sys.argv[1:] == ["threads"] else main()

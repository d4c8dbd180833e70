"""The time to fit six rates of STAT5's dimerisation with profile intervals, beside scipy and pyPESTO with AMICI.

The model is that of Boehm et al., Journal of Proteome Research 13 (2014). Two of its rates are left open by the data.
`--data` takes their readings, as a CSV file with the columns t, pSTAT5A_rel, pSTAT5B_rel and rSTAT5A_rel. Without it,
readings are made up at their times, with their estimates and noise. All search from the same starts, in logarithms.
scipy gets LSODA with the exact Jacobian, and finds each end of an interval by warm starts and Brent's method.
"""

import argparse
import functools
import json
import math
import subprocess
import time
import warnings
from pathlib import Path

import numpy as np
from scipy.integrate import odeint, solve_ivp
from scipy.optimize import brentq, least_squares

import pdsl
from benchmarks.environments import python_for

RATES = ("kdeg", "kexp_het", "kexp_hom", "kimp_het", "kimp_hom", "kphos")
OBSERVED = ("pSTAT5A_rel", "pSTAT5B_rel", "rSTAT5A_rel")
SHARE, VOLUMES = 0.107, 0.45 / 1.4
START = [207.6 * 0.693, 207.6 * 0.307, 0, 0, 0, 0, 0, 0]
BOUND = np.log(1e5)
CRITICAL = 3.84 / 2
KEYS = {
    "domain": {"t": [0, 240]},
    "fields": ["A", "B", "AB", "AA", "BB", "nAA", "nAB", "nBB"],
    "parameters": {"s": SHARE, "r": VOLUMES},
    "unknowns": {name: {"range": [1e-5, 1e5]} for name in RATES},
    "define": {
        "E": "1.25e-7*exp(-kdeg*t)*kphos",
        "a": "AB + 2*AA*s",
        "b": "AB + 2*BB*(1 - s)",
        "pSTAT5A_rel": "100*a/(a + A*s)",
        "pSTAT5B_rel": "100*b/(b + B*(1 - s))",
        "rSTAT5A_rel": "100*(a + A*s)/(a + A*s + b + B*(1 - s))",
    },
    "equations": [
        "A' = -2*E*A^2 - E*A*B + r*(2*kexp_hom*nAA + kexp_het*nAB)",
        "B' = -2*E*B^2 - E*A*B + r*(2*kexp_hom*nBB + kexp_het*nAB)",
        "AB' = E*A*B - kimp_het*AB",
        "AA' = E*A^2 - kimp_hom*AA",
        "BB' = E*B^2 - kimp_hom*BB",
        "nAA' = kimp_hom*AA/r - kexp_hom*nAA",
        "nAB' = kimp_het*AB/r - kexp_het*nAB",
        "nBB' = kimp_hom*BB/r - kexp_hom*nBB",
    ],
}
KEYS["conditions"] = [f"{name}(0) = {value}" for name, value in zip(KEYS["fields"], START)]


def predicted(logarithms, times, rtol, by_odeint=True):
    """The three observed quantities, in rows."""
    decay, out_mixed, out_same, in_mixed, in_same, rate = np.exp(logarithms).tolist()
    linear = np.diag([0, 0, -in_mixed, -in_same, -in_same, -out_same, -out_mixed, -out_same])
    linear[[0, 1, 0, 1], [5, 7, 6, 6]] = VOLUMES * np.array([2 * out_same, 2 * out_same, out_mixed, out_mixed])
    linear[[5, 6, 7], [3, 2, 4]] = np.array([in_same, in_mixed, in_same]) / VOLUMES
    binding = np.zeros((8, 3))  # by the products AA, AB and BB
    binding[:5] = [[-2, -1, 0], [0, -1, -2], [0, 1, 0], [1, 0, 0], [0, 0, 1]]

    def rates(t, y):
        A, B, AB, AA, BB, nAA, nAB, nBB = y.tolist()
        E = 1.25e-7 * rate * math.exp(-decay * t)
        return (
            -E * A * (2 * A + B) + VOLUMES * (2 * out_same * nAA + out_mixed * nAB),
            -E * B * (2 * B + A) + VOLUMES * (2 * out_same * nBB + out_mixed * nAB),
            E * A * B - in_mixed * AB,
            E * A * A - in_same * AA,
            E * B * B - in_same * BB,
            in_same * AA / VOLUMES - out_same * nAA,
            in_mixed * AB / VOLUMES - out_mixed * nAB,
            in_same * BB / VOLUMES - out_same * nBB,
        )

    def jacobian(t, y):
        matrix = linear.copy()
        matrix[:, :2] = 1.25e-7 * rate * math.exp(-decay * t) * binding @ [[2 * y[0], 0], [y[1], y[0]], [0, 2 * y[1]]]
        return matrix

    if by_odeint:
        states = odeint(rates, START, times, Dfun=jacobian, rtol=rtol, atol=rtol, mxstep=5000, tfirst=True).T
    else:
        states = solve_ivp(rates, times[[0, -1]], START, "LSODA", times, jac=jacobian, rtol=rtol, atol=rtol).y
    A, B, AB, AA, BB = states[:5]
    a, b = AB + 2 * AA * SHARE, AB + 2 * BB * (1 - SHARE)
    all_a, all_b = a + A * SHARE, b + B * (1 - SHARE)
    return 100 * np.array([a / all_a, b / all_b, all_a / (all_a + all_b)])


def made_up():
    times = np.array([0, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 80, 100, 120, 160, 200, 240])
    clean = predicted(np.log([0.027, 1e-5, 0.0062, 0.0164, 1e5, 15800]), times, 1e-9)
    noise = np.array([[3.9], [6.6], [3.2]]) * np.random.default_rng(0).standard_normal(clean.shape)
    return {"t": times, **dict(zip(OBSERVED, clean + noise))}


def by_scipy(data, starts, rtol, by_odeint):
    """Each rate's 95% interval."""
    readings = np.array([data[name] for name in OBSERVED])

    def residuals(logarithms):
        """Their sum of squares is the geometric mean of the columns', which concentrates each deviation out."""
        gaps = np.nan_to_num(predicted(logarithms, data["t"], rtol, by_odeint) - readings, nan=1e3).clip(-1e3, 1e3)
        sizes = np.linalg.norm(gaps, axis=1, keepdims=True)
        return (gaps / sizes * np.exp(np.log(sizes).mean())).ravel()

    def fitted(function, start):
        start = np.clip(start, -BOUND, BOUND)
        # Steps of differences are relative, so the logarithms are moved away from zero.
        options = {"bounds": (BOUND, 3 * BOUND), "diff_step": rtol**0.5 / BOUND, "ftol": 1e-5, "max_nfev": 100}
        found = least_squares(lambda moved: function(moved - 2 * BOUND), start + 2 * BOUND, **options)
        return readings.size / 2 * np.log(found.cost), found.x - 2 * BOUND

    least, best = min((fitted(residuals, np.log(start)) for start in starts), key=lambda fit: fit[0])

    def end(index, side):
        others = [np.delete(best, index)]

        @functools.cache
        def excess(value):
            cost, others[0] = fitted(lambda rest: residuals(np.insert(rest, index, value)), others[0])
            return np.sqrt(max(cost - least, 0)) - CRITICAL**0.5

        inner, step = best[index], 0.25
        while excess(outer := np.clip(inner + side * step, -BOUND, BOUND)) < 0:
            if abs(outer) == BOUND:
                return outer
            inner, step = outer, 2 * step
        return brentq(excess, inner, outer, xtol=0.02 * abs(outer - best[index])) if excess(inner) < 0 else inner

    return {name: np.exp([end(index, -1), end(index, 1)]) for index, name in enumerate(RATES)}


def by_pypesto(data, starts):
    """The seconds to compile and to fit, and the intervals."""
    job = {"keys": KEYS, "start": START, "starts": starts, "data": {name: list(part) for name, part in data.items()}}
    script = Path(__file__).with_name("pypesto_fit.py")
    done = subprocess.run([python_for("pypesto"), script], input=json.dumps(job), text=True, stdout=subprocess.PIPE)
    done.check_returncode()
    return json.loads(done.stdout.splitlines()[-1])


def show(name, seconds, intervals):
    ends = " | ".join(f"{lower:.3g} to {upper:.3g}" for lower, upper in (intervals[rate] for rate in RATES))
    print(f"| {name} | {seconds} | {ends} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data")
    parser.add_argument("--rtol", type=float, default=1e-7, help="scipy's: a looser one spoils its intervals")
    parser.add_argument("--integrators", nargs="*", default=["odeint", "solve_ivp"])
    parser.add_argument("--pypesto", action="store_true", help="its first use compiles AMICI, for a few minutes")
    arguments = parser.parse_args()
    problem = pdsl.Problem(**KEYS, data=arguments.data or made_up())
    data = problem.statement.data.columns
    pdsl.Problem.load("conductivity").solve()  # so that imports are not timed
    print(f"| by | seconds of CPU | {' | '.join(RATES)} |\n" + "|---" * (2 + len(RATES)) + "|")
    began = time.process_time()
    fit = problem.solve().fit
    intervals = {name: estimate.interval() for name, estimate in fit.parameters.items()}
    starts = [list(start.values()) for start in fit.details["starts"]]
    show(f"pdsl, {len(starts)} starts", f"{time.process_time() - began:.1f}", intervals)
    for name in arguments.integrators:
        began = time.process_time()
        with warnings.catch_warnings(action="ignore"):
            intervals = by_scipy(data, starts, arguments.rtol, name == "odeint")
        show(f"scipy, `{name}`", f"{time.process_time() - began:.1f}", intervals)
    if arguments.pypesto:
        compiling, fitting, intervals = by_pypesto(data, starts)
        show("pyPESTO", f"{fitting:.1f}, and {compiling:.0f} to compile", intervals)


if __name__ == "__main__":
    main()

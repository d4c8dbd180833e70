"""A fit's time beside scipy's `least_squares` around `solve_ivp`, from the same starts and to the same accuracy.

Off the clock, scipy gets the quickest integrator, tolerance and grid whose error at the readings is within pdsl's
default `tol`, and with which it reaches the optimum to a tenth of a standard error. pdsl's time includes its
compilation, its choice of grid and its checks; sympy's and pdsl's caches are emptied before every run.
The last column is scipy with the same grid and tolerance, but RK45, or BDF with no Jacobian given.
"""

import argparse
import gc
import time
from functools import _lru_cache_wrapper

import numpy as np
from scipy.optimize import least_squares

from benchmarks.inverse.problems import STUDIES

TOL = 1e-4
_WEIGHTING = 0.1  # standard errors more where pdsl weights each column by its estimated noise, and scipy does not


def forget_compilations():
    for item in gc.get_objects():
        if type(item) is _lru_cache_wrapper and (item.__module__ or "").startswith(("pdsl", "sympy")):
            item.cache_clear()


def seconds_of(action, repeats, clock, before=lambda: None):
    times = []
    for _ in range(repeats):
        before()
        began = clock()
        action()
        times.append(clock() - began)
    return float(np.median(times))


def by_scipy(own, statement, starts, setting):
    """The best of the fits from these starts. Ranges that span decades are searched in logarithms, as pdsl does."""
    data, unknowns = statement.data.columns, statement.unknowns.values()
    readings, logarithmic = np.array([data[name] for name in statement.observed]), [u.logarithmic for u in unknowns]

    def inward(values):
        return [np.log(value) if flag else value for value, flag in zip(values, logarithmic)]

    def residuals(place):
        return (own.model(np.where(logarithmic, np.exp(place), place), data, **setting) - readings).ravel()

    bounds = inward([u.lower for u in unknowns]), inward([u.upper for u in unknowns])
    fits = [least_squares(residuals, inward(start.values()), bounds=bounds, ftol=1e-6, xtol=1e-6) for start in starts]
    best = min(fits, key=lambda fit: fit.cost).x
    return np.where(logarithmic, np.exp(best), best)


def quickest_setting(own, statement, fit, clock):
    optimum, errors = np.transpose([(estimate.value, estimate.stderr) for estimate in fit.parameters.values()])
    data = statement.data.columns
    exact = own.model(optimum, data)

    def accurate(setting):
        return (np.sqrt(np.square(own.model(optimum, data, **setting) - exact).mean(1)) <= TOL * exact.std(1)).all()

    costs = [
        (seconds_of(lambda s=s: own.model(optimum, data, **s), 3, clock), s) for s in filter(accurate, own.settings)
    ]
    reaching = []
    for _, setting in sorted(costs, key=lambda item: item[0]):
        began, found = clock(), by_scipy(own, statement, fit.details["starts"], setting)
        if (np.abs(found - optimum) <= 0.1 * errors + _WEIGHTING * errors * (statement.noise == {})).all():
            reaching.append((clock() - began, setting))
        if len(reaching) == 4:
            break
    return min(reaching, key=lambda item: item[0])[1]


def compare(name, folder, repeats, clock):
    own = STUDIES[name]
    statement, fit = own.problem(folder).statement, own.problem(folder).solve("fd").fit
    setting, starts, problems = quickest_setting(own, statement, fit, clock), fit.details["starts"], []

    def prepare():
        forget_compilations()
        problems.append(own.problem(folder))

    ours = seconds_of(lambda: problems[-1].solve("fd"), repeats, clock, prepare)
    theirs, first = (
        seconds_of(lambda some=some: by_scipy(own, statement, some, setting), repeats, clock)
        for some in (starts, starts[:1])
    )
    plain = setting | {"method": "BDF", "tuned": False} if "cells" in setting else setting | {"method": "RK45"}
    usual = seconds_of(lambda: by_scipy(own, statement, starts, plain), 3, clock)
    chosen = ", ".join(f"{key} {value}" for key, value in setting.items())
    times = f"{ours:.3f} | {theirs:.3f} | {theirs / ours:.1f}x"
    return f"| {name} | {len(starts)} | {times} | {chosen} | {first:.3f} | {usual:.3f} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["lorenz_window", "alpha_pinene", "conductivity"])
    parser.add_argument("--folder", help="take the equation files from here")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--cpu", action="store_true", help="count the process's CPU time, for a busy machine")
    arguments = parser.parse_args()
    print("| problem | starts | pdsl (s) | scipy (s) | ratio | its settings | first start only (s) | untuned (s) |")
    print("|---|---|---|---|---|---|---|---|")
    for name in arguments.names:
        clock = time.process_time if arguments.cpu else time.perf_counter
        print(compare(name, arguments.folder, arguments.repeats, clock), flush=True)


if __name__ == "__main__":
    main()

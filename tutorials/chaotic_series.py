"""Lorenz's parameters from a stretch of its series: the studies of Wu, Chang, Lang, Pan and Gong.

    python -m tutorials.chaotic_series [--quick] [--study recipes|partial|windows|protocol] [--seconds 600]

The paper's mean absolute error is 0.04 from 100 steps. Our copy lacks its ranges of sigma and beta and its
widths, so those are ours, as is the training noise. The paper splits overlapping windows at random, which lets a
network meet its test runs in training; here the test runs are new ones. Each identifier is kept in the output folder,
and is used again if it is there. The particle swarm is timed in `benchmarks.identifiers`.

`protocol` trains the paper's CNN as the paper does, on clean windows of 1,500 runs, and prints its learning curve. The
paper allows 100 epochs, which here would be 2.3 million `--steps`.
"""

import numpy as np
from matplotlib.figure import Figure

import pdsl
from pdsl.solvers.identifiers import sliding
from tutorials.common import kept_identifier, options, print_table

DT = 0.01
JOINED = ({"sigma": 10, "gamma": 28, "beta": 8 / 3}, {"sigma": 14, "gamma": 24, "beta": 1.5})
HEADER = ["reader", "MAE, clean", "MAE, 1% noise", "95% bars cover, clean", "with noise", "trained, s"]


def unseen_windows(problem, window, count, runs=400):
    """Windows of x, y and z from new runs, clean and with 1% noise, and their parameters."""
    data, generator = problem.simulate(runs=runs, dt=DT, seed=1), np.random.default_rng(1)
    every = sliding(np.stack([data[name] for name in "xyz"], -1), window, axis=1)
    run, start = (generator.integers(size, size=count) for size in every.shape[:2])
    clean = every[run, start]
    truths = {name: data[name].values[run] for name in problem.statement.unknowns}
    return clean, clean * (1 + 0.01 * generator.standard_normal(clean.shape)), truths


def mean_error(values, truths):
    return float(np.mean([np.abs(values[name] - truth) for name, truth in truths.items()]))


def scored(label, identifier, test, refine=False):
    errors, covered = [], []
    for windows in test[:2]:
        found = identifier.identify(windows[..., : len(identifier.design.layout.fields)], refine=refine)
        errors.append(mean_error({name: estimate.value for name, estimate in found.items()}, test[2]))
        bars = [(found[name].interval(), truth) for name, truth in test[2].items()]
        covered.append(f"{np.mean([((low <= x) & (x <= high))[found.familiar] for (low, high), x in bars]):.1%}")
    return [label, *errors, *covered, round(identifier.report["seconds"])]


def recipes(train, test):
    default = train("cnn", 100)
    rows = [scored("cnn", default, test), scored("cnn, refined", default, test, refine=True)]
    rows += [scored(name, train(name, 100), test) for name in ("cnn-paper", "mlp")]
    best = [min(mean_error(default.regress(windows, level), test[2]) for level in range(3)) for windows in test[:2]]
    return [*rows, ["direct regression", *best, "", "", ""], ["the paper", 0.04, "", "", "", ""]]


def partial(train, test):
    identifier = train("cnn", 100, observed="x")
    return [scored("cnn, x alone", identifier, test), scored("cnn, x alone, refined", identifier, test, refine=True)]


def learning_curve(identifier, test):
    """The error on validation runs at each step that was checked, scaled to end at the error on the test windows."""
    found = identifier.identify(test[0])
    final = mean_error({name: estimate.value for name, estimate in found.items()}, test[2])
    steps, errors = np.transpose(identifier.report["history"])
    best = np.minimum.accumulate(errors)  # training keeps the best weights
    return [[int(step), float(final * error / best[-1])] for step, error in zip(steps, best)]


def tracking(problem, identifier, picture):
    """Two runs are joined. The windows that span the joint obey no one set of parameters, and should be marked."""
    times = np.arange(1000) * DT
    short = pdsl.Problem(**{**problem.statement.source, "domain": {"t": [0, 10]}})
    solutions = [short.replace(**values).solve() for values in JOINED]
    record = np.vstack([np.transpose([solution[name](t=times) for name in "xyz"]) for solution in solutions])
    figure, rows = Figure(figsize=(8, 6), layout="constrained"), []
    panels = figure.subplots(3, sharex=True)
    for noise in (0.01, 0):
        found = identifier.track(record * (1 + noise * np.random.default_rng(0).standard_normal(record.shape)), start=0)
        spanning = (found.start > 9.005) & (found.start < 9.995)
        truths = {name: np.where(found.start < 9.5, JOINED[0][name], JOINED[1][name]) for name in found}
        for panel, name in zip(panels, found):
            panel.plot(found.start, np.where(found.familiar, found[name].value, np.nan), label=f"{noise:.0%} noise")
            panel.set_ylabel(name)
        error = mean_error({n: found[n].value[~spanning] for n in found}, {n: truths[n][~spanning] for n in found})
        rows.append([f"{noise:.0%}", error, *(f"{np.mean(~found.familiar[s]):.0%}" for s in (spanning, ~spanning))])
    panels[0].legend()
    panels[-1].set_xlabel("start of the window")
    figure.savefig(picture, dpi=120)
    return rows


def main(quick, output, studies=("recipes", "partial", "windows"), seconds=600, steps=30_000):
    problem = pdsl.Problem.load("learn_lorenz")
    effort = {"steps": 100, "runs": 60} if quick else {"max_seconds": seconds}

    def train(method, window, **settings):
        name = "_".join(map(str, ["lorenz", method, window, *settings.values(), *["quick"] * quick]))
        return kept_identifier(output / f"{name}.nc", problem, method, window=window, dt=DT, **settings, **effort)

    def test(window):
        return unseen_windows(problem, window, *((100, 20) if quick else (4000, 400)))

    tables = {study.__name__: study(train, test(100)) for study in (recipes, partial) if study.__name__ in studies}
    if "windows" in studies:
        lengths = (10, 50) if quick else (10, 50, 100, 200, 500)
        methods = ("cnn", "cnn-paper")
        tables["windows"] = [scored(f"{m}, {n} steps", train(m, n), test(n)) for n in lengths for m in methods]
    for name, rows in tables.items():
        print_table(name.capitalize(), HEADER, rows)
    if "recipes" in studies:
        tables["tracking"] = tracking(problem, train("cnn", 100), output / "chaotic_series.png")
        print_table("Tracking", ["noise", "MAE", "marked across the joint", "marked elsewhere"], tables["tracking"])
    if "protocol" in studies:
        plan = effort if quick else {"steps": steps, "runs": 1500, "max_seconds": 1e6}
        path = output / f"lorenz_protocol_{plan['steps']}.nc"
        identifier = kept_identifier(path, problem, "cnn-paper", window=100, dt=DT, noise=0, **plan)
        tables["protocol"] = learning_curve(identifier, test(100))
        title = f"The paper's protocol, in {identifier.report['seconds']:.0f} s. The paper reports 0.04."
        print_table(title, ["steps", "MAE"], tables["protocol"])
    return tables


if __name__ == "__main__":
    parser = options(__doc__)
    parser.add_argument("--study", nargs="+", choices=["recipes", "partial", "windows", "protocol"], dest="studies")
    parser.add_argument("--seconds", type=float, help="for each training")
    parser.add_argument("--steps", type=int, help="of the training in `protocol`")
    main(**{name: value for name, value in vars(parser.parse_args()).items() if value is not None})

"""A coefficient field from frames: the protocol of the ED-ConvLSTM paper, and the harder job of an unseen field.

    python -m tutorials.coefficient_fields [--quick] [--study protocol|table|curve|unseen] [--seconds 600]

`protocol` is both of the paper's cases at a step of 1, with 0 and 5% noise; `table` is all 24 of its settings. Of
10,000 frames, 9,000 train and the rest test. Noise multiplies the boundary values of u and r. Errors are ratios of
norms against the clean values: of u over the forecast (case 1) or at its 100th frame (case 2), and of r.
`curve` trains the paper's recipe on case 1 at 5% noise, and tests it after each number of `--steps`.

Ours: the widths, the kernel sizes and λ = 10; in case 1 r is multiplied by C, without which its u is no solution; the
training frames are cut into 45 pieces, some of which validate; and training ends on a budget, not after 200 epochs.

Every sample of the protocol has the same r, and its u is nearly linear in time. So the mean label and a straight
line already do well, and stand beside the networks: at 5% noise the mean label gives r better than any of them.
`unseen` has a new r in every run.
"""

from pathlib import Path

import numpy as np
import xarray
from matplotlib.figure import Figure

import pdsl
from tutorials.common import kept_identifier, options, print_table

NOISES = (0, 0.01, 0.05, 0.1)
PAPER = {  # the errors in u and r at each noise, by case and step
    (1, 0.1): [(5.4e-4, 4.4e-4), (6.2e-4, 2.9e-3), (1.8e-3, 1.7e-2), (2.1e-3, 2.2e-2)],
    (1, 1): [(3.7e-4, 3.8e-4), (7.7e-4, 3.6e-3), (1.8e-3, 1.1e-2), (3.4e-3, 2.7e-2)],
    (1, 10): [(5.4e-4, 1.5e-3), (4.4e-4, 4.2e-3), (1.6e-3, 1.2e-2), (3.2e-3, 3.0e-2)],
    (2, 0.1): [(1.6e-5, 2.9e-4), (2.5e-4, 1.8e-3), (1.1e-3, 1.0e-2), (2.4e-3, 2.1e-2)],
    (2, 1): [(6.4e-6, 3.5e-4), (2.7e-4, 1.9e-3), (1.3e-3, 1.0e-2), (2.5e-3, 2.1e-2)],
    (2, 10): [(7.6e-6, 3.1e-4), (2.2e-4, 1.9e-3), (5.1e-4, 1.0e-2), (2.1e-3, 2.0e-2)],
}
PIECES, PIECE, WINDOW, AHEAD = 45, 200, 10, 100


def relative(values, truths):
    return float(np.linalg.norm(values - truths) / np.linalg.norm(np.broadcast_to(truths, values.shape)))


def case(number, dt, x, y):
    """The problem, its r, and its u as a function of time."""
    keys = {"domain": {"x": [0, 1], "y": [0, 1], "t": [0, 10_000 * dt]}, "fields": "u"}
    if number == 1:
        rate = 1e-6 / dt**2
        keys |= {"equations": "u_t = C*r*laplace(u)", "parameters": {"C": rate}}
        keys["conditions"] = ["u(x, y, 0) = x^2 + y^2", "u = exp(C*t)*(x^2 + y^2) on boundary"]
        r, u, bounds = (x**2 + y**2) / 4, lambda t: np.exp(rate * t) * (x**2 + y**2), [0, 0.6]
    else:
        source = "s*(1 + pi^2*t*(1 + x^2 + y^2)/2) - 2*t*(x*s_x + y*s_y)"
        keys |= {"equations": "u_t - div(r*grad(u)) = f", "define": {"s": "sin(pi*x/2)*cos(pi*y/2)", "f": source}}
        keys["conditions"] = ["u(x, y, 0) = 0", "u = t*s on boundary"]
        r, u, bounds = 1 + x**2 + y**2, lambda t: t * np.sin(np.pi * x / 2) * np.cos(np.pi * y / 2), [0.5, 3.5]
    return pdsl.Problem(**keys, unknowns={"r": {"of": ["x", "y"], "range": bounds}}), r, u


def protocol(number, dt, noise, methods, train, grid):
    points, generator = np.linspace(0, 1, grid), np.random.default_rng(0)
    problem, r, u = case(number, dt, points[:, None], points)
    boundary = np.pad(np.zeros((grid - 2, grid - 2), bool), 1, constant_values=True)

    def noisy(values):
        values = np.array(values)
        values[..., boundary] *= 1 + noise * generator.standard_normal(values[..., boundary].shape)
        return values

    frames = noisy(u(dt * np.arange(PIECES * PIECE).reshape(PIECES, PIECE, 1, 1)))
    labels = noisy(np.broadcast_to(r, (PIECES, grid, grid)))
    axes = {"t": dt * np.arange(PIECE), "x": points, "y": points}
    data = xarray.Dataset({"u": (("run", "t", "x", "y"), frames), "r": (("run", "x", "y"), labels)}, axes)
    test = u(dt * (np.arange(9000, 9900, 110)[:, None] + np.arange(WINDOW + AHEAD))[..., None, None])
    given, judged = noisy(test[:, :WINDOW]), slice(90) if number == 1 else slice(AHEAD - 1, AHEAD)
    future, setting = test[:, WINDOW:][:, judged], [f"case {number}, step {dt:g}, {noise:.0%}"]

    slope, level = np.polyfit(np.arange(WINDOW), np.moveaxis(given, 1, 0).reshape(WINDOW, -1), 1).reshape(
        2, -1, 1, grid, grid
    )
    line = level + slope * np.arange(WINDOW, WINDOW + AHEAD)[judged, None, None]
    rows = [
        [*setting, "the paper", *PAPER[number, dt][NOISES.index(noise)], ""],
        [
            *setting,
            "last frame, mean label",
            relative(given[:, -1:] + 0 * future, future),
            relative(labels.mean(0), r),
            "",
        ],
        [*setting, "straight line", relative(line, future), "", ""],
    ]
    for method in methods:
        identifier = train(f"case{number}_{dt:g}_{noise:g}", problem, method, data=data, noise=0)
        forecast = identifier.forecast(given[..., None], AHEAD, check=False)[:, judged, ..., 0]
        estimate = identifier.identify(given[..., None])["r"].value
        rows.append(
            [*setting, method, relative(forecast, future), relative(estimate, r), round(identifier.report["seconds"])]
        )
    return rows


def learning_curve(counts, grid, output):
    """One training, which is interrupted after each count of steps, tested, and resumed from its checkpoint."""
    rows = []
    for steps in sorted(counts):

        def interrupt(progress, steps=steps):
            if progress.activity.startswith(f"step {steps:,},"):
                raise KeyboardInterrupt

        def train(name, problem, method, steps=steps, **settings):
            stem = output / f"{name}_{method}_{grid}_{max(counts)}"
            settings |= {"window": WINDOW, "steps": max(counts), "max_seconds": 1e6, "checkpoint": f"{stem}.nc"}
            return kept_identifier(Path(f"{stem}_at_{steps}.nc"), problem, method, progress=interrupt, **settings)

        rows.append([steps, *protocol(1, 1, 0.05, ["convlstm-paper"], train, grid)[-1][2:]])
    return rows


def unseen(train, grid, runs, picture):
    problem = pdsl.Problem.load("learn_diffusivity")
    identifier = train("diffusivity", problem, "convlstm", dt=0.002, grid=grid)
    data = problem.simulate(runs=runs, dt=0.002, grid=grid, seed=1, tol=2e-6 if grid > 32 else 1e-4)
    frames, r, generator = data["u"].values[..., None], data["r"].values, np.random.default_rng(0)

    def error(values):
        return float(np.mean([relative(*pair) for pair in zip(values, r)]))

    rows, shown = [], {"true r": r[0]}
    for start, noise in ((0, 0), (0, 0.01), (50, 0), (50, 0.01)):
        given = frames[:, start : start + WINDOW]
        given = given * (1 + noise * generator.standard_normal(given.shape))
        network, refined = (identifier.identify(given, refine=refine)["r"] for refine in (False, True))
        direct = min(error(identifier.regress(given, level)["r"]) for level in range(3))
        low, high = network.interval()
        errors = [error(network.value), error(refined.value), direct, error(r.mean(0) + 0 * r)]
        rows.append([start, f"{noise:.0%}", *errors, f"{np.mean((low <= r) & (r <= high)):.0%}"])
        shown.setdefault(f"|error|, {noise:.0%} noise", np.abs(network.value - r)[0])
    misses = identifier.forecast(frames[:, :WINDOW], 90, check=False) - frames[:, WINDOW:100]
    ratio = float(np.linalg.norm(misses) / np.linalg.norm(frames[:, WINDOW - 1 : WINDOW] - frames[:, WINDOW:100]))
    shown["|error| of the 90th frame"] = np.abs(misses[0, -1, ..., 0])
    figure = Figure(figsize=(13, 3), layout="constrained")
    for panel, (title, values) in zip(figure.subplots(1, 4), shown.items()):
        figure.colorbar(panel.imshow(values.T, origin="lower", extent=(0, 1, 0, 1)))
        panel.set_title(title)
    figure.savefig(picture, dpi=120)
    header = ["first frame", "noise", "network", "refined", "direct regression", "mean field", "95% bars cover"]
    print_table(f"Relative error of unseen fields, after {identifier.report['seconds']:.0f} s", header, rows)
    print(f"The 90-frame forecast has {ratio:.2g} of the error of repeating the last frame.")
    return rows, ratio


def main(quick, output, studies=("protocol", "unseen"), seconds=600, steps=(200, 400, 800, 1200, 1800)):
    grid, results = 12 if quick else 64, {}

    def train(name, problem, method, **settings):
        effort = {"max_seconds": seconds * (3 if name == "diffusivity" else 1)}
        if quick:
            effort = {"steps": 30 if method == "convlstm" else 1} | ({} if "data" in settings else {"runs": 16})
        path = output / f"{name}_{method}{'_quick' * quick}.nc"
        return kept_identifier(path, problem, method, window=WINDOW, **settings, **effort)

    if "unseen" in studies:
        results["unseen"] = unseen(train, grid, 3 if quick else 24, output / "coefficient_fields.png")
    everything = ("convlstm", "convlstm-paper", "ae-convlstm")
    settings = [(*key, noise, everything) for key in PAPER for noise in NOISES] if "table" in studies else []
    if "protocol" in studies:
        settings = [(1, 1, 0, everything[:1]), (2, 1, 0, everything[:1]), (2, 1, 0.05, everything[:1])][
            : 3 * (not quick)
        ]
        settings.append((1, 1, 0.05, everything))
    if settings:
        results["protocol"] = [row for setting in settings for row in protocol(*setting, train, grid)]
        print_table("The paper's protocol", ["setting", "method", "u", "r", "trained, s"], results["protocol"])
    if "curve" in studies:
        results["curve"] = learning_curve(steps, grid, output)
        print_table("The paper's recipe", ["steps", "u", "r", "more training, s"], results["curve"])
    return results


if __name__ == "__main__":
    parser = options(__doc__)
    parser.add_argument("--study", nargs="+", choices=["protocol", "table", "curve", "unseen"], dest="studies")
    parser.add_argument("--seconds", type=float, help="for each training; `unseen` takes three times that")
    parser.add_argument("--steps", type=int, nargs="+", help="after which `curve` tests")
    main(**{name: value for name, value in vars(parser.parse_args()).items() if value is not None})

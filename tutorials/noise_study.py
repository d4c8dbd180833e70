"""How well can one noisy sensor give a conductivity? The study of Zhao, Zhou, Cheng and Qian, beside its limit.

    python tutorials/noise_study.py [--quick] [--method pinn] [--readings 1000] [--picture noise_study.png]

The paper identifies k in T_t = k T_xx with a PINN, from readings with 0, 10 and 50% noise, over ten draws. Our copy
lacks some of the set-up, so these are ours: a unit flux enters at x = 0; "mixed" prescribes the true temperature at
x = 1, and "flux" insulates it; the first sensor is at x = 0.1; the noise is a share of each value; and there are 1,000
readings. The paper's best figure at 50% noise is an error of 1.253% in the first experiment. No unbiased method can
have an RMS error below the Cramér-Rao bound, which falls as the root of the number of readings, so read the two
together: the table ends with the number of readings at which the bound reaches the paper's figure.
"""

import argparse
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

import pdsl

PAPER = 0.01253
EXPERIMENTS = {  # the true k, the sensor's place, the first reading's time, and whether x = 1 is insulated
    "mixed, k = 1": (1.0, 0.1, 0.02, False),
    "mixed, k = 0.01": (0.01, 0.1, 0.2, False),
    "flux, k = 1": (1.0, 1.0, 0.1, True),
}


@dataclass
class Row:
    """Errors are relative: the RMS over the draws, the mean of the reported ones, and their lower bound."""

    experiment: str
    noise: float
    error: float
    reported: float
    bound: float


def slab(true_k, insulated):
    keys = {
        "domain": {"x": [0, 1], "t": [0, 1]},
        "fields": "T",
        "equations": "T_t = k*T_xx",
        "conditions": ["T(x, 0) = 0", "-k*T_x(0, t) = 1", "T_x(1, t) = 0"],
    }
    if not insulated:
        # The insulated slab's temperature at x = 1, by the method of images.
        images = [f"2*(s*exp(-({d}/s)^2)/sqrt(pi) - {d}*erfc({d}/s))/{true_k}" for d in (1, 3, 5, 7)]
        keys["define"] = {"s": f"2*sqrt({true_k}*(t + 1e-12))"}
        keys["conditions"][2] = f"T(1, t) = {' + '.join(images)}"
    return pdsl.Problem(**keys, unknowns={"k": {"guess": 0.3, "range": [0.001, 10]}})


def study(experiment, readings, draws, method):
    k, place, first, insulated = EXPERIMENTS[experiment]
    problem, generator = slab(k, insulated), np.random.default_rng(0)
    sensor = {"x": place, "t": np.linspace(first, 1, readings)}
    below, clean, above = (problem.replace(k=k * share).solve(tol=1e-7)["T"](**sensor) for share in (0.999, 1, 1.001))
    slopes = np.log(above / below) / 0.002
    for noise in (0.0, 0.1, 0.5):
        estimates = []
        for _ in range(draws if noise else 1):
            data = sensor | {"T": clean * (1 + noise * generator.standard_normal(readings))}
            stated = f"{noise}*T" if noise else None
            estimates.append(problem.with_data(data, noise=stated).solve(method).parameters["k"])
        # Fisher's information has a second part here, since the size of the noise also tells about T.
        bound = noise / np.sqrt((1 + 2 * noise**2) * slopes @ slopes)
        error = np.sqrt(np.mean([(estimate.value / k - 1) ** 2 for estimate in estimates]))
        yield Row(experiment, noise, error, np.mean([estimate.stderr / k for estimate in estimates]), bound)


def draw(rows, path):
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    for index, experiment in enumerate(EXPERIMENTS):
        noise, error, bound = 100 * np.transpose(
            [(r.noise, r.error, r.bound) for r in rows if r.experiment == experiment]
        )
        axes.plot(noise, error, f"C{index}o", label=experiment)
        axes.plot(noise, bound, f"C{index}:")
    axes.plot(50, 100 * PAPER, "k*", label="the paper, first experiment")
    axes.set(xlabel="noise (%)", ylabel="RMS error in k (%)", title="Fits, and their Cramér-Rao bounds (dotted)")
    axes.legend()
    figure.savefig(path)


def main(quick=False, method="fd", readings=1000, picture="noise_study.png"):
    rows = []
    print(f"{'experiment':16} noise  RMS error  reported     bound")
    for experiment in EXPERIMENTS:
        for row in study(experiment, readings, 1 if quick else 10, method):
            print(f"{experiment:16} {row.noise:5.0%} {row.error:10.3%} {row.reported:9.3%} {row.bound:9.3%}")
            rows.append(row)
    needed = readings * (rows[2].bound / PAPER) ** 2
    print(f"The paper reports {PAPER:.3%} in the first at 50%. The bound is that low from {needed:,.0f} readings on.")
    draw(rows, picture)
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="one draw instead of ten")
    parser.add_argument("--method", default="fd")
    parser.add_argument("--readings", type=int, default=1000)
    parser.add_argument("--picture", default="noise_study.png")
    main(**vars(parser.parse_args()))

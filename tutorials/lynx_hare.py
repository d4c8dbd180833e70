"""Fitting real data: Lotka and Volterra's equations, and the Hudson's Bay Company's pelt counts of 1900 to 1920.

    python tutorials/lynx_hare.py [--quick] [--picture lynx_hare.png]

`pdsl examples lynx_hare` prints the equation file. Four rates and both initial populations are unknown.
"""

import argparse

import numpy as np

import pdsl


def period(solution):
    first, second = solution["hare - gamma/delta"].crossings(0)[:3:2]
    return second.value - first.value


def main(quick=False, picture="lynx_hare.png"):
    problem = pdsl.Problem.load("lynx_hare")

    print("1. With nothing said about the noise, each species gets one estimated deviation.\n")
    plain = problem.solve()
    print(plain)
    plain.plot(picture)

    print("\n2. Counts are more likely off by a share than by a fixed amount. Say 20%, and see if the misfit agrees.\n")
    counts = problem.statement.data.columns
    proportional = problem.with_data(counts, noise={"hare": "0.2*hare", "lynx": "0.2*lynx"}).solve()
    print(proportional)

    print("\n3. The rates are strongly correlated, so carry their whole covariance into anything that you derive.\n")
    values = [estimate.value for estimate in proportional.parameters.values()]
    draws = np.random.default_rng(0).multivariate_normal(values, proportional.fit.covariance, 4 if quick else 100)
    periods = [period(problem.replace(**dict(zip(proportional.parameters, row))).solve()) for row in draws]
    print(f"The cycle lasts {period(proportional):.2f} ± {np.std(periods, ddof=1):.2f} years.")

    print("\n4. Harvest cannot be told from death: both are flagged, and the other rates are still reported.\n")
    source = problem.statement.source
    harvested = {
        "unknowns": {**source["unknowns"], "harvest": {"guess": 0.1}},
        "equations": [source["equations"][0], "lynx' = (delta*hare - gamma - harvest)*lynx"],
    }
    print(pdsl.Problem(**{**source, **harvested}, data=counts).solve())
    return plain, proportional, periods


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="four draws for the period's error instead of a hundred")
    parser.add_argument("--picture", default="lynx_hare.png")
    main(**vars(parser.parse_args()))

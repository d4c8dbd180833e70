"""Run these with `python -m benchmarks --suite evolution`."""

from benchmarks.compare import Comparison, Entry

EDNN = Entry("pdsl", {"method": "ednn"})


def recipe(variant, **options):
    theirs = Entry("pdsl_recipe", {"stepper": "euler", "step": 1e-3, **options})
    return Comparison("evolution", "nonlocal_allen_cahn", "euler-recipe", theirs, EDNN, variant, slow=True)


def scimba(problem, layers, activation, points, epochs, dampings, scheme, steps_per_frame):
    """`dampings` are those of the initial fit and of the steps."""
    setup = {"layers": layers, "activation": activation, "points": points, "epochs": epochs}
    setup |= {"fit_damping": dampings[0], "damping": dampings[1], "scheme": scheme, "steps_per_frame": steps_per_frame}
    theirs = Entry("scimba_galerkin", setup, threads=1)
    return Comparison("evolution", problem, "scimba-galerkin", theirs, EDNN, f"{activation}, {scheme}")


EVOLUTION = [
    recipe("dense 16x16", layers=[16, 16], points=64, tol=1e-4),
    recipe("lattice", tol=2e-4),
    scimba("allen_cahn_2d", [16, 16], "tanh", 1500, 40, (1e-6, 1e-5), "rk2", 2),
    scimba("heat_2d", [12, 12], "tanh", 300, 40, (1e-7, 1e-6), "rk2", 8),
    # This solution is a sum of sines, which suits one layer of them unusually well.
    scimba("heat_2d", [16], "sine", 300, 50, (1e-8, 1e-6), "rk2", 4),
]

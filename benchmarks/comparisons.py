"""Every comparison, with the fastest set-up of the peer that a search found."""

from dataclasses import replace

from benchmarks.compare import Comparison, Entry
from benchmarks.evolution.comparisons import EVOLUTION

PINN = Entry("pdsl", {"method": "pinn"})
FD = Entry("pdsl", {"method": "fd"})
DEEPXDE_LAYERS = [20, 20, 20]
ADAPTIVE = {"adaptive_matrix_regularization": True}


def deepxde(suite, problem):
    return Comparison(suite, problem, "deepxde", Entry("deepxde"), PINN, slow=True)


def scimba(suite, problem, back_end, layers, activation, points, bc_weight, damping, **options):
    """The optimiser is the energy natural gradient. `points` counts those inside and those on the boundary."""
    setup = {"layers": layers, "activation": activation, "points": points[0], "boundary_points": points[1]}
    setup |= {"bc_weight": float(bc_weight), "matrix_regularization": damping, **options}
    theirs = Entry(f"scimba_{back_end}", setup, threads=1)
    return Comparison(suite, problem, "scimba", theirs, PINN, f"{back_end}, {activation}", target=1e-6, cap=30.0)


def py_pde(problem, cells, **setup):
    variant = f"{cells}² " + ("Fourier modes" if setup.get("spectral") else "cells")
    variant += ", with its compilation" * setup.get("first_run", False)
    return Comparison("grid", problem, "py-pde", Entry("py_pde", {"cells": cells, **setup}), FD, variant)


def dedalus(problem, **setup):
    variant = "{modes} modes, {stepper}".format(**setup)
    return Comparison("grid", problem, "dedalus", Entry("dedalus", setup, threads=1), FD, variant)


def devito(**setup):
    ours = Entry("pdsl_step", {name: setup[name] for name in ("cells", "steps_per_frame")})
    return Comparison("grid", "allen_cahn_2d", "devito", Entry("devito", setup), ours, "one step on 512²")


def solve_ivp(method, rtol, tol=None):
    """With a `tol`, the peer's `rtol` is that at which its true error is as small as the one that pdsl delivers."""
    ours = Entry("pdsl", FD.setup | ({"tol": tol} if tol else {}))
    variant = method + ", to the error that pdsl delivers" * bool(tol)
    theirs = Entry("solve_ivp", {"method": method, "rtol": rtol}, threads=1)
    return Comparison("grid", "lotka_volterra", "scipy", theirs, ours, variant)


def after_replace(comparison, parameter):
    """The same comparison, in which pdsl has solved the problem before with another value of this parameter."""
    ours = replace(comparison.ours, setup=comparison.ours.setup | {"replaced": parameter})
    return replace(comparison, suite="replace", ours=ours, variant=f"{comparison.variant}; pdsl after replace")


def with_its_layers(comparison):
    """The same comparison, in which pdsl trains a perceptron with the peer's layers and activation."""
    setup = comparison.theirs.setup
    activation = {"sine": "sin"}.get(setup.get("activation"), "tanh")
    network = {"layers": setup.get("layers", DEEPXDE_LAYERS), "activation": activation}
    variant = ", ".join(filter(None, [comparison.variant, "the same layers"]))
    return replace(comparison, suite="dense", ours=Entry("pdsl", PINN.setup | network), variant=variant)


COMPARISONS = [
    *EVOLUTION,
    deepxde("neural", "poisson"),
    deepxde("neural", "heat_flux"),
    deepxde("neural", "burgers"),
    scimba("neural", "poisson", "torch", [16, 16], "tanh", (400, 160), 100, 1e-12),
    scimba("neural", "poisson", "jax", [32], "tanh", (400, 160), 100, 1e-8, linesearch="armijo", **ADAPTIVE),
    deepxde("neural-more", "lane_emden"),
    deepxde("neural-more", "wave"),
    deepxde("neural-more", "lotka_volterra"),
    scimba("neural-more", "laplace", "torch", [20, 20], "tanh", (600, 200), 30, 1e-8, **ADAPTIVE),
    scimba("neural-more", "laplace", "jax", [20, 20], "tanh", (600, 200), 30, 1e-8, linesearch="armijo", **ADAPTIVE),
    # This solution is a sum of five sines, which one layer of sines holds exactly. With tanh, scimba is near 1e-3.
    scimba("neural-more", "poisson_5d", "torch", [32], "sine", (400, 400), 100, 1e-8),
    scimba("neural-more", "poisson_5d", "jax", [32], "sine", (400, 400), 100, 1e-8),
    py_pde("poisson", 96),
    py_pde("poisson", 288),
    # At a step of h²/8, half the stable one, Euler's error cancels most of the stencil's.
    py_pde("heat_2d", 64, solver="euler", steps_per_frame=132),
    py_pde("heat_2d", 64, solver="euler", steps_per_frame=132, first_run=True, backend="jax"),
    py_pde("heat_2d", 192, solver="euler", steps_per_frame=1180),
    py_pde("allen_cahn_2d", 288, solver="runge-kutta", steps_per_frame=40, backend="jax"),
    py_pde("allen_cahn_2d", 40, solver="runge-kutta", steps_per_frame=2, spectral=True),
    py_pde("allen_cahn_2d", 288, solver="runge-kutta", steps_per_frame=40, backend="jax", first_run=True),
    dedalus("burgers", modes=640, stepper="SBDF3", steps_per_frame=20, halvings=4),
    dedalus("burgers", modes=1024, stepper="SBDF3", steps_per_frame=60, halvings=4),
    dedalus("kdv", modes=80, stepper="CNAB2", steps_per_frame=74, halvings=4),
    dedalus("kdv", modes=96, stepper="RK443", steps_per_frame=118),
    dedalus("gray_scott", modes=256, stepper="SBDF3", steps_per_frame=5, halvings=2, doublings=3),
    dedalus("turing", modes=80, stepper="SBDF4", steps_per_frame=50, halvings=5),
    devito(cells=512, steps_per_frame=200, language="C"),
    solve_ivp("LSODA", 1e-5),
    after_replace(solve_ivp("LSODA", 1e-5), "a"),
    after_replace(solve_ivp("LSODA", 1e-9, tol=1e-4), "a"),
    after_replace(py_pde("heat_2d", 64, solver="euler", steps_per_frame=132), "D"),
    after_replace(py_pde("allen_cahn_2d", 40, solver="runge-kutta", steps_per_frame=2, spectral=True), "D"),
    after_replace(dedalus("burgers", modes=640, stepper="SBDF3", steps_per_frame=20, halvings=4), "nu"),
]
COMPARISONS += [with_its_layers(comparison) for comparison in COMPARISONS if comparison.ours == PINN]

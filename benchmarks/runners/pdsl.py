"""pdsl as a user calls it. It is charged for reading the problem, compiling, solving and verifying."""

import gc
import importlib
import pkgutil
from functools import partial
from pathlib import Path

import numpy as np

import pdsl
from pdsl.language.syntax import parse_line

EQUATIONS = Path(__file__).parents[1] / "equations"
EARLIER_VALUE = 1.2  # times that of a replaced parameter


def import_all():
    """pdsl imports its parts and builds its grammar late, and imports are charged to no one."""
    for module in pkgutil.walk_packages(pdsl.__path__, "pdsl."):
        if module.name.split(".")[1] in ("language", "compiler", "fields", "numerics", "solvers", "problem"):
            importlib.import_module(module.name)
    for name in ("scipy.fft", "scipy.optimize", "scipy.stats", "sympy.sets.setexpr", "sympy.tensor.tensor", "yaml"):
        importlib.import_module(name)
    parse_line("0")
    gc.collect()


def run(trial, method, tol, replaced=None, **network):
    """`network` has the options of `Pinn`, where the peer's own layers are to be trained.

    With the name of a parameter as `replaced`, the problem is first solved for another value of it. The clock then
    runs for `replace` and the second solve.
    """
    import_all()
    if network:
        method = pdsl.solvers.Pinn(**network)
    own_file = EQUATIONS / f"{trial.name}.yaml"
    source = str(own_file) if own_file.exists() else trial.name
    settings = {"method": method, "tol": tol, "seed": trial.seed, "max_seconds": trial.cap}
    read = partial(pdsl.Problem.load, source)
    if replaced:
        value = read().statement.parameters[replaced]
        earlier = read().replace(**{replaced: EARLIER_VALUE * value})
        earlier.solve(**settings)
        read = partial(earlier.replace, **{replaced: value})
    trial.start()
    solution = read().solve(**settings)

    def predict(*coordinates):
        where = dict(zip(trial.problem.box, coordinates))
        return np.column_stack([solution[field](**where) for field in trial.problem.fields])

    trial.record(predict)

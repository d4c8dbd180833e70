"""Solutions with known fields and a known error, made without a solver."""

import numpy as np
import pytest

import pdsl
from pdsl.compiler.evaluation import evaluate
from pdsl.fields.axes import CellAxis
from pdsl.fields.grid import GridField
from pdsl.language.build import parse_expression
from pdsl.results.report import Report
from pdsl.results.sampling import open_mesh

NODES = tuple(-np.cos(np.pi * np.arange(11) / 10))


def interpolant(statement, name, text, edges):
    coordinates = statement.fields[name]
    cells = 8 if len(coordinates) < 3 else 1
    nodes = NODES if len(coordinates) < 4 else NODES[::5]
    axes = [CellAxis(edges.get(c, np.linspace(*statement.domain[c], cells + 1)), nodes) for c in coordinates]
    mesh = open_mesh({c: axis.points for c, axis in zip(coordinates, axes)})
    return GridField(coordinates, axes, evaluate(statement, parse_expression(statement, text), {}, mesh))


def known_solution(domain, formulas, gap="1e-6", edges=None, margin=0.0, factor=1.0, **keys):
    """The fields are `formulas`. The companion differs from them by `gap`, and is missing if that is None."""
    equations = [f"{name} = {text}" for name, text in formulas.items()]
    statement = pdsl.Problem(domain=domain, **{"fields": list(formulas), "equations": equations} | keys).statement

    def fields(added):
        return {name: interpolant(statement, name, f"{text} + {added}", edges or {}) for name, text in formulas.items()}

    error = 1e-6 if gap else np.inf
    report = Report(
        method="fd",
        options={},
        tol=1e-4,
        seed=0,
        device="cpu",
        seconds=0.1,
        errors=dict.fromkeys(formulas, error),
        scales=dict.fromkeys(formulas, 1.0) if gap else {},
        check="a finer grid",
        factor=factor,
        margin=margin,
        history=((0.05, np.inf), (0.1, error)),
        details={"points": [88]},
    )
    return pdsl.Solution(statement, fields(0), fields(gap) if gap else None, report)


@pytest.fixture(scope="session")
def known():
    return known_solution


@pytest.fixture(scope="session")
def rod():
    return known_solution(
        {"x": [0, 1], "t": [0, 2]},
        {"T": "exp(-t)*sin(pi*x)", "bath": "1 - exp(-t)"},
        fields={"T": ["x", "t"], "bath": ["t"]},
        parameters={"k": 3},
        define={"flux": "-k*T_x"},
        name="Rod",
    )


@pytest.fixture(scope="session")
def plate():
    return known_solution({"x": [-1, 1], "y": [-1, 1]}, {"u": "2 - x^2 - 2*y^2"}, region={"hole": "x^2 + y^2 > 0.25"})

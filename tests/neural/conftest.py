import numpy as np
import pytest
import torch

from pdsl.compiler.evaluation import evaluate, inside


@pytest.fixture(autouse=True, scope="package")
def one_thread():
    """These matrices are small, and a second thread would only wait on a busy machine."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def true_error():
    """The worst field's error against `exact`, in the sense of tol."""

    def measure(problem, solution):
        statement, random = problem.statement, np.random.default_rng(5)
        points = {name: random.uniform(*ends, 2000) for name, ends in statement.domain.items()}
        kept = inside(statement, points)
        points = {name: values[kept] for name, values in points.items()}
        errors = []
        for name, exact in statement.exact.items():
            right = evaluate(statement, exact, {}, points)
            ours = solution[name](**{coordinate: points[coordinate] for coordinate in statement.fields[name]})
            errors.append(np.sqrt(np.mean((ours - right) ** 2)) / right.std())
        return max(errors)

    return measure

import pytest

from pdsl.language.errors import ProblemError
from pdsl.problem import Problem

HEAT = {
    "domain": {"x": [0, 1], "t": [0, 2]},
    "fields": "u",
    "parameters": {"k": 3},
    "equations": "u_t = k*u_xx",
    "conditions": ["u(x, 0) = sin(pi*x)", "u(0, t) = 0", "u(1, t) = 0"],
}


@pytest.fixture(scope="session")
def heat():
    """Makes the heat equation on a rod, with some keys changed."""
    return lambda **keys: Problem(**HEAT | keys)


@pytest.fixture(scope="session")
def refusal():
    """Gives the message of the ProblemError that a call raises."""

    def message(function, /, *arguments, **keys):
        with pytest.raises(ProblemError) as caught:
            function(*arguments, **keys)
        return str(caught.value)

    return message


@pytest.fixture
def load(tmp_path):
    """Loads text as an equation file."""

    def load_text(text):
        (tmp_path / "rod.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return Problem.load(tmp_path / "rod.yaml")

    return load_text


@pytest.fixture(scope="session")
def worst_residual():
    """How far a problem's `exact` is from satisfying its lines, beside the size of their terms."""
    import numpy as np
    import sympy

    from pdsl.language.calculus import substituted
    from pdsl.language.numeric import evaluator
    from pdsl.language.probing import place_points
    from pdsl.language.symbols import Integral

    nodes, weights = np.polynomial.legendre.leggauss(10)

    def quadrature(integrand, bound, lower, upper):
        places = [lower + (upper - lower) * (1 + node) / 2 for node in nodes]
        return (upper - lower) / 2 * sum(w * integrand.xreplace({bound: p}) for w, p in zip(weights, places))

    def worst(problem):
        statement, misses = problem.statement, []
        for relation in statement.relations:
            terms = [substituted(t, statement.exact, statement.fields) for t in sympy.Add.make_args(relation.residual)]
            functions = [evaluator(term.replace(Integral, quadrature), statement.tables) for term in terms]
            points = place_points(statement, relation.fixed, relation.surface, [relation.where])
            for point in filter(evaluator(relation.where), points):
                values = [function(point) for function in functions]
                misses.append(abs(sum(values)) / (1 + sum(map(abs, values))))
        return np.max(misses)

    return worst

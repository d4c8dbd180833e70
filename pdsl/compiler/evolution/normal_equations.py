"""The normal equations J.T (J W' - N) = 0 of all fields, with a penalty for the conditions that are not built in.

J is the derivative of the networks' output by their weights W, and N is the equations' right-hand side: Du and Zaki,
Evolutional deep neural network, Physical Review E 104 (2021).

A moment is a `StateBatch`: the weights at one or more times. A rate is a derivative in time. Rows are a residual at its
quadrature points with its test functions, which are the columns of J. A condition is built in if the form of the field
meets it whatever the weights are. A jet variable is the symbol of a field or of a derivative of it.
"""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from math import prod

from sympy import Expr
from torch import Tensor

from pdsl.compiler.evolution.form import EvolutionForm
from pdsl.compiler.evolution.operators import GalerkinOperator, TestedResidual
from pdsl.compiler.evolution.sampled import SampledExpression, StateBatch
from pdsl.compiler.evolution.space import GridSlice, NetworkSpace
from pdsl.compiler.integrals import local_jet_variables
from pdsl.compiler.scales import typical_value
from pdsl.language.statement import TIME, Relation
from pdsl.language.symbols import JetVariable, jet_variables, partial

_PENALTY = 1e5  # by which the conditions outweigh the equations: more would cost digits in the factors


class NormalEquations:
    """Assembles the equations for the weights of one `space`. `residuals` stand in for the fields' equations.

    `fields` samples each field itself, and `shares` are its quadrature weights, which sum to one. Each of `conditions`
    is a relation that is not built in, its residual, and the indicator of where on its face it holds.
    """

    def __init__(self, space: NetworkSpace, residuals: Mapping[str, Expr]) -> None:
        """Compiles each field's residual on its domain, and each condition that is not built in on its face.

        `space` has the networks with their quadrature grid, and `count` is the number of all their weights.
        """
        self.space = space
        self.count = len(space.first_weights)
        places = {name: space.everywhere(name) for name in residuals}
        self.equations = {name: SampledExpression(space, residuals[name], places[name]) for name in residuals}
        self.fields = {name: SampledExpression(space, JetVariable(name).symbol, places[name]) for name in residuals}
        self.shares = {name: space.shares(places[name]) for name in residuals}
        built_in = [relation for trial in space.trials.values() for relation in trial.built_in]
        penalised = [relation for relation in space.form.conditions if relation not in built_in]
        self.conditions = [
            (item, SampledExpression(space, item.residual, place), SampledExpression(space, item.where, place))
            for item, place in zip(penalised, map(self._place, penalised))
        ]
        self.nonlinear_conditions = any(
            jet_variables(partial(item.residual, jet.symbol))
            for item in penalised
            for jet in jet_variables(item.residual)
        )

    def equation_rows(self, moment: StateBatch, by_mass: bool = True) -> dict[str, TestedResidual]:
        """Each equation, tested by the Jacobian of its own field and scaled so that the matrix has no units.

        With `by_mass` it is also divided by the mean coefficient of the field's rate.
        """
        rows = {}
        for name, equation in self.equations.items():
            divisor = self.space.trials[name].size ** 2 * (_mass(self.space.form, name) if by_mass else 1.0)
            (own,) = self.fields[name].parts(moment)
            rows[name] = TestedResidual(equation, [own.times(self.shares[name] / divisor)])
        return rows

    def linearised(self, moment: StateBatch, of_rates: bool = False) -> GalerkinOperator:
        """The matrix of the equations at one state, or with `of_rates` only its part that multiplies W'."""
        rows = self.equation_rows(moment).values()
        return GalerkinOperator([(item, list(item.residual.parts(moment, of_rates))) for item in rows], self.space)

    def condition_rows(self, moment: StateBatch, size: float) -> GalerkinOperator:
        """The matrix of the conditions' penalty, weighted against equations whose matrix has entries of that size."""
        found = []
        for relation, residual, where in self.conditions:
            parts = list(residual.parts(moment))
            shares = self.space.shares(residual.place) * where.values(moment)
            own = [part for part in parts if part.jet.field in _constrained(self.space.form, relation)]
            rows = TestedResidual(residual, [part.times(shares) for part in own])
            largest = GalerkinOperator([(rows, parts)], self.space).size
            if largest > 0:
                tests = [test.times(_PENALTY * size / largest) for test in rows.tests]
                found.append((TestedResidual(residual, tests), parts))
        return GalerkinOperator(found, self.space)

    def projected(self, rows: Iterable[TestedResidual], moment: StateBatch) -> Tensor:
        """The residuals of the rows times their test functions: one vector over the weights for each state."""
        parts = [item.project(item.residual.values(moment), self.count) for item in rows]
        return sum(parts, moment.weights.new_zeros(len(moment.times), self.count))

    def rms(self, name: str, values: Tensor) -> float:
        """The root mean square of values at a field's points, over the domain and the batch."""
        return float((self.shares[name] * values.square()).sum() / len(values)) ** 0.5

    def _place(self, relation: Relation) -> GridSlice:
        """The slice of the quadrature grid on which a condition holds."""
        domain = self.space.form.statement.domain
        return tuple(
            None if name in relation.free else relation.fixed.get(name, domain[name][0])
            for name in self.space.form.axes
        )


@lru_cache(maxsize=64)
def _mass(form: EvolutionForm, name: str) -> float:
    """The mean coefficient of the field's rate, or in an algebraic equation that of its lowest derivative.

    It is made comparable with a rate by the lengths of the domain.
    """
    statement = form.statement
    residual = form.equations[name].residual
    own = [jet for jet in local_jet_variables(residual) if jet.field == name and not jet.at]
    jet = min(own, key=lambda jet: (-jet.order(TIME), len(jet.derivative)))
    usual = typical_value(statement, partial(residual, jet.symbol))
    return (usual or 1.0) * statement.length(TIME) / prod(map(statement.length, jet.derivative))


def _constrained(form: EvolutionForm, relation: Relation) -> set[str]:
    """The fields whose weights a condition's penalty moves: those of most coordinates, then highest derivative.

    Others in it, such as a bath's temperature, keep to their equations.
    """
    read = local_jet_variables(relation.residual)
    ranks = [(len(form.statement.fields[jet.field]), len(jet.derivative)) for jet in read]
    return {jet.field for jet, rank in zip(read, ranks) if rank == max(ranks)}

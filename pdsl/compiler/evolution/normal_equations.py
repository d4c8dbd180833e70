"""The normal equations J.T (J W' - N) = 0 of all fields, with heavy extra rows for conditions not built in."""

from collections.abc import Iterable, Mapping
from functools import lru_cache

import numpy as np
from sympy import Expr
from torch import Tensor

from pdsl.compiler.evolution.form import EvolutionForm
from pdsl.compiler.evolution.operators import GalerkinOperator, TestedResidual
from pdsl.compiler.evolution.sampled import SampledExpression, StateBatch
from pdsl.compiler.evolution.space import GridSlice, NetworkSpace
from pdsl.compiler.integrals import local_jet_variables
from pdsl.compiler.scales import typical_values
from pdsl.language.statement import TIME, Relation
from pdsl.language.symbols import JetVariable, jet_variables, partial

_PENALTY = 1e5  # by which the conditions outweigh the equations


class NormalEquations:
    """`residuals` stand in for the fields' equations."""

    def __init__(self, space: NetworkSpace, residuals: Mapping[str, Expr]) -> None:
        self.space, self.count, form = space, len(space.first_weights), space.form
        self.equations = {
            name: SampledExpression(space, part, space.everywhere(name)) for name, part in residuals.items()
        }
        self.fields = {
            name: SampledExpression(space, JetVariable(name).symbol, space.everywhere(name)) for name in residuals
        }
        self.shares = {name: space.shares(space.everywhere(name)) for name in residuals}
        rows = [item for item in form.conditions if not any(item in trial.built_in for trial in space.trials.values())]
        self.conditions = [
            (item, SampledExpression(space, item.residual, place), SampledExpression(space, item.where, place))
            for item, place in zip(rows, map(self._place, rows))
        ]
        self.nonlinear_conditions = any(
            jet_variables(partial(item.residual, jet.symbol)) for item in rows for jet in jet_variables(item.residual)
        )

    def equation_rows(self, moment: StateBatch, by_mass: bool = True) -> dict[str, TestedResidual]:
        """Each equation is tested by the Jacobian of its own field, and scaled so that the matrix has no units."""
        rows = {}
        for name, equation in self.equations.items():
            divisor = self.space.trials[name].size ** 2 * (_mass(self.space.form, name) if by_mass else 1.0)
            (own,) = self.fields[name].parts(moment)
            rows[name] = TestedResidual(equation, [own.times(self.shares[name] / divisor)])
        return rows

    def linearised(
        self, rows: Iterable[TestedResidual], moment: StateBatch, of_rates: bool = False
    ) -> GalerkinOperator:
        return GalerkinOperator([(item, list(item.residual.parts(moment, of_rates))) for item in rows], self.space)

    def condition_rows(self, moment: StateBatch, size: float) -> GalerkinOperator:
        """Linearised, and weighted against equations whose matrix has entries of that size."""
        found = []
        for relation, residual, where in self.conditions:
            parts, shares = list(residual.parts(moment)), self.space.shares(residual.place) * where.values(moment)
            own = [part for part in parts if part.jet.field in _constrained(self.space.form, relation)]
            rows = TestedResidual(residual, [part.times(shares) for part in own])
            if (largest := GalerkinOperator([(rows, parts)], self.space).size) > 0:
                found.append(
                    (TestedResidual(residual, [test.times(_PENALTY * size / largest) for test in rows.tests]), parts)
                )
        return GalerkinOperator(found, self.space)

    def projected(self, rows: Iterable[TestedResidual], moment: StateBatch) -> Tensor:
        parts = [item.project(item.residual.values(moment), self.count) for item in rows]
        return sum(parts, moment.weights.new_zeros(len(moment.times), self.count))

    def rms(self, name: str, values: Tensor) -> float:
        """Over the field's points and the batch."""
        return float((self.shares[name] * values.square()).sum() / len(values)) ** 0.5

    def _place(self, relation: Relation) -> GridSlice:
        domain = self.space.form.statement.domain
        return tuple(
            None if name in relation.free else relation.fixed.get(name, domain[name][0])
            for name in self.space.form.axes
        )


@lru_cache(maxsize=64)
def _mass(form: EvolutionForm, name: str) -> float:
    """The usual coefficient of the field's rate, or in an algebraic equation what stands in for it."""
    statement, residual = form.statement, form.equations[name].residual
    own = [jet for jet in local_jet_variables(residual) if jet.field == name and not jet.at]
    jet = min(own, key=lambda jet: (-jet.order(TIME), len(jet.derivative)))
    usual = float(np.nan_to_num(typical_values(statement, partial(residual, jet.symbol)), posinf=0, neginf=0).mean())
    lengths = [statement.length(other) for other in jet.derivative]
    return (usual or 1.0) * statement.length(TIME) / float(np.prod(lengths))


def _constrained(form: EvolutionForm, relation: Relation) -> set[str]:
    """The fields that give way to a condition. Others, such as a bath's temperature, keep to their equations."""
    read = local_jet_variables(relation.residual)
    ranks = [(len(form.statement.fields[jet.field]), len(jet.derivative)) for jet in read]
    return {jet.field for jet, rank in zip(read, ranks) if rank == max(ranks)}

"""The model from which a window's first fit starts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from pdsl.compiler.residuals import pieces
from pdsl.compiler.residuals.kinks import interface_factors
from pdsl.compiler.residuals.lowering import Residuals
from pdsl.compiler.residuals.singularities import Singularity
from pdsl.fields.formula import Formula
from pdsl.fields.network import NetworkField, Term
from pdsl.language.statement import Statement
from pdsl.language.symbols import JetVariable
from pdsl.solvers.base import Stalled, Task
from pdsl.solvers.neural.collocation import AdaptiveCollocation
from pdsl.solvers.neural.enrichment import ROUGH, GreedyEnrichment, Termination, UnitBudget
from pdsl.solvers.neural.formulation import Formulation
from pdsl.solvers.neural.model import Model
from pdsl.solvers.neural.placement import UnitPlacement, is_plain, level_of

Ramp = Sequence[tuple[float, Statement]]  # milder problems, each with the share of the data that it has

_MOST_SEEDED = 6  # features that get units from the start
_MOST_STARTING = 200  # units in a term


@dataclass(frozen=True)
class InitialModels:
    """For the window of these `points`, in which `base` is given."""

    formulation: Formulation
    points: AdaptiveCollocation
    base: Mapping[str, NetworkField]
    task: Task

    def after(self, before: Model, part: Statement, along: str) -> Model:
        """The units of the window before, which solved `part`, holding its final state."""
        statement, device = self.points.statement, self.task.device
        terms = [
            (
                name,
                self.points.layout(name, term).moved_from(
                    UnitPlacement(part, name, term.cell, device, level_of(term)), term
                ),
            )
            for name, term in before.terms
            if term.factor is None
        ]
        model, at = Model(self.base, tuple(terms)), ((along, statement.domain[along][0]),)
        if not self.points.residuals.linear:
            held = {
                name: JetVariable(pieces.earlier(name), (), at).symbol for name in self.formulation.statement.fields
            }
            model = self._growth(pieces.imitation(statement, held)).solved(model, ROUGH)
        return self._with_interfaces(model)

    def correcting(self, singularities: tuple[Singularity, ...]) -> Model:
        """A few units that are to correct the base, which has these singular terms."""
        return self._with_interfaces(replace(self._few(), singularities=singularities))

    def first(self, ramp: Ramp) -> Model:
        """A few units near the guess, or as many as solve the problems of the ramp, one from the other."""
        model, guess = self._few(), self.formulation.start
        limits = UnitBudget(_MOST_STARTING * len(model.terms))
        if guess and not self.points.residuals.linear:
            model = self._growth(replace(guess, domain=self.points.statement.domain)).fit(model, 1e-2, limits).model
        for share, milder in ramp:
            fit = self._growth(milder).fit(model, share * ROUGH, limits)
            if fit.outcome is not Termination.MET:
                raise Stalled(f"It found no solution with {share:.1%} of the problem's data.")
            model = fit.model
        return self._with_interfaces(model)

    def _few(self) -> Model:
        statement, features, terms = self.points.statement, self.formulation.features[:_MOST_SEEDED], []
        for name, own in statement.fields.items():
            for cell in pieces.cells(self.formulation.joints, own):
                layout = UnitPlacement(statement, name, cell, self.task.device)
                units = layout.initial(self.points.random).joined(layout.rows()).joined(layout.toward(features))
                terms.append((name, Term(units, None, cell)))
                for layer in self.formulation.layers if set(statement.space) <= set(own) else ():
                    lifted = UnitPlacement(
                        statement, name, cell, self.task.device, Formula(statement, layer.level, own)
                    )
                    terms.append((name, Term(lifted.across(layer.width), None, cell)))
        return Model(self.base, tuple(terms))

    def _growth(self, statement: Statement) -> GreedyEnrichment:
        residuals = Residuals(statement, self.points.residuals.scales, self.task.device, layers=self.formulation.layers)
        return GreedyEnrichment(AdaptiveCollocation(residuals, self.points.random), self.task)

    def _with_interfaces(self, model: Model) -> Model:
        statement = self.formulation.statement
        added = [
            (name, Term(self.points.layout(name, term).constant(), Formula(statement, factor, own), term.cell))
            for name, own in statement.fields.items()
            for factor in interface_factors(statement, name)
            for owner, term in model.terms
            if owner == name and is_plain(term)
        ]
        return self.points.with_small_holes(model.with_terms([*model.terms, *added]))

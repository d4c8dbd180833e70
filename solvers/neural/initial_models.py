"""The model from which a window's first fit starts.

A window is a stretch of time that is fitted by itself, or the whole of a steady problem. A model is a fixed `base` plus
terms, each a sum of Gaussian units times an optional singular factor; a plain term is a network of the coordinates with
no factor. A feature is a box around something narrow in the data. A ramp is a continuation in the strength of the data.
"""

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
from pdsl.solvers.neural.collocation import AdaptiveCollocation, FirstUnits
from pdsl.solvers.neural.enrichment import GreedyEnrichment
from pdsl.solvers.neural.formulation import Formulation
from pdsl.solvers.neural.model import Model
from pdsl.solvers.neural.placement import UnitPlacement, is_plain
from pdsl.solvers.neural.unit_selection import ROUGH
from pdsl.solvers.neural.window_fit import Termination, UnitBudget

Ramp = Sequence[tuple[float, Statement]]  # milder problems, each with the share of the data that it has

_MOST_SEEDED = 6  # features that get units from the start; growth finds the others
_MOST_STARTING = 200  # units in a term: a start must be cheap beside the fit that follows
_NEAR_THE_GUESS = 1e-2  # a residual at which a model is as good a start as the guess itself


@dataclass(frozen=True)
class InitialModels:
    """Makes first models for the window of these `points`, in which `base` is given."""

    formulation: Formulation
    points: AdaptiveCollocation
    base: Mapping[str, NetworkField]
    task: Task

    def after(self, before: Model, part: Statement, along: str) -> Model:
        """The units of the window before, which solved `part`, moved to this one and holding that one's last state."""
        statement = self.points.statement
        terms = []
        for name, term in before.terms:
            if term.factor is None:
                old = UnitPlacement.of(part, name, term, self.task.device)
                terms.append((name, self.points.placement(name, term).moved_from(old, term)))
        model = Model(self.base, tuple(terms))
        if not self.points.residuals.linear:  # a linear fit needs no start
            at = ((along, statement.domain[along][0]),)
            names = self.formulation.statement.fields
            held = {name: JetVariable(pieces.earlier(name), (), at).symbol for name in names}
            model = self._enrichment(pieces.imitation(statement, held)).solved(model, ROUGH)
        return self._with_known_singularities(model)

    def correcting(self, singularities: tuple[Singularity, ...]) -> Model:
        """A few units that are to correct the base, which has these singular terms."""
        return self._with_known_singularities(replace(self._few(), singularities=singularities))

    def first(self, ramp: Ramp) -> Model:
        """A few units near the guess, or as many as solve the problems of the ramp, one from the other."""
        model = self._few()
        budget = UnitBudget(_MOST_STARTING * len(model.terms))
        if self.formulation.start and not self.points.residuals.linear:
            guess = replace(self.formulation.start, domain=self.points.statement.domain)
            model = self._enrichment(guess).fit(model, _NEAR_THE_GUESS, budget).model
        for share, milder in ramp:
            fit = self._enrichment(milder).fit(model, share * ROUGH, budget)
            if fit.outcome is not Termination.MET:
                raise Stalled(f"It found no solution with {share:.1%} of the problem's data.")
            model = fit.model
        return self._with_known_singularities(model)

    def _few(self) -> Model:
        """Wide units for each network, narrow ones at the data's features, and a term for each thin curved layer."""
        statement = self.points.statement
        device = self.task.device
        features = self.formulation.features[:_MOST_SEEDED]
        terms = []
        for name, cell, subdomain in self.formulation.supports:
            own = statement.fields[name]
            plain = UnitPlacement(statement, name, cell, subdomain, device)
            units = plain.initial(self.points.random).joined(plain.rows()).joined(plain.toward(features))
            terms.append((name, Term(units, None, cell, subdomain)))
            for layer in self.formulation.layers if set(statement.space) <= set(own) else ():
                lifted = UnitPlacement(statement, name, cell, subdomain, device, Formula(statement, layer.level, own))
                terms.append((name, Term(lifted.across(layer.width), None, cell, subdomain)))
        return Model(self.base, tuple(terms))

    def _enrichment(self, statement: Statement) -> GreedyEnrichment:
        """A fit of the same fields to another statement."""
        residuals = Residuals(statement, self.points.residuals.scales, self.task.device, layers=self.formulation.layers)
        return GreedyEnrichment(AdaptiveCollocation(residuals, self.points.random), self.task)

    def _with_known_singularities(self, model: Model) -> Model:
        return with_known_singularities(self.formulation, self.points, model, UnitPlacement.constant)


def with_known_singularities(
    formulation: Formulation, points: AdaptiveCollocation, model: Model, start: FirstUnits
) -> Model:
    """The model with terms for the curves along which the equations switch, and for small holes."""
    statement = formulation.statement
    terms = list(model.terms)
    for name, own in statement.fields.items():
        plain = [term for owner, term in model.terms if owner == name and is_plain(term)]
        for factor in interface_factors(statement, name):
            for term in plain:
                network = start(points.placement(name, term))
                terms.append((name, replace(term, network=network, factor=Formula(statement, factor, own))))
    return points.with_small_holes(model.with_terms(terms), start)

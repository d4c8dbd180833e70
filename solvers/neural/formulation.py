"""What the networks are to solve, for each of the two methods."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.audit.defect import Defect
from pdsl.compiler.discontinuities.breaks import breaks, switches
from pdsl.compiler.discontinuities.fluxes import differentiated_jumps
from pdsl.compiler.evaluation import evaluate
from pdsl.compiler.lengthscales.layers import Layer, boxed_features, data_layers, wall_layers
from pdsl.compiler.residuals import pieces
from pdsl.compiler.residuals.boundary_functionals import NoTrialFunction
from pdsl.compiler.residuals.trial import TrialFunction, substituted, trial_functions
from pdsl.compiler.scales import Scale, field_scales, layer_thickness
from pdsl.fields.base import Floats
from pdsl.language.printing import to_text
from pdsl.language.statement import Relation, Statement
from pdsl.language.symbols import Floor, If, differentiate, jet_variables, symbol
from pdsl.solvers.neural.peaks import PeakSearch

_MOST_CELLS = 4  # of a defect; the next audit reports the others if they still matter


@dataclass(frozen=True)
class Formulation:
    """`statement` is in terms of the networks, with its joints as conditions. `start` fits them to the guess.

    `along` is the coordinate that may be cut into windows. Without `trials` the networks are the fields themselves.
    """

    statement: Statement
    joints: pieces.Joints
    along: str | None
    scales: Mapping[str, Scale]
    start: Statement | None
    features: Floats  # boxes that the points must not miss
    trials: Mapping[str, TrialFunction] | None = None
    helpers: frozenset[str] = frozenset()  # fields that the user did not state
    layers: tuple[Layer, ...] = ()

    @cached_property
    def linear(self) -> bool:
        from pdsl.compiler.residuals.lowering import Residuals  # it loads torch, which an objection does not need

        return Residuals(self.statement, self.scales).linear

    @cached_property
    def peak_searches(self) -> list[PeakSearch]:
        searches = (PeakSearch(self.statement, relation) for relation in self.statement.relations)
        return [search for search in searches if search]

    def revisiting(self, defects: Sequence[Defect]) -> "Formulation":
        """With the worst cells of each defect as its first features."""
        boxes = []
        for defect in (defect for defect in defects if defect.cells):
            count = min(_MOST_CELLS, *map(len, defect.cells.values()))
            spans = [
                defect.cells.get(name, np.array([ends] * count))[:count] for name, ends in self.statement.domain.items()
            ]
            boxes.append(np.stack(spans, 1))
        return replace(self, features=np.concatenate([*boxes, self.features]))

    def present(self, networks: Mapping[str, Any]) -> dict[str, Any]:
        """The user's fields."""
        return {name: field for name, field in self.fields(networks).items() if name not in self.helpers}

    def fields(self, networks: Mapping[str, Any]) -> dict[str, Any]:
        from pdsl.compiler.residuals.trial_field import TrialField
        from pdsl.fields.formula import Formula

        if self.trials is None:
            return {name: networks[name] for name in self.statement.fields}
        return {
            name: TrialField(own, Formula(self.statement, self.trials[name].expression, own), networks[name])
            for name, own in self.statement.fields.items()
        }

    def leverage(self, name: str) -> float:
        """The variation of a network for a unit of variation in its field."""
        return self.trials[name].leverage if self.trials else 1.0

    def describe(self) -> dict[str, str]:
        """Each trial function as text, in which the network is N."""
        texts = {}
        for name, trial in (self.trials or {}).items():
            network = next(
                word
                for word in ("N", "Net", "Network")
                if word not in {*self.statement.parameters, *self.statement.domain}
            )
            naming = replace(self.statement, fields={network: self.statement.fields[name]})
            texts[name] = to_text(
                pieces.placed(self.statement, trial.expression, {}, {name: network}.__getitem__), naming
            )
        return texts


def with_penalties(statement: Statement) -> Formulation:
    along, scales = pieces.marching_coordinate(statement), field_scales(statement)
    joints = pieces.joints(statement, along)
    joined, start = pieces.with_joints(statement, joints), _start(statement, scales)
    return Formulation(joined, joints, along, scales, start, boxed_features(statement), layers=_layers(statement))


def with_trial_functions(statement: Statement) -> Formulation:
    """Raises NoTrialFunction where there are none."""
    trials = trial_functions(statement)
    expressions = {name: trial.expression for name, trial in trials.items()}
    for name, expression in expressions.items():
        _check_smoothness(statement, name, expression)
    # A kink in a trial function is a joint like any other: the network must kink the other way.
    known = replace(statement, equations=statement.equations + pieces.imitation(statement, expressions).equations)
    along = pieces.marching_coordinate(replace(known, conditions=statement.conditions))
    kinks = breaks(pieces.imitation(statement, expressions))
    if along and (kinks[along] or any(differentiated_jumps(statement, item, along) for item in statement.equations)):
        along = None
    joints = pieces.joints(known, along)
    if rough := [name for name, places in kinks.items() if places and name not in joints]:
        raise NoTrialFunction(f"the conditions kink too often along {rough[0]}")
    joined = pieces.with_joints(replace(statement, conditions=()), joints)
    equations, conditions = (substituted(statement, trials, part) for part in (joined.equations, joined.conditions))
    if start := _start(statement, field_scales(statement)):
        start = replace(start, equations=substituted(statement, trials, start.equations), periodic=joined.periodic)
    scales = {name: trial.scale for name, trial in trials.items()}
    joined = replace(joined, equations=equations, conditions=conditions)
    return Formulation(
        joined, joints, along, scales, start, boxed_features(statement), trials, layers=_layers(statement)
    )


def turned_down(statement: Statement, share: float) -> Statement:
    """The problem with only a share of whatever drives its fields away from constants."""
    scales = field_scales(statement)

    def milder(relation: Relation) -> Relation:
        read = jet_variables(relation.residual)
        rest = {jet.symbol: sympy.Float(0 if jet.derivative else scales[jet.field].offset) for jet in read}
        relief = (1 - share) * relation.residual.xreplace(rest)
        return replace(relation, residual=relation.residual - relief, written=relation.written - relief)

    equations, conditions = (tuple(map(milder, part)) for part in (statement.equations, statement.conditions))
    return replace(statement, equations=equations, conditions=conditions)


def _layers(statement: Statement) -> tuple[Layer, ...]:
    return data_layers(statement) + (wall_layers(statement, layer_thickness(statement)) if statement.regions else ())


def _start(statement: Statement, scales: Mapping[str, Scale]) -> Statement | None:
    targets = {name: statement.guess.get(name, sympy.Float(scale.offset)) for name, scale in scales.items()}
    return pieces.imitation(statement, targets) if statement.guess else None


def _check_smoothness(statement: Statement, name: str, trial: Expr) -> None:
    """No point would see a kink in the trial function that no joint covers, and the answer would be wrong."""
    if any(switch.along(statement) is None for switch in switches(statement, trial)):
        raise NoTrialFunction(
            f"the boundary or the conditions of {name} have a corner or a kink that follows no coordinate"
        )
    known = trial.xreplace({jet.symbol: sympy.S.Zero for jet in jet_variables(trial)})
    random = np.random.default_rng(0)
    points = {coordinate: random.uniform(*ends, 64) for coordinate, ends in statement.domain.items()}
    size = np.abs(evaluate(statement, known, {}, points)).max()
    for coordinate, ends in statement.domain.items():
        for end, other in (ends, ends[::-1]) if known.has(If, Floor) else ():
            on, beside = (
                evaluate(statement, known, {}, points | {coordinate: end + d * (other - end)}) for d in (0, 1e-13)
            )
            if np.median(np.abs(on - beside)) > 1e-5 * size:
                raise NoTrialFunction(f"the conditions of {name} switch right at {coordinate} = {end:g}")
    for coordinate in statement.periodic:
        highest = max(jet.order(coordinate) for item in statement.equations for jet in jet_variables(item.residual))
        for expression in (known, trial.xreplace({jet.symbol: sympy.S.One for jet in jet_variables(trial)}) - known):
            for _ in range(highest if expression.has(symbol(coordinate)) else 0):
                first, last = (
                    evaluate(statement, expression, {}, points | {coordinate: end})
                    for end in statement.domain[coordinate]
                )
                if np.abs(first - last).max() > 1e-10 * np.abs(evaluate(statement, expression, {}, points)).max():
                    raise NoTrialFunction(f"the conditions of {name} are not smooth across the ends of {coordinate}")
                expression = differentiate(expression, coordinate, statement.fields)

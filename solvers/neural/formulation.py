"""What the networks are to solve: the statement with penalties for its conditions, or in terms of trial functions.

A relation is an equation or a condition. A trial function is an expression of a network that meets the conditions
whatever the network is. A joint is a value of a coordinate at which the domain is cut into cells, and a material is a
part between curved interfaces. Each has a network of its own. A window is a stretch of time that is fitted by itself. A
feature is a box around something narrow. A defect is a failure that the audit of an answer found, with the boxes,
`cells`, where it is worst. A field's `Scale` has its typical level, `offset`, and variation, `size`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import sympy

from pdsl.compiler.audit.defect import Defect
from pdsl.compiler.discontinuities.breaks import breaks
from pdsl.compiler.discontinuities.fluxes import differentiated_jumps
from pdsl.compiler.lengthscales.layers import Layer, boxed_features, data_layers, wall_layers
from pdsl.compiler.residuals import pieces
from pdsl.compiler.residuals.boundary_functionals import NoTrialFunction
from pdsl.compiler.residuals.interfaces import (
    Material,
    interface_levels,
    materials,
    wall_level,
    with_interfaces,
    without_idle_interfaces,
)
from pdsl.compiler.residuals.trial import TrialFunctions, check_smoothness, substituted, trial_functions
from pdsl.compiler.scales import Scale, field_scales, layer_thickness
from pdsl.fields.base import Floats
from pdsl.language.printing import to_text
from pdsl.language.statement import NEARNESS, Relation, Statement
from pdsl.language.symbols import jet_variables
from pdsl.solvers.neural.peaks import PeakSearch

if TYPE_CHECKING:  # these load torch, which an objection does not need, so they are imported where they are used
    from pdsl.fields.network import Cell, Subdomain

_MOST_CELLS = 4  # of a defect; the next audit reports the others if they still matter
_SLIVER = 10 * NEARNESS  # of the domain. Units this narrow would meet a condition, and leave the field beside it free.


@dataclass(frozen=True)
class Formulation:
    """`statement` is in terms of the networks, with its joints and interfaces as conditions.

    `along` is the coordinate that may be cut into windows. `start` is the problem of fitting the networks to the
    guess, if there is one. Without `trials` the networks are the fields themselves.
    """

    statement: Statement
    joints: pieces.Joints
    along: str | None
    scales: Mapping[str, Scale]
    start: Statement | None
    features: Floats  # boxes that the points must not miss, as (boxes, coordinates, ends)
    trials: TrialFunctions | None = None
    helpers: frozenset[str] = frozenset()  # fields that the user did not state
    layers: tuple[Layer, ...] = ()
    materials: Sequence[Material] = ()

    @cached_property
    def linear(self) -> bool:
        """Whether every relation is linear in the fields."""
        from pdsl.compiler.residuals.lowering import Residuals

        return Residuals(self.statement, self.scales).linear

    @cached_property
    def kinked(self) -> bool:
        """Whether a term switches with the fields without a jump, as abs(u) does."""
        from pdsl.compiler.residuals.lowering import Residuals

        return not self.linear and Residuals(self.statement, self.scales).kinked

    @cached_property
    def peak_searches(self) -> list[PeakSearch]:
        """One for each relation that has a term which could peak with the solution."""
        searches = (PeakSearch(self.statement, relation) for relation in self.statement.relations)
        return [search for search in searches if search]

    @cached_property
    def supports(self) -> list[tuple[str, "Cell", "Subdomain | None"]]:
        """Where each field has a network of its own: in each cell between joints, for each material."""
        return [
            (name, cell, subdomain)
            for name, own in self.statement.fields.items()
            for subdomain in self._subdomains(own) or (None,)
            for cell in pieces.cells(self.joints, own)
        ]

    def _subdomains(self, coordinates: tuple[str, ...]) -> list["Subdomain"]:
        """The materials, for a function of these coordinates. There are none unless it is a function of space.

        Each has the material's indicator function, its bounding box as (axis, lower, upper), and the level set of
        the domain's curved wall, if there is one.
        """
        from pdsl.fields.formula import Formula
        from pdsl.fields.network import Subdomain

        statement = self.statement
        if not self.materials or not set(statement.space) <= set(coordinates):
            return []
        level = wall_level(statement)
        wall = None if level is None else Formula(statement, level, coordinates)
        subdomains = []
        for material in self.materials:
            hull = tuple((coordinates.index(name), *ends) for name, ends in material.extent.items())
            subdomains.append(Subdomain(Formula(statement, material.indicator, coordinates), hull, wall))
        return subdomains

    def revisiting(self, defects: Sequence[Defect]) -> "Formulation":
        """The formulation with the worst cells of each defect as its first features."""
        boxes = []
        for defect in (defect for defect in defects if defect.cells):
            count = min(_MOST_CELLS, *map(len, defect.cells.values()))
            spans = [
                defect.cells.get(name, np.array([ends] * count))[:count] for name, ends in self.statement.domain.items()
            ]
            boxes.append(np.stack(spans, 1))
        return replace(self, features=np.concatenate([*boxes, self.features]))

    def present(self, networks: Mapping[str, Any]) -> dict[str, Any]:
        """The fields that the user stated, from their networks."""
        return {name: field for name, field in self.fields(networks).items() if name not in self.helpers}

    def fields(self, networks: Mapping[str, Any]) -> dict[str, Any]:
        """All the fields, from their networks: those themselves, or their trial functions."""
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
        """Each trial function as text, in which the network is N, or a longer name if that is taken."""
        taken = {*self.statement.parameters, *self.statement.domain}
        network = next(word for word in ("N", "Net", "Network") if word not in taken)
        texts = {}
        for name, trial in (self.trials or {}).items():
            renamed = pieces.placed(self.statement, trial.expression, {}, lambda _: network)
            texts[name] = to_text(renamed, replace(self.statement, fields={network: self.statement.fields[name]}))
        return texts


def with_penalties(statement: Statement) -> Formulation:
    """The formulation of `pinn`, in which every condition is a residual. It may raise NoInterfaceConditions."""
    along = pieces.marching_coordinate(statement)
    scales = field_scales(statement)
    joints = pieces.joints(statement, along)
    joined = pieces.with_joints(without_idle_interfaces(with_interfaces(statement)), joints)
    return Formulation(
        joined,
        joints,
        along,
        scales,
        _start(statement, scales),
        _features(statement),
        layers=_layers(statement),
        materials=materials(joined),
    )


def with_trial_functions(statement: Statement) -> Formulation:
    """The formulation of `lagaris`, in which the conditions are built in. Raises NoTrialFunction if they cannot be."""
    if interface_levels(statement):
        raise NoTrialFunction("a trial function cannot join materials along an interface that follows no coordinate")
    trials = trial_functions(statement)
    expressions = {name: trial.expression for name, trial in trials.items()}
    for name, expression in expressions.items():
        check_smoothness(statement, name, expression)
    # A kink in a trial function is a joint like any other: the network must kink the other way.
    imitation = pieces.imitation(statement, expressions)
    kinks = breaks(imitation)
    known = replace(statement, equations=statement.equations + imitation.equations)
    along = pieces.marching_coordinate(known)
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
    features = _features(statement)
    return Formulation(joined, joints, along, scales, start, features, trials, layers=_layers(statement))


def turned_down(statement: Statement, share: float) -> Statement:
    """The problem with only a share of whatever drives its fields away from constants, for continuation."""
    scales = field_scales(statement)

    def milder(relation: Relation) -> Relation:
        """The relation less 1 - `share` times its residual for fields that are constant at their offsets."""
        read = jet_variables(relation.residual)
        rest = {jet.symbol: sympy.Float(0 if jet.derivative else scales[jet.field].offset) for jet in read}
        relief = (1 - share) * relation.residual.xreplace(rest)
        return replace(relation, residual=relation.residual - relief, written=relation.written - relief)

    equations, conditions = (tuple(map(milder, part)) for part in (statement.equations, statement.conditions))
    return replace(statement, equations=equations, conditions=conditions)


def _features(statement: Statement) -> Floats:
    """The boxes around narrow features of the data, without the slivers that the slack of a `where` makes.

    A sliver is a box that is hardly wider than rounding, where a condition holds on only a part of a surface.
    """
    boxes = boxed_features(statement)
    if not any(condition.cuts for condition in statement.conditions if condition.surface):
        return boxes
    space = [statement.coordinates.index(name) for name in statement.space]
    return boxes[np.ptp(boxes[:, space], axis=2).min(1) > _SLIVER * max(map(statement.length, statement.space))]


def _layers(statement: Statement) -> tuple[Layer, ...]:
    """The thin curved layers of the data, and those that the equations allow on the walls of regions."""
    return data_layers(statement) + (wall_layers(statement, layer_thickness(statement)) if statement.regions else ())


def _start(statement: Statement, scales: Mapping[str, Scale]) -> Statement | None:
    """The problem of making each field equal to its guess, or else to its offset. None if nothing is guessed."""
    targets = {name: statement.guess.get(name, sympy.Float(scale.offset)) for name, scale in scales.items()}
    return pieces.imitation(statement, targets) if statement.guess else None

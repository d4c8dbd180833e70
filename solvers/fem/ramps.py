"""Replaces the jumps that the solution sets off by ramps, which narrow from pass to pass.

A relay is a jump whose level is one number, as in a thermostat. Its ramp is the one of `compiler/grid/relays`, and the
steps follow it. A front is a jump whose level varies in space, as where a reaction stops. Quadrature would see only on
which side each point lies, and Newton's method would see no slope at all. Its ramp is smooth, and is centred on the
jump, so that where the solution crosses it the error goes as the square of its width. Cells near it get a
denser rule. In a dead zone the solution rests on the ramp, which must then be far narrower.

`If(level, a, b)` is a where its level is positive, and b elsewhere. A height is a level in units of its ramp, which
spans the heights from 0 to 1. A pass is one solve of the whole problem, whose target is the relative error it aims at.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
from sympy import Add, Expr, S

from pdsl.compiler.discontinuities.breaks import depends_on_a_field, is_jump, switches
from pdsl.compiler.evaluation import evaluate
from pdsl.compiler.frozen_coefficients import with_typical_geometry
from pdsl.compiler.grid.relays import level_range, relays_in
from pdsl.compiler.scales import field_scales
from pdsl.compiler.weak.algebra import jets_in
from pdsl.compiler.weak.form import Integrand, WeakForm
from pdsl.compiler.weak.plan import WeakPlan
from pdsl.compiler.weak.stabilisation import DEGREE
from pdsl.compiler.weak.surfaces import SurfaceSample
from pdsl.fields.base import Field
from pdsl.language.statement import TIME
from pdsl.language.symbols import If, nonlocal_terms, partial, symbols_in
from pdsl.solvers.discretisation.sampling import default_sites
from pdsl.solvers.fem.hidden_peaks import RAMPS_PER_DEGREE

_WIDTH = 3.0  # of a front's ramp, in units of the root of the target, at which it errs by about that target
_RESTING_WIDTH = 20.0  # in units of the target, where the solution rests on the ramp, and so errs by its width
_RESTING_SHARE = 2 / 3  # of the volume within three widths that lies within one. Where it is crossed, that is a third.
_LEAST_ZONE = 0.02  # of the domain: the sites are too few to show a smaller one
_TIGHTENING = 8  # of the target, from one pass to the next
_DENSITY = 3  # times as many points of quadrature along each axis, in the cells near a front
_NARROWEST = 1e-12  # of a level's range: a ramp must span many rounding errors


def with_ramps(form: WeakForm, target: float, fields: Mapping[str, Field] | None) -> WeakForm:
    """The weak form with a ramp for each relay and each front, or the form itself if it has none.

    `fields` are those of the pass before, which show the range of a relay's level.
    """
    plan = form.plan
    heights = {level: level / (max(target, _NARROWEST) * _range(plan, level, fields)) for level in _relays(plan)}
    relays = {plan.localised(level): plan.localised(h) for level, h in heights.items()}
    resting = [level for level in front_levels(form) if fields and _rests_on(form, level, target, fields)]
    widths = {
        level: _RESTING_WIDTH * target if level in resting else _WIDTH * target**0.5 for level in front_levels(form)
    }
    fronts = {level: level / (width * _spread(form, level)) + S.Half for level, width in widths.items()}
    if not (relays or fronts):
        return form

    @cache
    def ramped(node: Expr) -> Expr:
        """The expression with the ramps in it."""
        if not node.has(If):
            return node
        parts = [ramped(part) for part in node.args]
        level = node.args[0]
        if not (isinstance(node, If) and (level in relays or level in fronts) and is_jump(plan.statement, node)):
            return node.func(*parts)
        height = relays[level] if level in relays else fronts[level]
        share = height if level in relays else height**2 * (3 - 2 * height)
        return If(height - 1, parts[1], If(height, parts[2] + share * (parts[1] - parts[2]), parts[2]))

    def softened(integrands: Sequence[Integrand]) -> list[Integrand]:
        return [replace(part, terms={test: ramped(term) for test, term in part.terms.items()}) for part in integrands]

    crossed = tuple(height for level, height in fronts.items() if level not in resting)
    rows = {name: ramped(row) for name, row in plan.uniform_rows.items()}
    return replace(
        form,
        plan=replace(plan, uniform_rows=rows, ramps=tuple(heights.values())),
        equations=[own for part in softened(form.equations) for own in _with_dense_rules(part, crossed)],
        constraints=softened(form.constraints),
        fronts=crossed,
        unramped=form,
    )


def _with_dense_rules(part: Integrand, heights: Sequence[Expr]) -> list[Integrand]:
    """The integrand, and two more that exchange its rule for a denser one in the cells near these fronts."""
    terms = {test: term for test, term in part.terms.items() if any(own.args[0] in heights for own in term.atoms(If))}
    if not terms or part.sign is not None or part.active is not None:
        return [part]
    near = Add(*(If((RAMPS_PER_DEGREE * DEGREE) ** 2 - height**2, 1, 0) for height in heights))
    taken_back = replace(part, terms={test: -term for test, term in terms.items()}, active=near)
    return [part, taken_back, replace(part, terms=terms, active=near, density=_DENSITY)]


def _rests_on(form: WeakForm, level: Expr, target: float, fields: Mapping[str, Field]) -> bool:
    """Whether the fields of the pass before stay on a front's ramp in a good part of the domain."""
    plan = form.plan
    sites = default_sites(plan)
    points = {**sites.points, **({TIME: np.array(plan.march.end)} if plan.march else {})}
    if not symbols_in(level).isdisjoint(plan.functionals):
        return False
    distances = np.abs(evaluate(plan.statement, level, fields, points)) / _spread(form, level)
    width = _WIDTH * (_TIGHTENING * target) ** 0.5
    on_it, beside_it = (sites.shares @ (distances < reach * width) for reach in (1, 3))
    return bool(on_it > max(_RESTING_SHARE * beside_it, _LEAST_ZONE))


def _relays(plan: WeakPlan) -> list[Expr]:
    """The levels of the relays in the equations and the conditions of a march."""
    relations = plan.statement.relations if plan.march else ()
    return list(dict.fromkeys(level for own in relations for level in relays_in(plan, own.residual, {}).values()))


def _range(plan: WeakPlan, level: Expr, fields: Mapping[str, Field] | None) -> float:
    """How much a relay's level varies. An integral in it is taken as that of a uniform field."""
    if nonlocal_terms(level):
        return level_range(plan, with_typical_geometry(plan.statement, level), None)
    return level_range(plan, level, fields)


def front_levels(form: WeakForm) -> list[Expr]:
    """The levels of the jumps in the volume that the value of a field of space sets off."""
    statement = form.plan.statement
    terms = [
        term for part in form.equations if part.sign is None and part.active is None for term in part.terms.values()
    ]
    levels = []
    for switch in (switch for term in terms for switch in switches(statement, term)):
        if isinstance(switch.term, If) and depends_on_a_field(switch) and is_jump(statement, switch.term):
            jets = jets_in(level := switch.term.args[0])
            if any(jet.field in form.plan.forms for jet in jets) and not any(jet.derivative for jet in jets):
                levels.append(level)
    return list(dict.fromkeys(levels))


def _spread(form: WeakForm, level: Expr) -> float:
    """How much a level changes when the fields in it change by their likely sizes."""
    statement = form.plan.statement
    points = np.array([list(subdomain.point.values()) for subdomain in form.mesh.subdomains])
    jets = jets_in(level)
    slopes = SurfaceSample(statement, points, 0 * points).values([[partial(level, jet.symbol) for jet in jets]])
    return float(np.abs(slopes).max(axis=0)[0] @ [field_scales(statement)[jet.field].size for jet in jets]) or 1.0

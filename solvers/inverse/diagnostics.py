"""From the best place to estimates with their errors, and to what must be said about them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
from scipy import linalg

from pdsl.fields.base import Floats
from pdsl.language.errors import IdentifiabilityError
from pdsl.results.fit import FitResult, FittedColumn, ParameterEstimate
from pdsl.results.points import listing
from pdsl.solvers.inverse.forward_model import triangular
from pdsl.solvers.inverse.observability import with_unobserved_modes
from pdsl.solvers.inverse.profile_likelihood import is_loose, lopsided
from pdsl.solvers.inverse.scoring import Iterate

_AS_GOOD = 2.0  # a difference of cost that the noise explains
_NEARLY_AS_GOOD = 8.0
_DISTINCT = 5.0  # standard errors
_SATURATED = 2.6  # a series at which its function is within about 1% of a bound


def diagnose(
    local: Iterate,
    others: Sequence[Iterate],
    details: Mapping[str, Any],
    widening: float = 1.0,
    profiling: bool = False,
) -> FitResult:
    """Raises IdentifiabilityError where the estimates would mean nothing. `profiling` costs further solves."""
    space, likelihood = local.objective.space, local.objective.likelihood
    fitted, spent = local.prediction.fitted, local.spent
    upper = triangular(local.system[0])
    root = widening * space.slopes(local.place)[:, None] * linalg.solve_triangular(upper, np.eye(space.size))
    freedom = max(len(fitted) - spent, 1.0) if likelihood.estimated.any() else np.inf
    estimates = {
        u.name: ParameterEstimate(float(value), float(np.linalg.norm(row)), freedom, u.lower, u.upper, u.logarithmic)
        for u, value, row in zip(space.constants, space.natural(local.place), root)
    }
    faults = list(_faults(local))
    notes = list(_notes(local, estimates))
    if not faults:
        _check_narrowed(local, estimates, root)
        notes += _rivals(local, others, estimates)
        for name, profile in lopsided(local, estimates, root).items() if profiling else ():
            estimates[name] = replace(
                estimates[name], stderr=estimates[name].stderr * profile.widening, sides=profile.sides
            )
            root[space.columns[name]] *= profile.widening
            notes.append(profile.note(name))
    data, deviations = likelihood.experiments[0].statement.data, likelihood.deviations(fitted, spent)[0]
    assert data
    columns = {}
    for index, name in enumerate(likelihood.names):
        arrays = np.full((2, len(data.lines)), np.nan)
        for observed, rows in likelihood.blocks:
            if observed.name == name:
                arrays[:, observed.rows] = fitted[rows], deviations[rows]
        noise = float(likelihood.scatter(fitted, spent)[index]) if likelihood.estimated[index] else None
        columns[name] = FittedColumn(data.columns[name], arrays[0], arrays[1], noise)
    misfit = likelihood.misfit(fitted, spent)[0]
    root = with_unobserved_modes(local, root) if profiling else root
    return FitResult(
        estimates, root, columns, spent, None if np.isnan(misfit) else misfit, (*faults,), (*notes,), details
    )


def is_cramped(local: Iterate) -> bool:
    """Whether the readings ask for more detail than the functions' terms can give."""
    objective, fitted = local.objective, local.prediction.fitted
    if not objective.space.expansions or objective.likelihood.is_exact(fitted, local.spent):
        return False
    room = sum(prod(span.detail for span in e.spans) for e in objective.space.expansions.values())
    used = (local.spent - objective.space.count) / room
    patterned = objective.likelihood.pattern(fitted, local.spent)[1] > 3
    return used > 1.2 or (used > 0.6 and (patterned or objective.likelihood.misfit(fitted, local.spent)[1] < 1e-3))


def _faults(local: Iterate) -> Iterator[str]:
    space, likelihood = local.objective.space, local.objective.likelihood
    fitted, spent = local.prediction.fitted, local.spent
    for unknown, place, lower, upper in zip(space.constants, local.place, space.lower, space.upper):
        if not lower < place < upper:
            yield (
                f"{unknown.name} is at the edge of its range, at {unknown.lower if place <= lower else unknown.upper:g}"
                ", and the data would take it further. Widen the range, or make it a parameter."
            )
    misfit, chance = likelihood.misfit(fitted, spent)
    correlation, significance = likelihood.pattern(fitted, spent)
    for name in space.expansions:
        # A flux that is switched off rests on a bound of zero, and fits well.
        if (share := _share_at_edge(local, name)) > (0.02 if significance > 4 or chance < 1e-4 else 0.95):
            yield f"{name} is held at the edge of its range over {share:.0%} of its span. Widen the range."
    unexplained = float(
        np.max((likelihood.scatter(fitted, spent) / likelihood.spreads)[likelihood.estimated], initial=0)
    )
    causes = "The equations may not describe the data, or a better fit may lie far from the guess."
    if misfit > 1.5 and chance < 1e-4:
        yield f"the misfit is {misfit:.3g} times the stated noise. {causes} Or else the noise is understated."
    elif unexplained > 0.3 and correlation > 0.6 and significance > 4:
        yield f"it misses the readings by {unexplained:.0%} of their spread, in a pattern. {causes}"
    elif correlation > 0.4 and significance > 4 and is_cramped(local):
        yield f"{listing(space.expansions)} would need finer detail than can be resolved. {causes}"
    elif not local.converged:
        yield "the search for the best fit did not settle. Give a better guess or a narrower range."


def _share_at_edge(local: Iterate, name: str) -> float:
    unknown, expansion = local.objective.space.unknowns[name], local.prediction.values[name]
    if not unknown.bounded:
        return 0.0
    grid = np.ix_(*(np.linspace(span.lower, span.upper, 33) for span in expansion.spans))
    return float(np.mean(np.abs(unknown.offset + expansion([0] * len(grid), *grid)) > _SATURATED))


def _notes(local: Iterate, estimates: Mapping[str, ParameterEstimate]) -> Iterator[str]:
    objective, fitted, spent = local.objective, local.prediction.fitted, local.spent
    misfit, chance = objective.likelihood.misfit(fitted, spent)
    if (misfit <= 1.5 and chance < 1e-3) or (misfit > 1.5 and 1e-4 <= chance < 0.01):
        yield f"the misfit is {misfit:.3g} times the stated noise, so the errors are understated about as much."
    correlation, significance = objective.likelihood.pattern(fitted, spent)
    if correlation > 0.2 and significance > 3.3:
        yield (
            f"neighbouring residuals are correlated ({correlation:.2f}): the equations miss something, or the noise is "
            "not independent. The errors are then too small."
        )
    if loose := [name for name, found in estimates.items() if found.logarithmic and found.stderr > 0.5 * found.value]:
        yield f"the data say little about {listing(loose)}, and intervals so wide are only rough."
    for name, prior in objective.smoothing.priors.items():
        if prior.finest or is_cramped(local):
            yield f"{name} seems to have finer detail than is resolved, which its band does not show."
        if (share := _share_at_edge(local, name)) > 0.02:
            yield f"{name} is at the edge of its range over {share:.0%} of its span, where its band means little."
    data = objective.likelihood.experiments[0].statement.data
    assert data
    if data.unused:
        yield f"unused columns: {', '.join(data.unused)}."
    used = np.zeros(len(data.lines), bool)
    for observed, _ in objective.likelihood.blocks:
        used[observed.rows] = True
    if not used.all():
        lines = ", ".join(map(str, data.lines[~used][:5])) + (", ..." if (~used).sum() > 5 else "")
        yield f"rows without a reading: {(~used).sum():,} ({'line' if data.file else 'row'} {lines})."


def _check_narrowed(local: Iterate, estimates: Mapping[str, ParameterEstimate], root: Floats) -> None:
    space, vague = local.objective.space, []
    for unknown in space.constants:
        found = estimates[unknown.name]
        if unknown.logarithmic:
            width = found.value * np.log(unknown.upper / unknown.lower)
        else:
            width = min(unknown.upper - unknown.lower, 1000 * max(abs(found.value), abs(unknown.guess) or np.inf))
        if not 2 * found.stderr < width:
            vague.append(unknown.name)
    vague += [name for name in space.expansions if np.linalg.norm(local.root[:, space.columns[name]]) < 1e-9]
    if vague:
        together = " They can make up for each other." if len(vague) > 1 else ""
        raise IdentifiabilityError(
            f"the data cannot determine {listing(vague)}: within the noise, they allow any value in the range."
            f"{together} Give a value under 'parameters', or measure something that depends on it more strongly."
        )
    likelihood = local.objective.likelihood
    for index in np.flatnonzero(likelihood.estimated & (likelihood.counts <= space.size + 1)):
        rows = likelihood.column == index
        taken = np.square((local.prediction.jacobian[rows] * local.weights[rows, None]) @ root).sum()
        if likelihood.counts[index] - taken < 0.5:
            raise IdentifiabilityError(
                f"{likelihood.names[index]} has too few readings to estimate its noise as well. State the 'noise'."
            )


def _rivals(local: Iterate, others: Sequence[Iterate], estimates: Mapping[str, ParameterEstimate]) -> list[str]:
    space = local.objective.space
    distinct = [o for o in others if o.converged and local.distance(o.place) > _DISTINCT]
    if any(map(is_loose, estimates.values())):  # its profile follows a long valley, which is one fit
        distinct = [other for other in distinct if other.distance(local.place) > _DISTINCT]
    rival = min(distinct, key=lambda other: other.cost, default=None)
    if rival is None or rival.cost > local.cost + _NEARLY_AS_GOOD:
        return []
    first, second = (
        ", ".join(f"{u.name} = {value:.4g}" for u, value in zip(space.constants, space.natural(end.place)))
        for end in (local, rival)
    )
    if rival.cost <= local.cost + _AS_GOOD:
        raise IdentifiabilityError(
            f"the data cannot tell {first} from {second}: both fit as well. Give ranges that hold only one of them."
        )
    return [f"a second fit is nearly as good: {second}."]

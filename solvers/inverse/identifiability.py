"""Which combinations of the unknown constants the readings leave open, in words."""

from collections.abc import Sequence
from contextlib import suppress
from fractions import Fraction

import numpy as np
from scipy import linalg

from pdsl.fields.base import Floats
from pdsl.language.errors import IdentifiabilityError
from pdsl.results.points import listing
from pdsl.solvers.inverse.forward_model import Unsolvable, triangular
from pdsl.solvers.inverse.scoring import Iterate

_LOOSER = 50.0
_REMEDY = "Give one of them a value under 'parameters', or measure something that tells them apart."


def check_determined(local: Iterate) -> None:
    """Raises IdentifiabilityError if some change of the constants changes no reading."""
    objective, space = local.objective, local.objective.space
    if not len(_blind_directions(local)):
        _check_apart_from_functions(local)
        return
    # At one place a sum cannot be told from a product, so a combination must also hold at a second.
    place = local.place.copy()
    sizes = np.where(np.isfinite(space.strides), space.strides, np.abs(place))[: space.count]
    inward = np.where(place > (space.lower + space.upper) / 2, -1, 1)[: space.count]
    place[: space.count] += 0.2 * inward * sizes * ((0.618 * np.arange(1, space.count + 1)) % 1)
    directions, places = _blind_directions(local), [local]
    with suppress(Unsolvable):
        moved = Iterate(objective, place, objective.model.predict(space.values(place)), local.assumed, smooth=False)
        places += [moved] * (len(_blind_directions(moved)) == len(directions))
    scaled = np.abs(directions * _effects(local))
    involved = (scaled > 1e-3 * scaled.max(axis=1, keepdims=True)).any(axis=0)
    names = [unknown.name for unknown, flag in zip(space.constants, involved) if flag]
    if len(names) <= len(directions):
        raise IdentifiabilityError(
            f"the data cannot determine {listing(names)}: no reading depends on {'it' if len(names) == 1 else 'them'}. "
            "Give a value under 'parameters', or measure something that does."
        )
    combinations = _combinations(names, involved, places)
    verb = "is" if len(combinations) == 1 else "are"
    found = (
        f"only {listing(combinations)} {verb} determined" if combinations else "a change in one is undone by the rest"
    )
    raise IdentifiabilityError(f"the data cannot determine {listing(names)} separately: {found}. {_REMEDY}")


def _check_apart_from_functions(local: Iterate) -> None:
    """A constant that a function can make up for has an error that follows the function's prior, not the readings."""
    space = local.objective.space
    if not (space.count and space.expansions):
        return

    def errors(stiffness: Floats) -> Floats:
        upper = triangular(np.vstack([local.root, np.diag(stiffness)])[:, ::-1])
        return np.linalg.norm(np.linalg.inv(upper[-space.count :, -space.count :]), axis=1)[::-1]

    rough = np.zeros(space.size)
    for name, expansion in space.expansions.items():
        size = float(np.linalg.norm(local.place[space.columns[name]])) or 1.0
        rough[space.columns[name]] = 1 / (size * np.sqrt(expansion.variances([0.5] * len(expansion.spans), 1.5)))
    following = errors(rough / _LOOSER) > _LOOSER**0.5 * errors(rough)
    if names := [unknown.name for unknown, flag in zip(space.constants, following) if flag]:
        raise IdentifiabilityError(
            f"the data cannot determine {listing([*names, *space.expansions])} separately: a change in "
            f"{listing(space.expansions)} undoes one in {listing(names)}. {_REMEDY}"
        )


def _effects(local: Iterate) -> Floats:
    """The size of each constant's effect on the readings, but no less than a trace of a stride's."""
    count, strides = local.objective.space.count, local.objective.space.strides
    return np.maximum(np.linalg.norm(local.root[:, :count], axis=0), 1e-3 / strides[:count] + 1e-300)


def _blind_directions(local: Iterate) -> Floats:
    count, effects = local.objective.space.count, _effects(local)
    matrix = np.vstack([local.root[:, :count] / effects, np.zeros((count, count))])
    _, gains, directions = np.linalg.svd(matrix, full_matrices=False)
    return directions[gains < local.objective.model.precision] / effects


def _combinations(names: Sequence[str], involved: np.ndarray, places: Sequence[Iterate]) -> list[str]:
    """Products of powers, or else sums, that no blind change moves. Empty if there are no simple ones."""
    space, powers, weights = places[0].objective.space, [], []
    for local in places:
        changes = (_blind_directions(local) * space.slopes(local.place)[: space.count])[:, involved]
        values = space.natural(local.place)[: space.count][involved]
        powers.append(_simple_rows(changes / values) if values.all() else [])
        weights.append(_simple_rows(changes))
    for rows, written in ((powers, _product), (weights, _sum)):
        if len(rows) > 1 and rows[0] and rows[0] == rows[1]:
            return [written(names, row) for row in rows[0]]
    return []


def _simple_rows(changes: Floats) -> list[list[Fraction]]:
    """A basis of what is orthogonal to the changes, in echelon form, if all of it is small fractions."""
    rows = linalg.null_space(changes / np.abs(changes).max(axis=1, keepdims=True), 1e-6).T[:, ::-1]
    pivots: list[int] = []
    for column in range(rows.shape[1]):
        if len(pivots) < len(rows) and np.linalg.matrix_rank(rows[:, [*pivots, column]], 1e-4) > len(pivots):
            pivots.append(column)
    if not pivots or len(pivots) < len(rows):
        return []
    reduced = np.linalg.solve(rows[:, pivots], rows)[::-1, ::-1]
    simple = [[Fraction(float(entry)).limit_denominator(4) for entry in row] for row in reduced]
    exact = np.abs(reduced - np.array(simple, float)).max() < 3e-3 and np.abs(reduced).max() < 10
    return simple if exact and np.array(simple, bool).any(axis=0).all() else []


def _product(names: Sequence[str], powers: Sequence[Fraction]) -> str:
    def factors(sign: int) -> list[str]:
        return [
            name + ("" if size == 1 else f"^{size}" if size.denominator == 1 else f"^({size})")
            for name, power in zip(names, powers)
            if (size := sign * power) > 0
        ]

    above, below = factors(1), factors(-1)
    return "*".join(above) + ("" if not below else f"/{below[0]}" if len(below) == 1 else f"/({'*'.join(below)})")


def _sum(names: Sequence[str], weights: Sequence[Fraction]) -> str:
    terms = sorted(((weight, name) for weight, name in zip(weights, names) if weight), key=lambda term: term[0] < 0)
    text = " ".join(f"{'-' if w < 0 else '+'} {'' if abs(w) == 1 else f'{abs(w)}*'}{name}" for w, name in terms)
    return text.removeprefix("+ ")

"""A field that was solved for on a box, read in the user's own coordinates.

The `CoordinateMap` says how the two are related. An infinity as a place means a bound that moves. Beyond a bound the
field keeps its value there, and whoever shows values to the user masks those.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

import numpy as np
from sympy import Expr

from pdsl.compiler.evaluation import evaluate
from pdsl.fields.base import BroadcastField, Field, Floats, Record
from pdsl.language.coordinate_maps import CoordinateMap
from pdsl.language.statement import TIME, Frozen, Statement
from pdsl.language.symbols import JetVariable, jet_variables
from pdsl.numerics.polynomials import subdivided

_POINTS_IN_A_STEP = 16  # at which a bound is sampled, for its farthest position to about 1e-5 of its move in the step
_LEAST_STEPS = 256  # for a bound that is given, and so may move in ways that no field shows
_ROOM = 1e-6  # of a bound's whole move: what is added to a farthest position that lies between samples
_CELLS = 16  # at least, along a coordinate that is mapped, since a polynomial in the box is none outside it


class MappedField(BroadcastField):
    """The field `name` among the `solved` ones, which include any that the bounds follow."""

    kind = "mapped"

    def __init__(self, mapping: CoordinateMap, solved: Mapping[str, Field], name: str) -> None:
        self.mapping = mapping
        self.solved = solved
        self.name = name
        self.coordinates = solved[name].coordinates

    def _values(self, points: Mapping[str, Floats], derivative: tuple[str, ...]) -> Floats:
        """A derivative at points that broadcast."""
        mapping = self.mapping
        in_box = dict(points)
        for name in mapping.stretches.keys() & points.keys():
            in_box[name] = np.arcsinh((points[name] - mapping.centre(name)) / mapping.stretches[name])
        for name in mapping.stated.moving.keys() & points.keys():
            times = {TIME: points[TIME]} if TIME in points else {}
            lower, upper = (evaluate(mapping.boxed, end, self.solved, times) for end in mapping.stated.moving[name])
            with np.errstate(all="ignore"):
                in_box[name] = np.nan_to_num((points[name] - lower) / np.maximum(upper - lower, 0.0))
        in_box = {name: np.clip(values, *mapping.boxed.domain[name]) for name, values in in_box.items()}
        return evaluate(mapping.boxed, _derivative(mapping, self.name, derivative), self.solved, in_box)

    def breaks(self, coordinate: str) -> Floats:
        """The breaks in the box, moved to their places. Where a bound moves, those are taken at its farthest."""
        mapping = self.mapping
        own = self.solved[self.name].breaks(coordinate)
        if coordinate not in mapping.positions or coordinate not in self.coordinates:
            return own
        own = np.union1d(own, np.linspace(*mapping.boxed.domain[coordinate], _CELLS + 1))
        if coordinate in mapping.stretches:
            places = mapping.centre(coordinate) + mapping.stretches[coordinate] * np.sinh(own)
            return np.asarray(np.clip(places, *mapping.stated.domain[coordinate]))
        return np.interp(own, (0, 1), swept_interval(mapping, self.solved, coordinate))

    def saved(self) -> Record:
        """The record of the field in the box. Whoever reads a solution back maps its fields again."""
        return self.solved[self.name].saved()

    @classmethod
    def restored(cls, record: Record) -> "MappedField":
        raise NotImplementedError("its record is that of the field in the box")


@lru_cache(maxsize=256)
def _derivative(mapping: CoordinateMap, name: str, derivative: tuple[str, ...]) -> Expr:
    return mapping.mapped(JetVariable(name, derivative).symbol)


def in_user_coordinates(mapping: CoordinateMap, solved: Mapping[str, Field]) -> dict[str, Field]:
    """The fields of a solution on the box, as functions of the user's coordinates."""
    return {
        name: field if mapping.positions.keys().isdisjoint(field.coordinates) else MappedField(mapping, solved, name)
        for name, field in solved.items()
    }


def with_swept_domain(mapping: CoordinateMap, solved: Mapping[str, Field]) -> Statement:
    """The user's statement, whose domain is the least box that holds the intervals that move at every time."""
    swept = {name: swept_interval(mapping, solved, name) for name in mapping.stated.moving}
    return replace(mapping.stated, domain=Frozen({**mapping.stated.domain, **swept})) if swept else mapping.stated


def swept_interval(mapping: CoordinateMap, solved: Mapping[str, Field], name: str) -> tuple[float, float]:
    """The least and the greatest position that a coordinate takes."""
    lower, upper = bound_positions(mapping, solved, name)[1:]
    return 0.0 - _farthest(-lower), _farthest(upper)


def bound_positions(mapping: CoordinateMap, solved: Mapping[str, Field], name: str) -> tuple[Floats, Floats, Floats]:
    """Many times, and the two bounds of a coordinate at each. A steady problem has the one time 0."""
    boxed = mapping.boxed
    bounds = mapping.stated.moving[name]
    times = np.zeros(1)
    if TIME in boxed.domain:
        steps = [solved[jet.field].breaks(TIME) for bound in bounds for jet in jet_variables(bound)]
        edges = np.unique(np.concatenate([np.linspace(*boxed.domain[TIME], _LEAST_STEPS + 1), *steps]))
        times = subdivided(edges, np.full(len(edges) - 1, _POINTS_IN_A_STEP))
    lower, upper = (evaluate(boxed, bound, solved, {TIME: times}) for bound in bounds)
    return times, lower, upper


def _farthest(positions: Floats) -> float:
    """The greatest of the positions, with some room unless it is the first or the last."""
    return float(positions.max() + _ROOM * np.ptp(positions) * (0 < positions.argmax() < len(positions) - 1))

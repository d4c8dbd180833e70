"""The field that Lagaris's method returns: a closed-form trial function of a network."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from pdsl.compiler.evaluation import evaluate
from pdsl.fields.base import Field, Floats, Record
from pdsl.fields.formula import Formula
from pdsl.fields.network import NetworkField, order_of
from pdsl.language.symbols import jet_variables


@dataclass(frozen=True, eq=False)
class TrialField(Field):
    """A field given by `formula`, in which the symbols of the field and its derivatives stand for `network`'s."""

    kind: ClassVar[str] = "trial"
    coordinates: tuple[str, ...]
    formula: Formula
    network: NetworkField

    def at(self, points: Sequence[Floats], derivative: tuple[str, ...] = ()) -> Floats:
        """A derivative of the trial function at points, which are given as an array for each coordinate."""
        expression = self.formula.derivative(order_of(derivative, self.coordinates))
        networks = {jet.field: self.network for jet in jet_variables(expression)}
        return evaluate(self.formula.statement, expression, networks, dict(zip(self.coordinates, points)))

    def on_grid(self, axes: Sequence[Floats], derivative: tuple[str, ...] = ()) -> Floats:
        """A derivative on the tensor product of the places in `axes`."""
        return self.at(np.ix_(*axes), derivative)

    def breaks(self, coordinate: str) -> Floats:
        """The places along a coordinate at which the network may not be smooth."""
        return self.network.breaks(coordinate)

    def saved(self) -> Record:
        """The field as a record to store: the formula and the network's settings, with the network's arrays."""
        inner = self.network.saved()
        return Record(self.kind, {"formula": self.formula.saved(), "network": inner.settings}, inner.arrays)

    @classmethod
    def restored(cls, record: Record) -> Self:
        """The field that `saved` wrote down."""
        network = NetworkField.restored(Record(NetworkField.kind, record.settings["network"], record.arrays))
        return cls(network.coordinates, Formula.restored(record.settings["formula"]), network)

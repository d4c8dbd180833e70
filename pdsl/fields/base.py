"""What every solved field offers.

A field is one unknown function of a problem, as a solver has approximated it. A derivative of it is named by a tuple
with one coordinate for each differentiation, such as ("x", "x", "t").
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# Imported on demand, so that opening a grid solution does not load torch.
_KINDS = {
    "displacement": ("pdsl.fields.displacement", "DisplacementField"),
    "evolving": ("pdsl.fields.evolving", "EvolvingField"),
    "grid": ("pdsl.fields.grid", "GridField"),
    "mesh": ("pdsl.fields.mesh", "MeshField"),
    "network": ("pdsl.fields.network", "NetworkField"),
    "trial": ("pdsl.compiler.residuals.trial_field", "TrialField"),
    "volumes": ("pdsl.fields.volumes", "VolumeField"),
}

# The user's torch module, or the function that makes it, while `using` supplies one.
OWN_NETWORK: ContextVar[Callable[..., Any] | None] = ContextVar("own network", default=None)


@dataclass(frozen=True)
class Record:
    """A field as plain data for a file: the `kind` that names its class, `settings` that are JSON, and arrays."""

    kind: str
    settings: Mapping[str, Any]
    arrays: Mapping[str, Floats]


class Field(ABC):
    """A scalar function of `coordinates`, which can be evaluated with its derivatives, saved and restored."""

    kind: ClassVar[str]
    coordinates: tuple[str, ...]

    @abstractmethod
    def at(self, points: Sequence[Floats], derivative: tuple[str, ...] = ()) -> Floats:
        """Values at scattered points: one flat array per coordinate, all of one length."""

    def on_grid(self, axes: Sequence[Floats], derivative: tuple[str, ...] = ()) -> Floats:
        """Values on the tensor product of one flat array per coordinate."""
        mesh = np.meshgrid(*axes, indexing="ij")
        return self.at([part.ravel() for part in mesh], derivative).reshape([len(axis) for axis in axes])

    def sampler(self, axes: Sequence[Floats]) -> Callable[[tuple[str, ...]], Floats]:
        """`on_grid` as a function of the derivative, which may share work between the calls."""
        return partial(self.on_grid, axes)

    def breaks(self, coordinate: str) -> Floats:
        """Places along a coordinate between which the field is smooth and varies little. There may be none.

        Quadrature and sampling cut their intervals there.
        """
        return np.empty(0)

    @abstractmethod
    def saved(self) -> Record:
        """The field as plain data. All that pdsl stores has this method, and the class method `restored`."""

    @classmethod
    @abstractmethod
    def restored(cls, record: Record) -> Self:
        """The field that `saved` gave this record of."""


class BroadcastField(Field):
    """A field that is computed from others at any points that broadcast, be they scattered or a grid."""

    @abstractmethod
    def _values(self, points: Mapping[str, Floats], derivative: tuple[str, ...]) -> Floats:
        """A derivative at points that are given as one array for each coordinate, by name."""

    def at(self, points: Sequence[Floats], derivative: tuple[str, ...] = ()) -> Floats:
        return self._values(dict(zip(self.coordinates, points)), derivative)

    def on_grid(self, axes: Sequence[Floats], derivative: tuple[str, ...] = ()) -> Floats:
        return self._values(dict(zip(self.coordinates, np.ix_(*axes))), derivative)


@contextmanager
def using(network: Callable[..., Any] | None) -> Iterator[None]:
    """Supplies the user's torch module to the fields that are restored meanwhile: a file holds only its numbers."""
    token = OWN_NETWORK.set(network)
    try:
        yield
    finally:
        OWN_NETWORK.reset(token)


def restore(record: Record) -> Field:
    """The field of a record of any kind."""
    module, name = _KINDS[record.kind]
    return getattr(import_module(module), name).restored(record)

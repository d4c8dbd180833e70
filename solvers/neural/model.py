"""The networks of all fields over one window, as a flat list of terms.

A window is a stretch of time that is fitted by itself, or the whole of a steady problem. A `Term` is one network, times
an optional singular factor, on its part of the domain. A field is an offset plus the sum of its terms.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from pdsl.compiler.residuals.singularities import Singularity
from pdsl.fields.module import ModuleNetwork
from pdsl.fields.network import Cell, NetworkField, Subdomain, Term
from pdsl.results.work import Work

Terms = tuple[tuple[str, Term], ...]  # each with the name of its field


def place_of(cell: Cell, subdomain: Subdomain | None) -> object:
    """A key that is equal for the terms of different fields that fill the same part of the domain."""
    return cell, subdomain.indicator.expression if subdomain else None


@dataclass(frozen=True, eq=False)
class Model:
    """The fields are `base`, which stays as it is, plus `terms`, whose weights are being fitted.

    `singularities` are the corners that have been given terms.
    """

    base: Mapping[str, NetworkField]
    terms: Terms
    singularities: tuple[Singularity, ...] = ()

    @cached_property
    def fields(self) -> dict[str, NetworkField]:
        """Each field, as its base with its terms added."""
        return {
            name: replace(base, terms=(*base.terms, *(term for owner, term in self.terms if owner == name)))
            for name, base in self.base.items()
        }

    @cached_property
    def weights(self) -> Tensor:
        """Those of all the terms, as one vector. Those that several terms share are there once."""
        parts = {own.start: term.network.weights for (_, term), own in zip(self.terms, self.columns)}
        return torch.cat(list(parts.values()))

    @property
    def widths(self) -> list[int]:
        """The number of weights in each term."""
        return [len(term.network.weights) for _, term in self.terms]

    @cached_property
    def columns(self) -> list[slice]:
        """Where each term's weights lie among all. The outputs of one module in one place share theirs."""
        places: dict[object, slice] = {}
        columns = []
        stop = 0
        for number, (_, term) in enumerate(self.terms):
            is_shared = isinstance(term.network, ModuleNetwork) and term.network.output is not None
            key = place_of(term.cell, term.subdomain) if is_shared else number
            if key not in places:
                places[key] = slice(stop, stop + len(term.network.weights))
                stop = places[key].stop
            columns.append(places[key])
        return columns

    def with_terms(self, terms: Iterable[tuple[str, Term]]) -> Self:
        return replace(self, terms=tuple(terms))

    def with_weights(self, weights: Tensor) -> Self:
        parts = (weights[own] for own in self.columns)
        return self.with_terms((name, term.with_weights(part)) for (name, term), part in zip(self.terms, parts))

    def saved(self) -> Work:
        """The model as plain data, without its base, which follows from the statement and the earlier windows."""
        terms = [(name, NetworkField(self.base[name].coordinates, 0.0, (term,))) for name, term in self.terms]
        return {"terms": terms, "singularities": [found.saved() for found in self.singularities]}

    @classmethod
    def restored(cls, saved: Work, base: Mapping[str, NetworkField], device: str) -> Self:
        """The model that `saved` describes, on this base and device."""
        terms = [(name, field.terms[0]) for name, field in saved["terms"]]
        moved = tuple((name, replace(term, network=term.network.moved(device))) for name, term in terms)
        return cls(base, moved, tuple(map(Singularity.restored, saved["singularities"])))

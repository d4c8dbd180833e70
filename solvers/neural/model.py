"""The networks of all fields over one window, as a flat list of terms."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from pdsl.compiler.residuals.singularities import Singularity
from pdsl.fields.network import NetworkField, Term

Terms = tuple[tuple[str, Term], ...]  # each with the name of its field


@dataclass(frozen=True, eq=False)
class Model:
    """The fields are `base`, which stays as it is, plus `terms`, whose weights are being fitted."""

    base: Mapping[str, NetworkField]
    terms: Terms
    singularities: tuple[Singularity, ...] = ()

    @cached_property
    def fields(self) -> dict[str, NetworkField]:
        return {
            name: replace(base, terms=(*base.terms, *(term for owner, term in self.terms if owner == name)))
            for name, base in self.base.items()
        }

    @cached_property
    def weights(self) -> Tensor:
        return torch.cat([term.network.weights for _, term in self.terms])

    @property
    def widths(self) -> list[int]:
        return [len(term.network.weights) for _, term in self.terms]

    def with_terms(self, terms: Iterable[tuple[str, Term]]) -> Self:
        return replace(self, terms=tuple(terms))

    def with_weights(self, weights: Tensor) -> Self:
        parts = weights.split(self.widths)
        return self.with_terms((name, term.with_weights(part)) for (name, term), part in zip(self.terms, parts))

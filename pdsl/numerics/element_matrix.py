"""A finite-element matrix that is never assembled, but kept as the data at each element's points of quadrature.

This is partial assembly (R. Anderson et al., Comput. Math. Appl. 81, 2021). At a high degree the data take a small part
of the matrix's memory. Products go through the shape functions, and a factorisation asks for one element at a time.

A slot is a function's value, or its derivative along one axis. An element's matrix is the sum, over its points, of the
test functions' slots times the coefficients times the trial functions' slots.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from pdsl.numerics.polynomials import Floats

Index = NDArray[np.intp]
Mask = NDArray[np.bool_]

_PROBED_POINTS = 4  # of a rule: enough that no shape function is flat at all of them


@dataclass(frozen=True, eq=False)
class ElementGroup:
    """Elements that have the same shape functions, for each of several fields.

    `table` has the slots of those on the reference cell, times the roots of the rule's weights. `transforms` takes them
    to the slots in space, times the root of the Jacobian determinant. An axis of elements or of points has the length
    one if nothing varies along it.
    """

    unknowns: Index  # (elements, fields, functions)
    table: Floats  # (points, slots, functions)
    transforms: Floats  # (elements, points, slots in space, slots)
    coefficients: Floats  # (elements, points, test slots, test fields, trial fields, trial slots)

    def matrix(self, element: int) -> Floats:
        """One element's matrix, with rows and columns in the order of its flattened `unknowns`."""
        _, fields, functions = self.unknowns.shape
        transforms = self.transforms[element]
        coefficients = self.coefficients[element % len(self.coefficients)]
        slots = transforms.shape[-1]
        if len(coefficients) == len(transforms) == 1 and len(self.unknowns) > 1:  # all elements share the integrals
            pulled_back = transforms[0].T @ (coefficients[0] @ transforms[0]).reshape(slots, -1)
            return _combined(pulled_back.reshape(coefficients.shape[1:]), self._reference_products)
        in_space = transforms @ self.table
        if len(coefficients) == 1 and fields > 1:  # all pairs of fields then share the integrals
            return _combined(coefficients[0], _products(in_space))
        fluxes = coefficients.reshape(len(coefficients), -1, slots) @ in_space
        blocks = in_space.reshape(-1, functions).T @ fluxes.reshape(-1, fields * fields * functions)
        return blocks.reshape(functions, fields, -1).swapaxes(0, 1).reshape(fields * functions, -1)

    @cached_property
    def _reference_products(self) -> Floats:
        return _products(self.table)

    def product(self, vector: Floats) -> tuple[Index, Floats]:
        """The unknowns of the elements in which a vector is not zero, and those elements' products with it."""
        local = vector[self.unknowns]
        is_reached = np.asarray(local.any(axis=(1, 2)))
        chosen: Mask | slice = slice(None) if is_reached.all() else is_reached
        local = local[chosen]
        count, fields, functions = local.shape
        points, slots, _ = self.table.shape
        table = self.table.reshape(-1, functions)
        transforms = self.transforms[chosen]
        values = (local.reshape(-1, functions) @ table.T).reshape(count, fields, points, slots).transpose(0, 2, 1, 3)
        values = values @ transforms.swapaxes(2, 3)
        coefficients = self.coefficients.reshape(*self.coefficients.shape[:2], slots * fields, fields * slots)
        if coefficients.shape[:2] == (1, 1):
            fluxes = values.reshape(-1, fields * slots) @ coefficients[0, 0].T
        else:
            fluxes = coefficients[chosen] @ values.reshape(count, points, fields * slots, 1)
        fluxes = fluxes.reshape(count, points, slots, fields).swapaxes(2, 3) @ transforms
        return self.unknowns[chosen], fluxes.transpose(0, 2, 1, 3).reshape(-1, points * slots) @ table

    def diagonal(self) -> Floats:
        """The diagonal of each element's matrix, as (elements, fields, functions)."""
        own = np.moveaxis(self.coefficients.diagonal(axis1=3, axis2=4), -1, 1)
        pulled_back = self.transforms.swapaxes(2, 3)[:, None] @ own @ self.transforms[:, None]
        pairs = self.table[:, :, None] * self.table[:, None]
        return np.tensordot(pulled_back, pairs if pulled_back.shape[2] > 1 else pairs.sum(axis=0, keepdims=True), 3)

    def transposed(self) -> "ElementGroup":
        return replace(self, coefficients=self.coefficients.transpose(0, 1, 5, 4, 3, 2))

    def for_fields(self, chosen: Mask, factors: Floats) -> "ElementGroup":
        """The rows and columns of some of the fields, with each one's rows times its factor."""
        coefficients = self.coefficients.compress(chosen, axis=3).compress(chosen, axis=4) * factors[:, None, None]
        return replace(self, unknowns=self.unknowns[:, chosen], coefficients=coefficients)

    def thinned(self) -> "ElementGroup":
        """The same with a few points at which no function is faint, if the coefficients are the same at all."""
        if self.coefficients.shape[1] > 1:
            return self
        sizes = np.square(self.table).sum(axis=1)
        few = np.argsort((sizes / sizes.sum(axis=0)).min(axis=1))[-_PROBED_POINTS:]
        transforms = self.transforms[:, few] if self.transforms.shape[1] > 1 else self.transforms
        return replace(self, table=self.table[few], transforms=transforms)


def _products(slots: Floats) -> Floats:
    """The integrals of all products of two functions' slots, as (slots, slots, functions, functions)."""
    flat = slots.reshape(len(slots), -1)
    return np.ascontiguousarray((flat.T @ flat).reshape(slots.shape[1:] * 2).swapaxes(1, 2))


def _combined(coefficients: Floats, products: Floats) -> Floats:
    """An element's matrix, from coefficients that are constant in it and its `_products`."""
    fields = coefficients.shape[1]
    functions = products.shape[-1]
    blocks = coefficients.transpose(1, 2, 0, 3).reshape(fields**2, -1) @ products.reshape(-1, functions**2)
    return blocks.reshape(fields, fields, functions, functions).swapaxes(1, 2).reshape(fields * functions, -1)


@dataclass(frozen=True, eq=False)
class ElementMatrix:
    """The sum of the elements' matrices within some `rows` and `columns`, plus a sparse `remainder`.

    It has the few operations of scipy's matrices that a solver by blocks needs.
    """

    groups: Sequence[ElementGroup]
    remainder: sparse.csr_array
    rows: Mask
    columns: Mask

    def __matmul__(self, vectors: Floats) -> Floats:
        if vectors.ndim == 2:
            return np.array([self @ column for column in vectors.T]).reshape(vectors.shape[::-1]).T
        kept = vectors * self.columns
        return np.asarray(self._summed([group.product(kept) for group in self.groups]) + self.remainder @ vectors)

    def __getitem__(self, rows: Index) -> Floats:
        """A few rows, as a dense array."""
        return (self.T @ (1.0 * (np.arange(len(self.rows))[:, None] == rows))).T

    @cached_property
    def T(self) -> "ElementMatrix":
        groups = [group.transposed() for group in self.groups]
        return ElementMatrix(groups, sparse.csr_array(self.remainder.T), self.columns, self.rows)

    def diagonal(self) -> Any:
        of_elements = self._summed([(group.unknowns, group.diagonal()) for group in self.groups])
        return of_elements * self.columns + self.remainder.diagonal()

    def _summed(self, parts: Sequence[tuple[Index, Floats]]) -> Floats:
        """Adds up the values that are listed for each of the `rows`."""
        unknowns, values = (np.concatenate([part.ravel() for part in own]) for own in zip(*parts))
        return np.asarray(np.bincount(unknowns, values, len(self.rows)) * self.rows, float)

    def thinned(self) -> "ElementMatrix":
        """A matrix with far quicker products, which couples the same fields and has the same symmetry."""
        return replace(self, groups=[group.thinned() for group in self.groups])

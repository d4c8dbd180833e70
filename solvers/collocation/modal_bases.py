"""Bases in which the derivatives with constant coefficients are diagonal: Fourier modes, or each axis's eigenvectors.

For the latter see Lynch, Rice and Thomas, Numerische Mathematik 6 (1964). They serve exponential steps.

A jet variable is a field or one of its derivatives. Sites are the Gauss points, at which the equations hold, and nodes
are where the unknowns are. The constraints are the rows that join cells or close an end. `modes` are the coefficients
of a change of the state that meets the constraints with no data, as (fields, *modes along each axis).
"""

from collections.abc import Mapping, Sequence
from copy import copy
from functools import reduce
from math import prod
from typing import Any, Self

import numpy as np
import scipy  # which loads scipy.fft, slow to import, when it is first used

from pdsl.compiler.grid.axis_mesh import GAUSS
from pdsl.compiler.grid.system import GridEquations
from pdsl.compiler.point import Point
from pdsl.fields.base import Floats
from pdsl.language.symbols import JetVariable
from pdsl.numerics.cores import thread_count
from pdsl.numerics.stencils import along
from pdsl.solvers.collocation.linearisation import CollocationJacobian
from pdsl.solvers.collocation.preconditioners import SeparableField, all_modes

Array = Any

_EXACT_SPREAD = 1 + 1e-12  # of coefficients that are constant but for rounding
_WORST_CONDITION = 10.0  # of an axis's eigenvectors. They are orthogonal if its operator is self-adjoint.
_EIGENVALUE_ROUNDING = 1e-14  # of the largest eigenvalue: what a dense eigensolver may leave in all the others
_THREADED_NODES = 50_000  # of a field, from which a transform outlasts the waking of a thread
_INSTANT = 1e-30  # of the quickest mode's time: an implicit step so short moves nothing but what constraints fix


class FourierBasis:
    """The modes of a real FFT, where all axes are equispaced. `stiff` has the coefficient of each diagonal term.

    If all eigenvalues are real, the real and imaginary parts are kept as separate modes, since real products are
    quicker. `eigenvalue_error` is the absolute error of the eigenvalues, and `unit` the RMS of a mode of size one.
    """

    eigenvalue_error = 0.0
    unit = 2**0.5  # each mode stands for its conjugate too

    def __init__(self, system: GridEquations, stiff: Mapping[JetVariable, float]) -> None:
        self._system = system
        self._names = list(system.shapes)
        self._shape = system.shapes[self._names[0]]
        self._axes = tuple(range(-len(self._shape), 0))
        self._workers = thread_count() if prod(self._shape) >= _THREADED_NODES else 1
        self._symbols: dict[tuple[str, ...], Array] = {}
        eigenvalues = np.zeros((len(self._names), *self._symbol(()).shape), complex)
        for jet, coefficient in stiff.items():
            eigenvalues[self._names.index(jet.field)] += coefficient * self._symbol(jet.derivative)
        self.eigenvalues = eigenvalues if eigenvalues.imag.any() else np.repeat(eigenvalues.real, 2, axis=-1)

    def _symbol(self, derivative: tuple[str, ...]) -> Array:
        """The factor by which this derivative multiplies each mode."""
        if derivative not in self._symbols:
            mesh = self._system.mesh
            stencils: list[Any] = [mesh.stencil(c, 0, GAUSS, derivative.count(c)) for c in self._system.plan.grid]
            factors = [*map(all_modes, stencils[:-1]), stencils[-1].symbol]
            self._symbols[derivative] = reduce(np.multiply.outer, factors)
        return self._symbols[derivative]

    def to_modes(self, values: Floats) -> Array:
        """The modes of values at the sites, which are (fields, *sites)."""
        return scipy.fft.rfftn(values, axes=self._axes, norm="forward", workers=self._workers).view(
            self.eigenvalues.dtype
        )

    def at_sites(self, modes: Array, jet: JetVariable) -> Floats:
        """A jet variable's values at the sites."""
        own = modes[self._names.index(jet.field)].view(complex)
        return self._synthesis(own * self._symbol(jet.derivative) if jet.derivative else own)

    def at_nodes(self, modes: Array) -> Floats:
        """The change of the unknowns, as a flat array."""
        return self._synthesis(modes.view(complex)).ravel()

    def _synthesis(self, modes: Array) -> Floats:
        """The inverse transform. Axis by axis, it spares the copy that scipy's `irfftn` makes."""
        for number, axis in enumerate(self._axes[:-1]):
            modes = scipy.fft.ifft(modes, axis=axis, norm="forward", overwrite_x=number > 0, workers=self._workers)
        return np.asarray(scipy.fft.irfft(modes, self._shape[-1], norm="forward", workers=self._workers))

    def norm_of(self, jet: JetVariable) -> float:
        """The most by which this derivative magnifies a change of its field."""
        return float(np.abs(self._symbol(jet.derivative)).max())

    def constrained(self, point: Point) -> Floats:
        """The point's state, since equispaced axes have no constraints."""
        return np.asarray(point.states[0][0])


class SeparableBasis:
    """The products of each axis's eigenvectors, for each field. It offers what `FourierBasis` does.

    `stiff` are the diagonal terms, each along one axis. Raises LinAlgError unless the constraints are separable too,
    and the eigenvectors real and nearly orthogonal.
    """

    def __init__(self, jacobian: CollocationJacobian, stiff: Mapping[JetVariable, float]) -> None:
        system = self._system = jacobian.system
        self._fields: dict[str, SeparableField] = {}
        for name in system.shapes:
            terms = []
            for term in jacobian.terms:
                group = system.layout.groups[term.group]
                if group.axis or term.gather.order or (term.gather.jet in stiff and term.gather.jet.field == name):
                    terms.append(term)
            self._fields[name] = SeparableField(jacobian, name, terms)
        if not all(map(self._is_exact, self._fields.values())):
            raise np.linalg.LinAlgError("the operator is not a self-adjoint sum along the axes")
        eigenvalues = []
        self._to_modes: dict[str, list[Floats]] = {}
        self._to_nodes: dict[str, list[Floats]] = {}
        for name, field in self._fields.items():
            axes = [(axis, np.argsort(np.abs(axis.values))) for axis in field.axes]  # the slowest modes come first
            eigenvalues.append(-sum(np.ix_(*(axis.values[order] for axis, order in axes))) / field.offsets[1])
            self._to_modes[name] = [axis.to_modes[order] for axis, order in axes]
            self._to_nodes[name] = [axis.to_nodes[:, : axis.inner] @ axis.from_modes[:, order] for axis, order in axes]
        self.eigenvalues = np.array(eigenvalues)
        self.eigenvalue_error = _EIGENVALUE_ROUNDING * float(np.abs(self.eigenvalues).max())
        self.unit = prod(map(system.plan.statement.length, system.plan.grid)) ** -0.5
        self._numbers = {name: number for number, name in enumerate(self._fields)}
        self._to_sites: dict[JetVariable, list[Floats]] = {}

    def truncated(self, counts: Sequence[int]) -> Self:
        """The basis of only so many of the slowest modes along each axis."""
        part = copy(self)
        part.eigenvalues = self.eigenvalues[:, *map(slice, counts)]
        part._to_modes = {name: [m[:count] for m, count in zip(own, counts)] for name, own in self._to_modes.items()}
        part._to_nodes = {name: [m[:, :count] for m, count in zip(own, counts)] for name, own in self._to_nodes.items()}
        part._to_sites = {}
        return part

    def _is_exact(self, field: SeparableField) -> bool:
        """Whether the field's operator is diagonal in its axes' eigenvectors, and those lose few digits."""
        for coordinate, axis in zip(self._system.plan.grid, field.axes):
            inverse = axis.to_modes / np.sqrt(self._system.mesh.axis(coordinate, 0).quadrature)
            if axis.coupling is not None or np.iscomplexobj(axis.values) or np.abs(inverse).max() > _WORST_CONDITION:
                return False
        return field.spread < _EXACT_SPREAD

    def _matrices(self, jet: JetVariable) -> list[Floats]:
        """For each axis, the matrix from a field's modes to this derivative at the sites."""
        if jet not in self._to_sites:
            orders = self._system.plan.fields[jet.field].orders
            self._to_sites[jet] = [
                self._system.mesh.stencil(name, order, GAUSS, jet.order(name)).apply(matrix, 0)
                for (name, order), matrix in zip(orders.items(), self._to_nodes[jet.field])
            ]
        return self._to_sites[jet]

    def to_modes(self, values: Floats) -> Array:
        """The modes of values at the sites, which are (fields, *sites)."""
        return np.array([_along_each(*pair) for pair in zip(self._to_modes.values(), values)])

    def at_sites(self, modes: Array, jet: JetVariable) -> Floats:
        """A jet variable's values at the sites."""
        return _along_each(self._matrices(jet), modes[self._numbers[jet.field]])

    def at_nodes(self, modes: Array) -> Floats:
        """The change of the unknowns, as a flat array."""
        return np.concatenate([_along_each(*pair).ravel() for pair in zip(self._to_nodes.values(), modes)])

    def norm_of(self, jet: JetVariable) -> float:
        """About the most by which this derivative magnifies a change of its field: that for its worst mode."""
        axes = zip(self._system.plan.grid, self._to_modes[jet.field], self._matrices(jet))
        factors = [np.linalg.norm(to_modes @ matrix, axis=0).max() for c, to_modes, matrix in axes if jet.order(c)]
        return float(prod(factors))

    def constrained(self, point: Point) -> Floats:
        """The state that meets the constraints, and has the same values at the sites as the point's."""
        defects = self._system.residual(point) * self._system.is_constraint
        shifts = np.array([(np.abs(self.eigenvalues).max() or 1.0) / _INSTANT])
        changes = [field.factor(shifts)(defects)[0] for field in self._fields.values()]
        return np.asarray(point.states[0][0] - np.concatenate(changes))


def _along_each(matrices: Sequence[Floats], array: Floats) -> Floats:
    """The array with each of its axes multiplied by that axis's matrix."""
    for axis, matrix in enumerate(matrices):
        array = along(matrix, array, axis)
    return array

"""Fast inverses of a Jacobian whose coefficients are replaced by their averages, to precondition the true one.

See Concus and Golub, Use of fast direct methods for the efficient numerical solution of nonseparable elliptic equations
(SIAM J. Numer. Anal. 10, 1973). On equispaced periodic axes the FFT diagonalises the average, and on others the
eigenvectors of each axis do. Each inverse has a `spread`: the largest factor by which a leading coefficient strays from
its average. It is 1 if the inverse is exact in those.

At a shift s, the Jacobian is J0 + s J1 + s² J2 + …, where Jk is the derivative by the k-th time derivative of the
state. A term is a coefficient, as (batch, *Gauss points), times a derivative of a field. Its `gather.jet` names that
derivative, `gather.order` is its order in time, and `jet.at` is set if it is taken at a fixed place. A group is the
rows of one equation, or of the conditions across one axis. A march is an integration in time, or along the coordinate
that plays its part. A multiplier is an unknown uniform source, added to an equation so that one more condition can be
imposed.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from typing import Any

import numpy as np
import scipy  # which loads scipy.fft, slow to import, when it is first used

from pdsl.compiler.grid.axis_mesh import GAUSS
from pdsl.compiler.grid.jacobian import JacobianTerm
from pdsl.fields.base import Floats
from pdsl.numerics.arrays import compact
from pdsl.numerics.fast_diagonalisation import AxisOperator, SeparableSolver
from pdsl.numerics.linear import Solve
from pdsl.numerics.stencils import Circulant
from pdsl.solvers.collocation.linearisation import CollocationJacobian

Array = Any

_INEXACT_SPREAD = 2.0  # stands for a leading term that is left out: too much to iterate on plainly, and fine for GMRES
_DRIFT_SHARES = 0.5 ** np.arange(6)  # of an axis's lower terms, tried in turn until its eigenvectors are independent
_UNCHANGED = 1e-12  # the relative difference of two matrices that differ only by rounding


def _spread(actual: Floats, averaged: Array) -> float:
    """The largest factor between a coefficient and its average. It is infinite if the coefficient changes sign."""
    ratio = compact(actual) / averaged
    if ratio.size == 1 and ratio.item() == 1:
        return 1.0
    if (ratio > 0).all():
        return float(max(ratio.max(), 1 / ratio.min()))
    return np.inf if actual.any() else 1.0


def _space_order(term: JacobianTerm) -> int:
    """The order of the term's derivative along the axes of the grid."""
    return len(term.gather.jet.derivative) - term.gather.order


class FourierAverage:
    """The averaged Jacobian of fields that all live on the same equispaced axes, inverted by the FFT.

    Each Fourier mode has one small matrix that couples the fields: the symbol.
    """

    def __init__(self, jacobian: CollocationJacobian) -> None:
        """Sums the terms' mean coefficients into the symbols, as (order in time, *modes, equations, fields)."""
        system = jacobian.system
        names = list(system.shapes)
        self.shape = next(iter(system.shapes.values()))
        self._symbols = np.zeros((jacobian.depth, *self.shape, len(names), len(names)), complex)
        top = max(map(_space_order, jacobian.terms))
        self.spread = 1.0
        for term in jacobian.terms:
            if term.gather.jet.at:
                continue
            average = compact(term.coefficient).mean()
            if term.gather.order or _space_order(term) == top > 1:  # transport alone is hardly stiff
                self.spread = max(self.spread, _spread(term.coefficient, average))
            symbols = [all_modes(stencil) for _, stencil in sorted(term.gather.stencils.items())]
            row = names.index(system.layout.groups[term.group].field)
            column = names.index(term.gather.jet.field)
            self._symbols[term.gather.order, ..., row, column] += average * reduce(np.multiply.outer, symbols)

    def factor(self, shifts: Array) -> Solve:
        """A solver of (shifts, unknowns), in which each derivative along the march is a power of the shift."""
        matrices = np.tensordot(shifts[:, None] ** np.arange(len(self._symbols)), self._symbols, 1)
        fields = matrices.shape[-1]
        axes = range(2, 2 + len(self.shape))
        inverses = np.moveaxis(np.linalg.inv(matrices) if fields > 1 else 1 / matrices, (-2, -1), (1, 2))

        def solve(right: Array) -> Array:
            """Transforms the right-hand sides, applies each mode's inverse symbol, and transforms back."""
            modes = scipy.fft.fftn(right.reshape(len(right), fields, *self.shape), axes=axes)
            modes = (inverses * modes[:, None]).sum(axis=2) if fields > 1 else inverses[:, 0] * modes
            result = scipy.fft.ifftn(modes, axes=axes, overwrite_x=True).reshape(right.shape)
            return result if np.iscomplexobj(right) else result.real

        return solve


def all_modes(stencil: Any) -> Array:
    """A circulant's eigenvalue for each mode of a complex FFT. It stores only those of a real one."""
    assert isinstance(stencil, Circulant)
    return np.concatenate([stencil.symbol, stencil.symbol[1 : (stencil.size + 1) // 2][::-1].conj()])


class SeparableAverage:
    """The averaged Jacobian on any grid: each field by itself, as a sum of operators along single axes."""

    def __init__(self, jacobian: CollocationJacobian) -> None:
        """Averages and diagonalises each field's equation. Raises LinAlgError if one has no such approximation."""
        self._jacobian = jacobian
        names = jacobian.system.plan.lowered.fields
        self._fields = [SeparableField(jacobian, name, jacobian.terms) for name in names]
        self.spread = max(field.spread for field in self._fields)

    def factor(self, shifts: Array) -> Solve:
        """A solver of (shifts, unknowns), in which each derivative along the march is a power of the shift."""
        solvers = [field.factor(shifts) for field in self._fields]
        multipliers = len(self._jacobian.system.plan.multipliers)
        size = self._jacobian.system.size

        def without_multipliers(right: Array) -> Array:
            parts = [solve(right) for solve in solvers] + [np.zeros((len(right), multipliers))] * bool(multipliers)
            return np.hstack(parts) if len(parts) > 1 else parts[0]

        if not multipliers:
            return without_multipliers
        # The multipliers are the last unknowns and the last rows: eliminate them exactly, by a Schur complement.
        units = [
            np.tile(unit, (len(shifts), 1)).astype(shifts.dtype)
            for unit in np.eye(multipliers, size, size - multipliers)
        ]
        # Each mode is a unit change of one multiplier, with the fields' response to it.
        modes = np.array([unit - without_multipliers(self._jacobian.apply(unit, shifts)) for unit in units])
        border = np.linalg.inv(
            np.stack([self._jacobian.apply(mode, shifts)[:, -multipliers:] for mode in modes], axis=2)
        )

        def solve(right: Array) -> Array:
            """Solves for the fields alone, and adds the multipliers' modes that make the last rows hold."""
            first = without_multipliers(right)
            missing = (right - self._jacobian.apply(first, shifts))[:, -multipliers:]
            return first + np.einsum("gsn,sgh,sh->sn", modes, border, missing)

        return solve


def _diagonalised(leading: Floats, whole: Floats, *rest: Any) -> tuple[AxisOperator, bool]:
    """An axis's operator, diagonalised, and whether it is the `whole` one.

    Strong drift makes the eigenvectors dependent. So it keeps the `leading` terms and as much of the others as it can.
    `rest` are the other arguments of `AxisOperator`.
    """
    if np.array_equal(leading, whole):
        return AxisOperator(leading, *rest), True
    for share in _DRIFT_SHARES:
        with suppress(np.linalg.LinAlgError):
            return AxisOperator(leading + share * (whole - leading), *rest), share == 1
    return AxisOperator(leading, *rest), False


class SeparableField:
    """One field's equation, divided by `divisor` and averaged into a sum of operators along single axes.

    Terms in other fields and mixed derivatives are left out. `offsets` are the mean coefficients of the field's value
    and of its derivatives along the march. Raises LinAlgError if there is no such approximation.
    """

    def __init__(self, jacobian: CollocationJacobian, name: str, terms: Sequence[JacobianTerm]) -> None:
        """Sorts these terms by axis, chooses the divisor that leaves the least spread, and diagonalises each axis."""
        self.system = jacobian.system
        self.name = name
        field = self.system.plan.fields[name]
        groups = self.system.layout.groups
        self.positions = {c: 1 + self.system.plan.grid.index(c) for c in field.coordinates}
        # The field's groups of rows: its equation comes first, and its constraints follow.
        mine = [number for number, group in enumerate(groups) if group.field == name]
        self.equation = mine[0]
        self.constraints = {c: [number for number in mine if groups[number].axis == c] for c in field.coordinates}
        terms = [term for term in terms if term.group in mine]
        inner = [term for term in terms if term.group == self.equation]
        if not inner:
            raise np.linalg.LinAlgError("the equation has no local terms")
        plain = [term for term in inner if self._is_along(term, None)]  # with no derivative in space
        along = {c: [term for term in inner if self._is_along(term, c) and _space_order(term)] for c in field.orders}
        leading = {c: max(found, key=_space_order) for c, found in along.items() if found}
        timed = [term for term in plain if term.gather.order]
        # Dividing the equation by one of its coefficients often makes it separable.
        divisors = [compact(term.coefficient) for term in (*timed, *leading.values())]
        divisors.insert(0, np.ones([1] * inner[0].coefficient.ndim))
        spreads = [self._misfit([*leading.items(), *((None, t) for t in timed)], divisor) for divisor in divisors]
        self.divisor = divisors[int(np.argmin(spreads))]
        self.spread = min(spreads)
        self.offsets = np.zeros(jacobian.depth)
        for term in plain:
            self.offsets[term.gather.order] += np.mean(compact(term.coefficient) / self.divisor)
        top = max(map(_space_order, inner), default=0)
        taken = [id(term) for term in (*plain, *(term for found in along.values() for term in found))]
        left_out = [term for term in inner if id(term) not in taken]
        if any(term.gather.order or _space_order(term) == top > 0 for term in left_out):
            self.spread = max(self.spread, _INEXACT_SPREAD)
        self.axes: list[AxisOperator] = []
        for coordinate in field.coordinates:
            self.axes.append(self._axis(coordinate, along[coordinate], terms))

    def _is_along(self, term: JacobianTerm, coordinate: str | None) -> bool:
        """Whether the term acts on this field, and across no axis but the one."""
        jet = term.gather.jet
        across = {c for c in jet.derivative if c in self.positions} | set(dict(jet.at))
        return jet.field == self.name and across <= {coordinate} and not (across and term.gather.order)

    def _mean(self, coefficient: Floats, coordinate: str | None) -> Floats:
        """A coefficient averaged over the batch and over every axis but that coordinate's."""
        kept = self.positions.get(coordinate or "")
        values: Floats = compact(coefficient)
        axes = tuple(axis for axis, length in enumerate(values.shape) if axis != kept and length > 1)
        return values.mean(axis=axes, keepdims=True) if axes else values

    def _misfit(self, terms: Sequence[tuple[str | None, JacobianTerm]], divisor: Floats) -> float:
        """The largest spread of these terms' coefficients over the divisor, if each may vary along its coordinate."""
        ratios = [(coordinate, compact(term.coefficient) / divisor) for coordinate, term in terms]
        return max((_spread(ratio, self._mean(ratio, coordinate)) for coordinate, ratio in ratios), default=1.0)

    def _matrix(self, terms: Sequence[JacobianTerm], coordinate: str, rows: int, divisor: Array = 1.0) -> Floats:
        """The sum of these terms as a matrix along one axis, with their coefficients averaged across it."""
        matrix = np.zeros((rows, self.system.shapes[self.name][list(self.positions).index(coordinate)]))
        for term in terms:
            stencil = term.gather.stencils[self.positions[coordinate]]
            matrix += self._mean(compact(term.coefficient) / divisor, coordinate).reshape(-1, 1) * stencil.dense
        return matrix

    def _axis(self, coordinate: str, along: Sequence[JacobianTerm], terms: Sequence[JacobianTerm]) -> AxisOperator:
        """The diagonalised operator along one axis. It also raises `spread` by what that leaves out.

        `along` are the equation's derivatives along the axis, and `terms` are all the field's, its constraints'
        included.
        """
        mesh = self.system.mesh
        order = self.system.plan.fields[self.name].orders[coordinate]
        select = mesh.stencil(coordinate, order, GAUSS, 0).dense
        constraints = [np.empty((0, select.shape[1]))]
        for number in self.constraints[coordinate]:
            used = [term for term in terms if term.group == number]
            own = [term for term in used if self._is_along(term, coordinate)]
            rows = self.system.row_shapes[number][self.positions[coordinate] - 1]
            constraints.append(self._matrix(own, coordinate, rows))
            spreads = [_spread(term.coefficient, self._mean(term.coefficient, coordinate)) for term in own]
            self.spread = max(self.spread, *spreads, 1.0 if len(own) == len(used) else _INEXACT_SPREAD)
        parts = (self._matrix(along, coordinate, len(select), self.divisor), select, np.vstack(constraints))
        # The eigenvectors are costly, and usually stay the same from step to step.
        triangular = all(axis.coupling is None for axis in self.axes)  # at most one axis may take Schur's form
        kept = mesh.remember(("axis operator", self.name, coordinate, triangular), list[Any])
        if not kept or not all(np.allclose(old, new, rtol=_UNCHANGED, atol=0) for old, new in zip(kept[0], parts)):
            top = max(map(_space_order, along), default=0)
            leading = [term for term in along if _space_order(term) == top]
            plain = self._matrix(leading, coordinate, len(select), self.divisor)
            kept[:] = parts, *_diagonalised(plain, *parts, mesh.axis(coordinate, 0).quadrature, triangular)
        operator: AxisOperator
        _, operator, is_whole = kept
        if not is_whole:
            self.spread = max(self.spread, _INEXACT_SPREAD)
        return operator

    def factor(self, shifts: Array) -> Solve:
        """A solver that takes the right-hand sides of all rows, as (shifts, rows), to this field's unknowns."""
        system = self.system
        solver = SeparableSolver(self.axes, shifts[:, None] ** np.arange(len(self.offsets)) @ self.offsets)
        divisor = self.divisor.reshape([self.divisor.shape[position] for position in self.positions.values()])

        def rows(right: Array, number: int) -> Array:
            """One group's right-hand sides, as (shifts, *sites)."""
            shape = [system.row_shapes[number][position - 1] for position in self.positions.values()]
            return right[:, system.rows[number]].reshape(len(right), *shape)

        def solve(right: Array) -> Array:
            """Splits the right-hand sides into those of the equation and of each axis's constraints, and solves."""
            # A slab is the right-hand sides of one axis's constraints, which match its cells and close its ends. It
            # is (shifts, *sites), with those constraints in place of the sites along that axis.
            slabs = [
                np.concatenate([rows(right, number) for number in numbers], axis)
                if numbers
                else np.empty((len(right), 0))
                for axis, numbers in enumerate(self.constraints.values(), 1)
            ]
            return solver(rows(right, self.equation) / divisor, slabs).reshape(len(right), -1)

        return solve

"""Evaluates a form on a mesh, with its exact derivative by the chain rule, over numpy or torch.

The derivatives of the unknowns are taken one axis at a time, which is sum factorisation (Orszag, J. Comput. Phys. 37,
1980). Arrays have a batch axis, and then one axis for each of the form's `dimensions`.

A form is a list of expressions compiled for any mesh, and a block is a form on one mesh. A node is a place where a
field's value is an unknown, and a site one where an expression is evaluated. A jet variable is a field or one of its
derivatives, taken as a plain symbol. The march is the stepping along one coordinate, usually time. A `Point` is not a
place: it holds the time, the parameters, and a batch of states with their time derivatives. A stencil is a linear map
along one axis. The nonlocal terms are integrals, convolutions, and the projections and differences of `projection.py`.
An integral is pointwise if the fields in it do not vary with its variable.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from math import isfinite, prod

import numpy as np

from pdsl.compiler.enclosure.nonlinearities import Screen
from pdsl.compiler.grid.axis_mesh import GAUSS, WITH_ENDS, AxisSites
from pdsl.compiler.grid.convolution import convolution
from pdsl.compiler.grid.forms import Form
from pdsl.compiler.grid.integrals import fingerprint
from pdsl.compiler.grid.mesh import Mesh
from pdsl.compiler.grid.projection import Difference, Projected, sampling_mesh
from pdsl.compiler.point import Point
from pdsl.kernel.evaluator import Array, Kernel
from pdsl.language.symbols import Integral, JetVariable
from pdsl.numerics.arrays import all_finite, broadcast, like, on_host
from pdsl.numerics.polynomials import composite_gauss
from pdsl.numerics.stencils import Stencil

Values = Mapping[str, Array]  # by the name of a coordinate, or of an integral's variable
Reduction = Callable[[Sequence[Array]], Array]  # linear, from the values of a term's operands to its own
_EXTRA_POINTS = 4  # beyond the mesh's degree, in each panel of an integral around the integral of a field
_LEAST_PANELS = 4  # of such an integral, so that even a mesh of one cell samples its integrand a few dozen times


@dataclass(frozen=True)
class Gather:
    """Takes the unknowns to one jet variable's values at a block's sites."""

    jet: JetVariable
    order: int  # along the march
    columns: slice
    shape: tuple[int, ...]
    stencils: Mapping[int, Stencil]  # by array axis, those that shrink the array most first
    moves: Sequence[tuple[int, int]]  # from a coordinate's axis to that of an integral's variable

    def __call__(self, states: Sequence[Array]) -> Array:
        """From the states, each as (batch, unknowns), to the jet variable's values as (batch, *dimensions)."""
        values = states[self.order][:, self.columns].reshape(self.shape)
        for axis, stencil in self.stencils.items():
            if not stencil.is_identity:
                values = stencil.apply(values, axis)
        for source, target in self.moves:
            values = values.swapaxes(source, target)
        return values


class Block:
    """A form on one mesh: evaluates its expressions at their sites, for any state.

    `columns` gives each field's unknowns. Each nonlocal term, such as an integral, has an inner block for its operands.
    """

    def __init__(self, form: Form, mesh: Mesh, columns: Mapping[str, slice]) -> None:
        """Builds a gather for each jet variable. `shape` counts the sites along each coordinate of the grid."""
        self.form = form
        self.mesh = mesh
        self._axis = {name: 1 + i for i, name in enumerate(form.dimensions)}
        sites = form.sites
        self.shape = tuple(mesh.along[name].count(sites[name]) if name in sites else 1 for name in form.plan.grid)
        self.size = prod(self.shape)
        self._tensors: dict[object, dict[str, Array]] = {}
        self._batch = (-1, *[1] * len(form.dimensions))
        self.gathers = [self._gather(jet, columns[jet.field]) for jet in form.jet_variables]
        self._inner = [
            Block(inner, sampling_mesh(form.plan.statement, mesh, term) if term.func == Projected else mesh, columns)
            for term, inner in zip(form.terms, form.inner)
        ]
        self._slopes: Mapping[tuple[int, int], Array] = {}  # if they never change
        self._constants: dict[object, Array] = {}
        self._latest: dict[object, tuple[object, Array]] = {}  # of each quadrature, its arguments and its result

    @cached_property
    def _points(self) -> dict[str, Array]:
        """The sites' coordinates, shaped to broadcast against each other."""
        return {name: self._along(name, self.mesh.points(name, sites)) for name, sites in self.form.sites.items()}

    def _along(self, name: str, values: Array) -> Array:
        """A flat array, reshaped to vary along that coordinate's array axis alone."""
        return values.reshape([-1 if axis == self._axis[name] else 1 for axis in range(1 + len(self._axis))])

    def _gather(self, jet: JetVariable, columns: slice) -> Gather:
        """The map from a field's unknowns, which are in these columns, to the jet variable's values at the sites."""
        plan = self.form.plan
        places = dict(jet.at)
        stencils = {}
        moves = []
        for name, order in plan.fields[jet.field].orders.items():
            place = places.get(name)
            if place is None:
                sites = self.form.sites[name]
            elif isinstance(place, str):  # the variable of an integral, which runs over the Gauss points
                sites = GAUSS
                moves.append((self._axis[name], self._axis[place]))
            else:
                sites = AxisSites("point", place)
            stencils[self._axis[name]] = self.mesh.stencil(name, order, sites, jet.order(name))
        shape = [stencils[axis].size if axis in stencils else 1 for axis in self._axis.values()]
        shrinking_first = dict(sorted(stencils.items(), key=lambda item: item[1].rows / item[1].size))
        rate = jet.order(plan.march.coordinate) if plan.march else 0
        return Gather(jet, rate, columns, (-1, *shape), shrinking_first, moves)

    def values(self, point: Point, variables: Values | None = None) -> list[Array]:
        """The expressions' values at the sites, each an array or a number. `variables` are those of outer integrals."""
        return self._run(self.form.kernel, self._inputs(point, variables or {}), point)

    def values_of_jets(self, jets: Sequence[Array], point: Point) -> list[Array]:
        """Like `values`, given the jet variables at the sites in place of a state. The form has no nonlocal term."""
        coordinates = self._coordinates(point, {}) if self.form.coordinates else {}
        return self._run(self.form.kernel, [*(coordinates[name] for name in self.form.coordinates), *jets], point)

    def linearise(self, point: Point, variables: Values | None = None) -> LinearisedBlock:
        """The derivative of `values` by the states, at this point."""
        if self.form.has_constant_slopes and not point.parameters and isinstance(point.states[0], np.ndarray):
            self._slopes = self._slopes or self._linearised(point, {}).coefficients
            return LinearisedBlock(self, self._slopes, self.gathers)
        return self._linearised(point, variables or {})

    def _linearised(self, point: Point, variables: Values) -> LinearisedBlock:
        coefficients = self._run(
            self.form.partial_kernel, self._inputs(point, variables, self.form.nonlinear_jets), point
        )
        if not self.form.linear and isinstance(point.states[0], np.ndarray):
            # The slope of a root at zero has no value, and an iteration must be able to go on from there.
            coefficients = list(map(_finite_or_zero, coefficients))
        maps: list[Callable[[Sequence[Array]], Array]] = list(self.gathers)
        for index, (term, inner) in enumerate(zip(self.form.terms, self._inner)):
            if term in self.form.pointwise:
                inside = variables
                reduce = self._pointwise_slopes(index, point, variables)
            else:
                inside, reduce = self._nonlocal(index, point, variables)
            maps.append(_chain(reduce, inner.linearise(point, inside)))
        return LinearisedBlock(self, dict(zip(self.form.partials, coefficients)), maps)

    def inputs_to_check(self, point: Point, variables: Values | None = None) -> Iterator[tuple[Block, list[Array]]]:
        """This block and those inside it, if they have terms that may peak between nodes, with those terms' inputs."""
        variables = variables or {}
        if terms := self.form.nonlinearities:
            read = {self.form.inputs[index] for index in terms.used}
            jets = {jet for jet in self.form.jet_variables if jet.symbol in read}
            inputs = self._inputs(point, variables, jets)
            yield self, [inputs[index] for index in terms.used]
        march = self.form.plan.march
        for index, inner in enumerate(self._inner):
            moving = march and march.coordinate in inner.form.coordinates
            # Projected data have a fine mesh of their own, so only their motion needs a check.
            if inner.form.may_be_unresolved and (inner.mesh is self.mesh or moving):
                inside, _ = self._nonlocal(index, point, variables)
                yield from inner.inputs_to_check(point, inside)

    @cached_property
    def screen(self) -> Screen:
        """The quick test, on a few values of the inputs, that spares most checks for peaks between nodes."""
        return Screen(self.form.nonlinearities)

    def _run(self, kernel: Kernel, inputs: list[Array], point: Point) -> list[Array]:
        """Calls a compiled kernel with the point's parameters, on numpy or on torch as the states are."""
        parameters = point.parameters and {
            name: value if callable(value) else value.reshape(self._batch) for name, value in point.parameters.items()
        }
        if isinstance(point.states[0], np.ndarray):
            return kernel(*inputs, parameters=parameters)
        return kernel.on_torch(*inputs, parameters=parameters, like=point.states[0])

    def _coordinates(self, point: Point, variables: Values) -> dict[str, Array]:
        """The values of the grid's coordinates, of the time, and of the enclosing integrals' variables."""
        state = point.states[0]
        march = self.form.plan.march
        found = self._points
        if not isinstance(state, np.ndarray):
            if (key := (state.device, state.dtype)) not in self._tensors:
                self._tensors[key] = {name: like(values, state) for name, values in found.items()}
            found = self._tensors[key]
        return {**found, **variables, **({march.coordinate: point.time.reshape(self._batch)} if march else {})}

    def _inputs(self, point: Point, variables: Values, read: Collection[JetVariable] | None = None) -> list[Array]:
        """The values of `form.inputs`. With `read`, the other jet variables are not gathered, and are given as zero.

        `variables` are the values of the enclosing integrals' variables.
        """
        inputs = []
        if self.form.coordinates:
            coordinates = self._coordinates(point, variables)
            inputs = [coordinates[name] for name in self.form.coordinates]
        for gather in self.gathers:
            inputs.append(gather(point.states) if read is None or (read and gather.jet in read) else 0.0)
        for index in range(len(self._inner)):
            inputs.append(self._nonlocal_value(index, point, variables))
        return inputs

    def _project(self, finer: Mesh, values: Array) -> Array:
        """Takes values at a finer mesh's Gauss points to those of their L2 projection, at this block's sites."""
        for name, sites in self.form.sites.items():
            stencil = finer.remember((name, sites), partial(self.mesh.projection, name, sites, finer))
            values = stencil.apply(values, self._axis[name])
        return values

    def _nonlocal_value(self, index: int, point: Point, variables: Values) -> Array:
        """The value of the form's nonlocal term of that number. One that can never change is computed once."""
        term = self.form.terms[index]
        if integral := self.form.pointwise.get(term):
            points = self._on_host(integral.names, point, variables)
            fields = [on_host(part) for part in self._inner[index].values(point, variables)]
            arguments = fingerprint(points), fingerprint({str(i): part for i, part in enumerate(fields)})
            return like(self._reused(index, arguments, lambda: integral.values(points, fields)), point.states[0])
        key = (index, type(point.states[0]))
        if key in self._constants and not point.parameters:
            return self._constants[key]
        inside, reduce = self._nonlocal(index, point, variables)
        value = reduce(self._inner[index].values(point, inside))
        plan = self.form.plan
        is_fixed_data = {atom.name for atom in term.free_symbols} <= {*plan.grid, *plan.statement.parameters}
        if is_fixed_data and not point.parameters and term.func != Integral:
            self._constants[key] = value
        return value

    def _pointwise_slopes(self, index: int, point: Point, variables: Values) -> Reduction:
        """The map from changes of the jet variables in a `PointwiseIntegral` to the change of its value."""
        integral = self.form.pointwise[self.form.terms[index]]
        fields = [on_host(part) for part in self._inner[index].values(point, variables)]
        slopes = integral.slopes(self._on_host(integral.names, point, variables), fields)
        slopes = [like(slope, point.states[0]) for slope in slopes]
        return lambda changes: sum(slope * change for slope, change in zip(slopes, changes))

    def _on_host(self, names: Collection[str], point: Point, variables: Values) -> dict[str, Array]:
        """The values of those coordinates, and of those parameters that the point gives."""
        given = {name: part.reshape(self._batch) for name, part in (point.parameters or {}).items() if name in names}
        given |= self._coordinates(point, variables)
        return {name: on_host(part) for name, part in given.items() if name in names}

    def _reused(self, key: object, arguments: object, compute: Callable[[], Array]) -> Array:
        """The result of `compute`, or its last result under this key if the arguments are the same as then."""
        if key not in self._latest or self._latest[key][0] != arguments:
            self._latest[key] = arguments, compute()
        return self._latest[key][1]

    def _nonlocal(self, index: int, point: Point, variables: Values) -> tuple[Values, Reduction]:
        """The variables inside a nonlocal term, and the map from its operands' values to its own."""
        if self.form.terms[index].func == Integral:
            return self._quadrature(index, point, variables)
        operator = self._operator(index, point)
        shape = (*self._inner[index].shape, *[1] * len(self.form.bound))

        def reduce(values: Sequence[Array]) -> Array:
            operand = values[0]
            batch = len(operand) if getattr(operand, "ndim", 0) else 1
            return operator(broadcast(operand, (batch, *shape), point.states[0]))

        return variables, reduce

    def _operator(self, index: int, point: Point) -> Callable[[Array], Array]:
        """The linear map that a projection, a difference or a convolution applies to its operand.

        `index` is the term's number in `form.terms`. A difference differentiates the polynomial through its operand's
        values at each cell's Gauss points and ends (`WITH_ENDS`), and gives that at the Gauss points.
        """
        term = self.form.terms[index]
        if term.func == Projected:
            return partial(self._project, self._inner[index].mesh)
        if term.func == Difference:
            name = term.args[1].name
            stencil = self.mesh.stencil(name, order=int(WITH_ENDS.value), sites=GAUSS, derivative=1)
            return partial(stencil.apply, axis=self._axis[name])
        return convolution(self.form.plan, self.mesh, term.args[0], self.form.sites, point.parameters)

    def _quadrature(self, index: int, point: Point, variables: Values) -> tuple[Values, Reduction]:
        """For an integral: the variables inside it, with its own on a new last axis, and the weighted sum over that."""
        state = point.states[0]
        coordinates = self._coordinates(point, variables)
        limits = self._run(self.form.limits[index], [coordinates.get(name, 0.0) for name in self.form.places], point)
        lower, upper = map(on_host, limits)
        variable, along = self._inner[index].form.bound[-1]
        if along is None:
            unit, shares = self.mesh.remember("unit rule", lambda: unit_rule(self.mesh))
            width = (upper - lower)[..., None]
            points = lower[..., None] + width * unit
            weights = [width * shares]
        else:
            axis = self.mesh.axis(along, 0)
            points = axis.points
            weights = []
            for rule in self.form.rules[self.form.terms[index]]:
                given = self._on_host(rule.names, point, variables)
                arguments = fingerprint(given), fingerprint({"lower": lower, "upper": upper})
                weights.append(self._reused(rule, arguments, partial(rule.weights, axis, lower, upper, given)))
        all_axes = np.ones([1] * (2 + len(self._axis)))  # the batch, this form's dimensions, and the new variable
        inside = {name: value[..., None] for name, value in variables.items()}
        inside[variable] = like(points * all_axes, state)
        weights = [like(part * all_axes, state) for part in weights]
        return inside, lambda values: sum((value * part).sum(-1) for value, part in zip(values, weights))


def _finite_or_zero(values: Array) -> Array:
    if not isinstance(values, np.ndarray):
        return values if isfinite(values) else 0.0
    return values if all_finite(values) else np.where(np.isfinite(values), values, 0.0)


def unit_rule(mesh: Mesh) -> tuple[Array, Array]:
    """Points and weights on [0, 1] for a variable that is no coordinate. They get finer as the mesh does."""
    panels = _LEAST_PANELS + sum(mesh.axis(name, 0).size for name in mesh.edges) // mesh.degree
    return composite_gauss(np.linspace(0, 1, panels + 1), mesh.degree + _EXTRA_POINTS)


def _chain(reduce: Reduction, inner: LinearisedBlock) -> Callable[[Sequence[Array]], Array]:
    """The chain rule: the map from changes of the states to the change of a nonlocal term."""
    return lambda changes: reduce(inner.apply(changes))


@dataclass(frozen=True)
class LinearisedBlock:
    """A block's derivative: each expression changes by its `coefficients` times the `maps` of the state's change."""

    block: Block
    coefficients: Mapping[tuple[int, int], Array]  # by the numbers of the expression and of the map
    maps: Sequence[Callable[[Sequence[Array]], Array]]  # one for each jet variable, then for each nonlocal term

    def apply(self, changes: Sequence[Array]) -> list[Array]:
        """The change of each expression, for these changes of the state and of its derivatives along the march."""
        results: list[Array] = [0.0] * len(self.block.form.expressions)
        for unknown, linear in enumerate(self.maps):
            if uses := [(row, value) for (row, column), value in self.coefficients.items() if column == unknown]:
                change = linear(changes)
                for row, coefficient in uses:
                    results[row] = results[row] + coefficient * change
        return results

"""A form on a mesh: its values and its derivative, over numpy or torch."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from math import prod

import numpy as np

from pdsl.compiler.enclosure.nonlinearities import Screen
from pdsl.compiler.grid.convolution import convolution
from pdsl.compiler.grid.forms import Form
from pdsl.compiler.grid.integrals import fingerprint
from pdsl.compiler.grid.mesh import GAUSS, AxisSites, Mesh
from pdsl.compiler.grid.projection import Difference, Projected, sampling_mesh
from pdsl.compiler.point import Point
from pdsl.kernel.evaluator import Array, Kernel
from pdsl.language.symbols import Integral, JetVariable
from pdsl.numerics.arrays import broadcast, like, on_host
from pdsl.numerics.polynomials import composite_gauss
from pdsl.numerics.stencils import Stencil

Values = Mapping[str, Array]
Reduction = Callable[[Sequence[Array]], Array]  # linear, from the values of a term's operands to its own
_EXTRA_POINTS = 4  # beyond the mesh's degree, in each panel of an integral around the integral of a field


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
        values = states[self.order][:, self.columns].reshape(self.shape)
        for axis, stencil in self.stencils.items():
            values = stencil.apply(values, axis)
        for source, target in self.moves:
            values = values.swapaxes(source, target)
        return values


class Block:
    def __init__(self, form: Form, mesh: Mesh, columns: Mapping[str, slice]) -> None:
        self.form, self.mesh = form, mesh
        self._axis = {name: 1 + i for i, name in enumerate(form.dimensions)}
        self.shape = tuple(mesh.count(name, form.sites[name]) if name in form.sites else 1 for name in form.plan.grid)
        self.size = prod(self.shape)
        self._tensors: dict[object, dict[str, Array]] = {}
        self._batch = (-1, *[1] * len(form.dimensions))
        self.gathers = [self._gather(jet, columns[jet.field]) for jet in form.jet_variables]
        self._inner = [
            Block(inner, sampling_mesh(form.plan.statement, mesh, term) if term.func == Projected else mesh, columns)
            for term, inner in zip(form.terms, form.inner)
        ]
        self._constants: dict[object, Array] = {}
        self._latest: dict[object, tuple[object, Array]] = {}  # of each quadrature, its arguments and its result

    @cached_property
    def _points(self) -> dict[str, Array]:
        return {name: self._along(name, self.mesh.points(name, sites)) for name, sites in self.form.sites.items()}

    def _along(self, name: str, values: Array) -> Array:
        return values.reshape([-1 if axis == self._axis[name] else 1 for axis in range(1 + len(self._axis))])

    def _gather(self, jet: JetVariable, columns: slice) -> Gather:
        plan, at = self.form.plan, dict(jet.at)
        orders, stencils, moves = plan.fields[jet.field].orders, {}, []
        for name, order in orders.items():
            if isinstance(place := at.get(name), str):
                moves.append((self._axis[name], self._axis[place]))
            sites = (
                self.form.sites[name]
                if place is None
                else GAUSS
                if isinstance(place, str)
                else AxisSites("point", place)
            )
            stencils[self._axis[name]] = self.mesh.stencil(name, order, sites, jet.order(name))
        shape = [stencils[axis].size if axis in stencils else 1 for axis in self._axis.values()]
        ordered = dict(sorted(stencils.items(), key=lambda item: item[1].rows / item[1].size))
        return Gather(jet, jet.order(plan.march.coordinate) if plan.march else 0, columns, (-1, *shape), ordered, moves)

    def values(self, point: Point, variables: Values | None = None) -> list[Array]:
        """One array or number per expression. `variables` are those of the enclosing integrals."""
        return self._run(self.form.kernel, self._inputs(point, variables or {}), point)

    def linearise(self, point: Point, variables: Values | None = None) -> LinearisedBlock:
        variables = variables or {}
        coefficients = self._run(
            self.form.partial_kernel, self._inputs(point, variables, self.form.nonlinear_jets), point
        )
        if not self.form.linear and isinstance(point.states[0], np.ndarray):
            # The slope of a root at zero has no value, and an iteration must be able to go on from there.
            coefficients = [
                part if np.isfinite(part).all() else np.where(np.isfinite(part), part, 0.0) for part in coefficients
            ]
        maps: list[Callable[[Sequence[Array]], Array]] = list(self.gathers)
        for index, (term, inner) in enumerate(zip(self.form.terms, self._inner)):
            if term in self.form.pointwise:
                inside, reduce = variables, self._pointwise_slopes(index, point, variables)
            else:
                inside, reduce = self._nonlocal(index, point, variables)
            maps.append(_chain(reduce, inner.linearise(point, inside)))
        return LinearisedBlock(self, dict(zip(self.form.partials, coefficients)), maps)

    def inputs_to_check(self, point: Point, variables: Values | None = None) -> Iterator[tuple[Block, list[Array]]]:
        """This block and those inside it, if something may hide between their nodes, each with the inputs to check."""
        if terms := self.form.nonlinearities:
            read = [self.form.inputs[index] for index in terms.used]
            inputs = self._inputs(
                point, variables or {}, {jet for jet in self.form.jet_variables if jet.symbol in read}
            )
            yield self, [inputs[index] for index in terms.used]
        for index, inner in enumerate(self._inner):
            moving = self.form.plan.march and self.form.plan.march.coordinate in inner.form.coordinates
            if inner.form.may_be_unresolved and (
                inner.mesh is self.mesh or moving
            ):  # projected data are sampled finely
                yield from inner.inputs_to_check(point, self._nonlocal(index, point, variables or {})[0])

    @cached_property
    def screen(self) -> Screen:
        return Screen(self.form.nonlinearities)

    def _run(self, kernel: Kernel, inputs: list[Array], point: Point) -> list[Array]:
        parameters = point.parameters and {
            name: value if callable(value) else value.reshape(self._batch) for name, value in point.parameters.items()
        }
        if isinstance(point.states[0], np.ndarray):
            return kernel(*inputs, parameters=parameters)
        return kernel.on_torch(*inputs, parameters=parameters, like=point.states[0])

    def _coordinates(self, point: Point, variables: Values) -> dict[str, Array]:
        state, march = point.states[0], self.form.plan.march
        found = self._points
        if not isinstance(state, np.ndarray):
            if (key := (state.device, state.dtype)) not in self._tensors:
                self._tensors[key] = {name: like(values, state) for name, values in found.items()}
            found = self._tensors[key]
        return {**found, **variables, **({march.coordinate: point.time.reshape(self._batch)} if march else {})}

    def _inputs(self, point: Point, variables: Values, read: Collection[JetVariable] | None = None) -> list[Array]:
        """With `read`, the other jet variables are not gathered."""
        coordinates = self._coordinates(point, variables) if self.form.coordinates else {}
        inputs = [coordinates[name] for name in self.form.coordinates]
        inputs += [gather(point.states) if read is None or gather.jet in read else 0.0 for gather in self.gathers]
        for index in range(len(self._inner)):
            inputs.append(self._nonlocal_value(index, point, variables))
        return inputs

    def _project(self, finer: Mesh, values: Array) -> Array:
        for name, sites in self.form.sites.items():
            stencil = finer.remember((name, sites), partial(self.mesh.projection, name, sites, finer))
            values = stencil.apply(values, self._axis[name])
        return values

    def _nonlocal_value(self, index: int, point: Point, variables: Values) -> Array:
        if integral := self.form.pointwise.get(self.form.terms[index]):
            points = self._on_host(integral.names, point, variables)
            fields = [on_host(part) for part in self._inner[index].values(point, variables)]
            arguments = fingerprint(points), fingerprint({str(i): part for i, part in enumerate(fields)})
            return like(self._reused(index, arguments, lambda: integral.values(points, fields)), point.states[0])
        key, plan = (index, type(point.states[0])), self.form.plan
        if key in self._constants and not point.parameters:
            return self._constants[key]
        inside, reduce = self._nonlocal(index, point, variables)
        value = reduce(self._inner[index].values(point, inside))
        names = {atom.name for atom in self.form.terms[index].free_symbols}
        if (
            not point.parameters
            and names <= {*plan.grid, *plan.statement.parameters}
            and self.form.terms[index].func != Integral
        ):
            self._constants[key] = value
        return value

    def _pointwise_slopes(self, index: int, point: Point, variables: Values) -> Reduction:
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
        if key not in self._latest or self._latest[key][0] != arguments:
            self._latest[key] = arguments, compute()
        return self._latest[key][1]

    def _nonlocal(self, index: int, point: Point, variables: Values) -> tuple[Values, Reduction]:
        """The variables inside a nonlocal term, and the map from its operands' values to its own."""
        term, inner, state = self.form.terms[index], self._inner[index], point.states[0]
        if term.func != Integral:
            operator: Callable[[Array], Array]
            if term.func == Projected:
                operator = partial(self._project, inner.mesh)
            elif term.func == Difference:
                name = term.args[1].name
                operator = partial(self.mesh.stencil(name, 2, GAUSS, 1).apply, axis=self._axis[name])
            else:
                operator = convolution(self.form.plan, self.mesh, term.args[0], self.form.sites, point.parameters)
            shape = (*inner.shape, *[1] * len(self.form.bound))
            return variables, lambda values: operator(
                broadcast(values[0], (len(values[0]) if getattr(values[0], "ndim", 0) else 1, *shape), state)
            )
        coordinates = self._coordinates(point, variables)
        limits = self.form.limits[index]
        lower, upper = (
            on_host(v) for v in self._run(limits, [coordinates.get(n, 0.0) for n in self.form.places], point)
        )
        variable, along = inner.form.bound[-1]
        if along is None:
            unit, shares = self.mesh.remember("unit rule", lambda: unit_rule(self.mesh))
            width = (upper - lower)[..., None]
            points, weights = lower[..., None] + width * unit, [width * shares]
        else:
            axis, weights = self.mesh.axis(along, 0), []
            points = axis.points
            for rule in self.form.rules[term]:
                given = self._on_host(rule.names, point, variables)
                arguments = fingerprint(given), fingerprint({"lower": lower, "upper": upper})
                weights.append(self._reused(rule, arguments, partial(rule.weights, axis, lower, upper, given)))
        full = np.ones([1] * (2 + len(self._axis)))
        inside = {name: value[..., None] for name, value in variables.items()} | {variable: like(points * full, state)}
        weights = [like(part * full, state) for part in weights]
        return inside, lambda values: sum((value * part).sum(-1) for value, part in zip(values, weights))


def unit_rule(mesh: Mesh) -> tuple[Array, Array]:
    """Points and weights on [0, 1] for a variable that is no coordinate. They get finer as the mesh does."""
    panels = 4 + sum(mesh.axis(name, 0).size for name in mesh.edges) // mesh.degree
    return composite_gauss(np.linspace(0, 1, panels + 1), mesh.degree + _EXTRA_POINTS)


def _chain(reduce: Reduction, inner: LinearisedBlock) -> Callable[[Sequence[Array]], Array]:
    return lambda changes: reduce(inner.apply(changes))


@dataclass(frozen=True)
class LinearisedBlock:
    """A block's derivative: each expression changes by its `coefficients` times the `maps` of the state's change."""

    block: Block
    coefficients: Mapping[tuple[int, int], Array]
    maps: Sequence[Callable[[Sequence[Array]], Array]]

    def apply(self, changes: Sequence[Array]) -> list[Array]:
        results: list[Array] = [0.0] * len(self.block.form.expressions)
        for unknown, linear in enumerate(self.maps):
            if uses := [(row, value) for (row, column), value in self.coefficients.items() if column == unknown]:
                change = linear(changes)
                for row, coefficient in uses:
                    results[row] = results[row] + coefficient * change
        return results

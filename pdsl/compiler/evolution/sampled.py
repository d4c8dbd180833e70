"""An expression of the fields on a slice of the quadrature grid, with its derivatives by the weights.

Each field is known + factor * network, where `known` and `factor` are formulas that build in its boundary values. A jet
variable is the symbol of a field or of one of its derivatives. `space.reading` compiles one on a slice; it has nothing
to do with measurements. By the product rule, a reading's `terms` are triples: a derivative of the factor, the order of
a derivative of the network, and that derivative's outputs. A slice, or place, is the whole grid or a face of it. A
moment is a `StateBatch`, and a rate is a derivative in time. The gain multiplies the force in the scalar auxiliary
variable (SAV) method.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
import sympy
from sympy import Expr
from torch import Tensor

from pdsl.compiler.evolution.space import FieldDerivative, GridSlice, NetworkOutputs, NetworkSpace
from pdsl.compiler.integrals import local_jet_variables
from pdsl.fields.tensor_product import TensorProductNetwork
from pdsl.kernel.evaluator import Kernel
from pdsl.language.calculus import bound_coordinates
from pdsl.language.statement import TIME
from pdsl.language.symbols import Convolve, JetVariable, nonlocal_terms, partial, symbol
from pdsl.numerics import kronecker
from pdsl.numerics.kronecker import Factors

GAIN = symbol("gain#")  # the factor of the force in the SAV method: a number for each of a batch

_partial = lru_cache(maxsize=1024)(partial)


@dataclass(frozen=True)
class StateBatch:
    """The weights at several times.

    `rate` gives a field derivative's change in time; without it the weights stand still.
    """

    times: Tensor
    weights: Tensor
    rate: Callable[[FieldDerivative], Tensor] | None = None
    gain: Tensor | None = None


@dataclass(frozen=True)
class JacobianBlock:
    """`diag(coefficients) @ factors` is a part of a Jacobian by some weights, or by their rates.

    The matrix is the Kronecker product of `factors`, from the weights in `columns` to the points. `jet` is the
    derivative of the network that it stands for. It is `local` unless it comes from a convolution.
    """

    jet: JetVariable
    columns: slice
    coefficients: Tensor
    factors: Factors
    local: bool = True

    def times(self, scale: Tensor | float) -> "JacobianBlock":
        return replace(self, coefficients=self.coefficients * scale)


class SampledExpression:
    """An expression that is evaluated at the points of `place`.

    Each enclosing integral adds an axis to the values. `bound` maps its variable to the axis that it runs along.
    """

    def __init__(
        self, space: NetworkSpace, expression: Expr, place: GridSlice, bound: Mapping[str, int] | None = None
    ) -> None:
        """Compiles the expression, with a reading for each jet variable and an evaluator for each nonlocal term.

        `space` has the networks with their quadrature grid. `shape` counts the slice's points along each axis.
        """
        self.space = space
        self.place = place
        self._bound = bound or {}
        self.shape = [len(points) for points in space.points(place)]
        self._expression = expression = sympy.S(expression)
        self._jet_variables = local_jet_variables(expression)
        self._terms = nonlocal_terms(expression)
        self._readings = [space.reading(jet, place) for jet in self._jet_variables]
        self._inner = [self._nonlocal(term) for term in self._terms]
        self._padding = (..., *[None] * len(self._bound))
        self._coordinates = [part[self._padding] for part in space.coordinates(place)]
        for depth, axis in enumerate(self._bound.values()):
            trailing = [1] * (len(self._bound) - depth - 1)
            self._coordinates.append(space.tensor(space.rules[axis].points).view(-1, *trailing))
        names = map(symbol, (TIME, *space.form.axes, *self._bound))
        self._inputs = [GAIN, *names, *(jet.symbol for jet in self._jet_variables), *self._terms]
        self._kernel = Kernel(space.form.statement, [expression], self._inputs)

    def values(self, moment: StateBatch) -> Tensor:
        """The expression at the points, with a first axis for the batch."""
        arguments = self._arguments(moment)
        return self._kernel.on_torch(*arguments)[0] + 0 * arguments[1]

    def partials(self, moment: StateBatch) -> dict[JetVariable, Tensor]:
        """The expression's derivative by each jet variable that is under no integral, for a batch of one."""
        return dict(zip(self._jet_variables, self._slopes(moment)))

    def parts(self, moment: StateBatch, of_rates: bool = False) -> Iterator[JacobianBlock]:
        """Yields blocks whose sum is the Jacobian by the weights and by their rates, for a batch of one.

        It leaves out integrals, and convolutions of anything but a plain tensor-product network, which only slows
        Newton's iteration. With `of_rates` it yields the blocks for the rates alone.
        """
        slopes = self._slopes(moment)
        weights = moment.weights[0]
        # The product rule spreads each jet variable over the network's derivatives. Gather the coefficients of each.
        merged: dict[tuple[JetVariable, NetworkOutputs], Tensor] = {}
        for jet, slope in zip(self._jet_variables, slopes):
            if of_rates and not jet.order(TIME):
                continue
            for factor, order, _ in self.space.reading(_at_rest(jet), self.place).terms:
                names = tuple(sorted(name for name, count in zip(self.space.form.axes, order) for _ in range(count)))
                outputs = self.space.reading(replace(jet, derivative=names), self.place).terms[0][2]
                key = replace(jet, derivative=names + (TIME,) * jet.order(TIME)), outputs
                merged[key] = merged.get(key, 0.0) + slope * factor
        for (jet, outputs), coefficients in merged.items():
            columns = self.space.columns[jet.field]
            yield JacobianBlock(jet, columns, coefficients, outputs.jacobian(weights[columns], self.shape))
        for term, slope in zip(() if of_rates else self._terms, slopes[len(self._jet_variables) :]):
            if term.func == Convolve and term.args[1].is_Symbol and (operand := JetVariable.of(term.args[1])):
                yield from self._convolved(term.args[0], operand, slope, weights)

    def _convolved(self, kernel: Expr, jet: JetVariable, slope: Tensor, weights: Tensor) -> Iterator[JacobianBlock]:
        """Yields the blocks of the Jacobian by the weights of `slope` times the convolution of `kernel` with `jet`.

        `slope` is the expression's derivative by that convolution. There is a block for each separable term of the
        kernel, and none unless the network is a tensor product and the factor of the reading's first term is one
        number. If the ansatz's factor is constant its derivatives vanish, so that first term is the only one.
        """
        reading = self.space.reading(jet)
        factor, _, outputs = reading.terms[0]
        if factor.numel() == 1 and isinstance(self.space.networks[jet.field], TensorProductNetwork):
            inner = outputs.jacobian(weights, [len(rule.points) for rule in self.space.rules])
            for matrices in self.space.convolution(kernel, self.place):
                yield JacobianBlock(
                    jet, reading.columns, slope * factor, [a @ b for a, b in zip(matrices, inner)], local=False
                )

    @cached_property
    def _slope_kernel(self) -> Kernel:
        """The compiled function that gives what `_slopes` returns."""
        read = [*(jet.symbol for jet in self._jet_variables), *self._terms]
        return Kernel(self.space.form.statement, [_partial(self._expression, item) for item in read], self._inputs)

    def _slopes(self, moment: StateBatch) -> list[Tensor]:
        """The expression's derivatives by its jet variables, and then by its integrals and convolutions."""
        zeros = moment.weights.new_zeros(1, *self.shape)
        return [slope + zeros for slope in self._slope_kernel.on_torch(*self._arguments(moment))]

    def _arguments(self, moment: StateBatch) -> list[Tensor]:
        """The values of the kernels' inputs: the gain, the coordinates, the jet variables and the nonlocal terms."""
        times = moment.times.view(-1, *[1] * (len(self.shape) + len(self._bound)))
        arguments = [times if moment.gain is None else moment.gain.view_as(times), times, *self._coordinates]
        for jet, reading in zip(self._jet_variables, self._readings):
            if jet.order(TIME) and moment.rate:
                values = moment.rate(self.space.reading(_at_rest(jet), self.place))
            else:
                values = reading.values(moment.times, moment.weights)[self._padding]
            for name, variable in jet.at:
                if isinstance(variable, str):
                    axis = 1 + len(self.shape) + list(self._bound).index(variable)
                    values = values.transpose(1 + self.space.form.axes.index(name), axis)
            arguments.append(values)
        return arguments + [inner(moment) for inner in self._inner]

    def _nonlocal(self, term: Expr) -> Callable[[StateBatch], Tensor]:
        """A function that evaluates one integral or convolution in a batch of states."""
        space = self.space
        if term.func == Convolve:
            operand = SampledExpression(space, term.args[1], (None,) * len(self.place))
            products = space.convolution(term.args[0], self.place)

            def convolved(moment: StateBatch) -> Tensor:
                values = operand.values(moment).expand(-1, *operand.shape)
                return sum((kronecker.times(matrices, values) for matrices in products), values.new_zeros(()))

            return convolved
        integrand, variable, *limits = term.args
        along = min(bound_coordinates(term))
        axis = space.form.axes.index(along)
        inner = SampledExpression(space, integrand, self.place, {**self._bound, variable.name: axis})
        ends = [SampledExpression(space, limit, self.place, self._bound) for limit in limits]

        def integrated(moment: StateBatch) -> Tensor:
            lower, upper = (space.rules[axis].up_to(np.asarray(end.values(moment).cpu())) for end in ends)
            return (inner.values(moment) * space.tensor(upper - lower)).sum(-1)

        return integrated


def _at_rest(jet: JetVariable) -> JetVariable:
    """The jet variable without its derivatives in time."""
    return replace(jet, derivative=tuple(name for name in jet.derivative if name != TIME))

"""The built-in calls whose arguments are more than numbers: `if`, derivatives, tensor algebra and integrals.

Each takes the call's node of the syntax tree, whose `parts` are the arguments, and `operands`, which reads those as
scalars, tensors or inequalities. A `Quantity` is a scalar expression or a `Tensor` of them. A jet variable is the
symbol for a field or one of its derivatives, such as u or u_xx. A part of the domain is a named subdomain, and on
its boundary an `outer` jet variable is taken just outside it. `operands.uses` records how the line meets each
coordinate, which tells where a condition holds; what is read `apart` is left out of it.
"""

from collections.abc import Callable
from dataclasses import replace

import sympy
from sympy import Expr, S

from pdsl.language import limits, tensors
from pdsl.language.alignment import aligned
from pdsl.language.arithmetic import power
from pdsl.language.bounds import infinite_sign
from pdsl.language.calculus import bound_coordinates, dependence
from pdsl.language.complex_parts import UNSOLVED_PARTS, Parts
from pdsl.language.delta import delta
from pdsl.language.errors import ProblemError
from pdsl.language.frame import TURNING_INTEGRAL
from pdsl.language.operands import Operands, arguments
from pdsl.language.surfaces import check_surface_name, refuse_jumps, refuse_normals, refuse_two_sided_normals
from pdsl.language.symbols import Floor, If, Integral, jet_variables, nonlocal_terms, symbol
from pdsl.language.syntax import Node
from pdsl.language.tensors import Index, Quantity, Tensor, componentwise, rank_of

Operator = Callable[[Operands, Node], Quantity]


def _if(operands: Operands, call: Node) -> Quantity:
    """`if(inequality, a, b)`, by components."""
    test, yes, no = arguments(call, 3)
    truth = operands.truth(test)
    branches = operands.scope.frame.alike([operands.quantity(yes), operands.quantity(no)], "be the two sides of an if")
    coordinates = operands.scope.names.coordinates
    return componentwise(lambda above, below: aligned(truth.choose(above, below), coordinates), *branches)


def _diff(operands: Operands, call: Node) -> Quantity:
    """`diff(expr, x)` or `diff(expr, x, order)`."""
    if len(call.parts) not in (2, 3):
        raise ProblemError("write diff(expr, x), or diff(expr, x, 2) for a higher order.")
    operand, variable, *rest = call.parts
    coordinates = operands.scope.names.coordinates
    if variable.kind != "name" or "".join(variable.words) not in coordinates:
        raise operands.fault(f"diff needs one of the coordinates here: {', '.join(coordinates)}.", variable)
    order = operands.scope.value(operands.scalar(rest[0])) if rest else 1
    if order not in range(1, limits.DERIVATIVE_ORDER + 1):
        message = f"the order must be a whole number from 1 to the limit of {limits.DERIVATIVE_ORDER}."
        raise operands.fault(message, rest[0])
    result = operands.quantity(operand)
    for _ in range(int(order or 0)):
        result = operands.scope.vectors.derivative(result, variable.words[0])
    return result


def _grad(operands: Operands, call: Node) -> Tensor:
    return operands.scope.vectors.gradient(operands.quantity(*arguments(call, 1)))


def _div(operands: Operands, call: Node) -> Quantity:
    (operand,) = arguments(call, 1)
    return operands.scope.vectors.divergence(operands.tensor(operand))


def _laplace(operands: Operands, call: Node) -> Quantity:
    return operands.scope.vectors.divergence(_grad(operands, call))


def _curl(operands: Operands, call: Node) -> Quantity:
    return operands.scope.vectors.curl(operands.quantity(*arguments(call, 1)))


def _dn(operands: Operands, call: Node) -> Quantity:
    """Returns `dn(expr)`, the derivative along the outward normal."""
    return tensors.dot(_grad(operands, call), operands.scope.frame.normal())


def _of_a_matrix(function: Callable[[Tensor], Quantity]) -> Operator:
    """The operator that applies a function to its one argument, a tensor of two indices."""
    return lambda operands, call: function(operands.tensor(arguments(call, 1)[0], rank=2))


def _of_two_tensors(function: Callable[[Tensor, Tensor], Quantity]) -> Operator:
    """The operator that applies a function to its two arguments, each a vector or a tensor."""
    return lambda operands, call: function(*map(operands.tensor, arguments(call, 2)))


def _inner(operands: Operands, call: Node) -> Expr:
    """Returns `inner(a, b)`, the sum of the products of corresponding components."""
    pair = [operands.quantity(part) for part in arguments(call, 2)]
    return tensors.inner(*operands.scope.frame.alike(pair, "be contracted by inner"))


def _norm(operands: Operands, call: Node) -> Expr:
    """The root of the sum of the squared components."""
    quantity = operands.quantity(*arguments(call, 1))
    splitter = operands.scope.splitter
    if (number := operands.scope.frame.reshaped(quantity, 0)) is not None:
        return splitter.split(number).magnitude()
    parts = [part for entry in tensors.entries_of(quantity).values() for part in splitter.split(entry)]
    return power(sympy.Add(*(part * part for part in parts)), S.Half)


def _of_parts(function: Callable[[Parts], Expr]) -> Operator:
    """The operator that applies a function to the real and imaginary parts of each component of its argument."""

    def operator(operands: Operands, call: Node) -> Quantity:
        """Returns the function's value. An eigenvalue that is yet to be found gets parts that no line may hold."""
        scope = operands.scope
        name = None if "mode" in scope.source else scope.names.eigenvalue
        unsolved = {symbol(name): Parts(*UNSOLVED_PARTS).whole()} if name else {}
        if unsolved:
            scope.splitter.imaginary_unit()

        def of(entry: Expr) -> Expr:
            value = scope.calculus.expand(entry).xreplace(unsolved) if entry.has(*unsolved) else entry
            return function(scope.splitter.split(value))

        return componentwise(of, operands.quantity(*arguments(call, 1)))

    return operator


def _cross(operands: Operands, call: Node) -> Quantity:
    """Returns the cross product. In a plane, a number stands for a vector that is normal to it."""
    frame = operands.scope.frame
    if frame.size not in (2, 3):
        raise ProblemError("cross needs two or three coordinates of space.")
    left, right = map(operands.quantity, arguments(call, 2))

    def turned(vector: Quantity, factor: Expr) -> Tensor:
        """A quarter turn of a vector in the plane, times a number."""
        return Tensor(2, 1, {(0,): -factor * vector[1], (1,): factor * vector[0]})

    ranks = (rank_of(left), rank_of(right))
    if ranks == (1, 1):
        result = tensors.axial(frame.size, lambda j, k: left[j] * right[k])
    elif frame.size == 2 and ranks == (0, 1):
        result = turned(right, left)
    elif frame.size == 2 and ranks == (1, 0):
        result = tensors.scaled(turned(left, right), S.NegativeOne)
    else:
        raise ProblemError("cross takes two vectors.")
    return tensors.scaled(result, sympy.Integer(frame.orientation))


def _jump(operands: Operands, call: Node) -> Quantity:
    """The value just outside a part, less that just inside."""
    scope = operands.scope

    def across(written: Expr) -> Expr:
        """Returns the jump of one scalar component: the expression in the outer fields, less that in the inner."""
        inside = scope.calculus.expand(written)
        levels = [switch.args[0] for switch in inside.atoms(If, Floor) if not jet_variables(switch.args[0])]
        if any(dependence(level, scope.names.space, scope.names.fields) for level in levels):
            raise ProblemError(
                "jump takes fields, and no coefficient that may itself jump, as in jump(T) = R*k*dn(T). "
                "The flux is continuous without a line that says so. A source on the surface is a term of the "
                "equation, as in q*delta(sqrt(x^2 + y^2) - a)."
            )
        variables = jet_variables(inside)
        if nonlocal_terms(inside) or any(jet.outer for jet in variables):
            raise ProblemError("jump cannot be taken of an integral, or of another jump.")
        return inside.xreplace({jet.symbol: replace(jet, outer=True).symbol for jet in variables}) - inside

    return componentwise(across, operands.quantity(*arguments(call, 1)))


def _integral(operands: Operands, call: Node) -> Quantity:
    """`integral(expr, x, a, b)` or, with one argument, an integral over space."""
    if len(call.parts) == 1:
        return _integral_over_space(operands, call.parts[0])
    if len(call.parts) != 4:
        raise ProblemError(
            f"integral takes 4 arguments, as in integral(u, x, 0, 1), or one for all of space, not {len(call.parts)}."
        )
    integrand, variable, *ends = call.parts
    scope = operands.scope
    name = "".join(variable.words)
    kind = scope.names.kinds.get(name)
    if variable.kind != "name" or "'" in name or kind not in (None, "coordinate"):
        raise operands.fault("the variable of an integral is a coordinate, or a name that is not in use.", variable)
    with operands.apart(frozenset() if kind else frozenset([name])) as uses:
        body = operands.scalar(integrand)
    operands.uses |= {use for use in uses if use[0] != name or isinstance(use[1], float)}
    signs = [infinite_sign(scope.names, end) for end in ends]
    bounds = [sympy.Float(sign * scope.extent()) if sign else operands.scalar(end) for sign, end in zip(signs, ends)]
    integral = scope.calculus.integral(body, name, *bounds)
    constant_bounds = [scope.value(scope.calculus.expand(bound)) for bound in bounds]
    if any(signs) and name not in scope.infinite and scope.infinite.keys().isdisjoint(_bound_in(integral)):
        raise ProblemError("an integral can run to inf only along a coordinate whose interval does.")
    for coordinate in _bound_in(integral):
        for sign, value in zip(signs, constant_bounds):
            if value is not None and not (sign and value in scope.interval(coordinate)):
                scope.place(coordinate, value)  # refuses a limit outside the domain
    return integral


def _bound_in(integral: Expr) -> list[str]:
    """The coordinates of fields that it runs over. By parts, or of zero, it is more or less than one integral."""
    terms = [term for term in nonlocal_terms(integral) if term.func == Integral]
    return sorted({coordinate for term in terms for coordinate in bound_coordinates(term)})


def _integral_over_space(operands: Operands, argument: Node) -> Quantity:
    """`integral(expr [on NAME] [where inequality])`.

    `nearness().shifted` moves each comparison by a tiny distance, so that a face which lies on it is taken in by <= and
    left out by <. The normal has a meaning only on a surface, and a jump only on a part's boundary.
    """
    scope = operands.scope
    frame = scope.frame
    if not frame.space:
        raise ProblemError("this integrates over space, and the problem has none. Write integral(expr, t, a, b).")
    integrand, *restrictions = argument.parts if argument.kind == "restricted" else [argument]
    surface = argument.words[0] if argument.kind == "restricted" and argument.words else None
    with operands.apart() as uses:
        body = operands.quantity(integrand)
        where = operands.restriction(restrictions[0]) if restrictions else S.One
    operands.uses |= {use for use in uses if use[0] not in frame.space}
    refuse_normals(where, frame.space)
    is_interface = surface is not None and check_surface_name(scope, surface)
    if surface:
        where = scope.nearness().shifted(where)

    def entry(index: Index) -> Expr:
        """Returns the integral of one component, or a marker if its direction turns with the angle."""
        component = tensors.entries_of(body)[index]
        if frame.angles and set(frame.label(index)) - {"z"}:
            return TURNING_INTEGRAL
        if not surface:
            refuse_normals(component, frame.space)
        else:
            refuse_two_sided_normals(scope, surface, component)
        if not is_interface:
            refuse_jumps(component)
        return scope.calculus.space_integral(component, where, surface)

    return tensors.assemble(frame.size, rank_of(body), entry)


def _convolve(operands: Operands, call: Node) -> Expr:
    """Returns `convolve(kernel, expr)`, the convolution over space. The kernel's coordinates are the displacement."""
    kernel, operand = arguments(call, 2)
    with operands.apart():
        weight = operands.scalar(kernel)
    return operands.scope.calculus.convolution(weight, operands.scalar(operand))


OPERATORS: dict[str, Operator] = {
    "if": _if,
    "diff": _diff,
    "grad": _grad,
    "div": _div,
    "laplace": _laplace,
    "curl": _curl,
    "dn": _dn,
    "dot": _of_two_tensors(tensors.dot),
    "outer": _of_two_tensors(tensors.outer),
    "inner": _inner,
    "cross": _cross,
    "norm": _norm,
    "sym": _of_a_matrix(tensors.symmetric_part),
    "transpose": _of_a_matrix(tensors.transpose),
    "trace": _of_a_matrix(tensors.trace),
    "det": _of_a_matrix(tensors.determinant),
    "inv": _of_a_matrix(tensors.inverse),
    "jump": _jump,
    "integral": _integral,
    "convolve": _convolve,
    "delta": delta,
    "δ": delta,
    "re": _of_parts(lambda z: z.re),
    "im": _of_parts(lambda z: z.im),
    "conj": _of_parts(lambda z: Parts(z.re, -z.im).whole()),
    "arg": _of_parts(Parts.phase),
}

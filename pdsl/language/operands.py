"""Reads the nodes of a syntax tree as the kind of value that their place calls for.

A `Node` of the syntax tree has a `kind`, its tokens as `words`, its children as `parts`, and its `span` in the text.
A `Quantity` is a scalar expression or a `Tensor` of them. A `Truth` is a tree of comparisons. The `scope` holds the
problem's declared names and works out their values. Its `frame` fits values to the shapes of vectors and tensors.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

from sympy import Expr

from pdsl.language.environment import Environment, Use, Value
from pdsl.language.errors import ProblemError, blaming
from pdsl.language.logic import Truth
from pdsl.language.symbols import jet_variables
from pdsl.language.syntax import Node
from pdsl.language.tensors import Quantity, Tensor, rank_of, shape_name
from pdsl.language.text import origin_of


class Operands(ABC):
    """The part of `Lowering` that built-in calls need. Its errors underline the node at fault.

    `bound` names the variables of enclosing integrals that are not coordinates. `uses` collects how the text meets
    each coordinate, which tells where a condition holds.
    """

    def __init__(self, scope: Environment, text: str, bound: frozenset[str] = frozenset()) -> None:
        """Starts on one text, with no uses of coordinates recorded yet."""
        self.scope = scope
        self.text = text
        self.bound = bound
        self.uses: set[Use] = set()

    @abstractmethod
    def value(self, node: Node) -> Value:
        """The meaning of a node, of whatever kind."""

    def fault(self, message: str, node: Node) -> ProblemError:
        """The error that underlines this node in the text."""
        return ProblemError(message, origin_of(self.text), node.span)

    def quantity(self, node: Node) -> Quantity:
        """A number, a vector or a tensor."""
        if isinstance(value := self.value(node), Truth):
            raise self.fault("a comparison is not a number. Write if(comparison, 1, 0).", node)
        return value

    def scalar(self, node: Node) -> Expr:
        return self.as_scalar(self.quantity(node), node)

    def real(self, node: Node, what: str) -> Expr:
        """A number that must be real. `what` names it in the error."""
        with blaming(origin_of(self.text), node.span):
            return self.scope.splitter.real(self.scalar(node), what)

    def as_scalar(self, quantity: Quantity, node: Node) -> Expr:
        """The value of a node, which must serve as a number."""
        if (number := self.scope.frame.reshaped(quantity, 0)) is None:
            index = ", ".join(self.scope.frame.space[:1] * rank_of(quantity))
            raise self.fault(
                f"this is {shape_name(rank_of(quantity))}, but a number is needed here. "
                f"Use div, dot or norm, or name a component with [{index}].",
                node,
            )
        return number

    def tensor(self, node: Node, rank: int | None = None) -> Tensor:
        """A tensor of this rank. With none given, it is a vector or any tensor."""
        quantity = self.quantity(node)
        wanted = rank or max(1, rank_of(quantity))
        if not isinstance(tensor := self.scope.frame.reshaped(quantity, wanted), Tensor):
            example = "grad(u) or [u, v]" if wanted == 1 else "grad(U) or [[a, b], [c, d]]"
            raise self.fault(f"{shape_name(wanted)} is needed here, such as {example}.", node)
        return tensor

    def truth(self, node: Node) -> Truth:
        """The node as an inequality. Raises ProblemError if it is none."""
        if not isinstance(value := self.value(node), Truth):
            raise self.fault("an inequality is needed here, such as x < 0.5.", node)
        return value

    def restriction(self, node: Node) -> Expr:
        """The inequality after a `where`, as nested `If`s of 1 and 0.

        `note_placing` records any fitted unknowns in it, since they move the place where the condition holds.
        """
        where = self.scope.checked(self.scope.calculus.expand(self.truth(node).indicator()))
        self.scope.note_placing(where)
        if jet_variables(where):
            raise self.fault("'where' cannot depend on a field. Use if(...) in the expression before it.", node)
        return where

    @contextmanager
    def apart(self, bound: frozenset[str] = frozenset()) -> Iterator[set[Use]]:
        """Collects the uses of coordinates in what is read meanwhile, which are then not counted as the line's."""
        outer_uses = self.uses
        outer_bound = self.bound
        self.uses = set()
        self.bound = outer_bound | bound
        try:
            yield self.uses
        finally:
            self.uses = outer_uses
            self.bound = outer_bound


def arguments(call: Node, count: int | None) -> tuple[Node, ...]:
    """The arguments of a call, which must number `count`, or two or more if that is None."""
    if len(call.parts) != count and (count is not None or len(call.parts) < 2):
        wanted = {None: "two or more arguments", 1: "one argument"}.get(count, f"{count} arguments")
        raise ProblemError(f"{call.words[0]} takes {wanted}, not {len(call.parts)}.")
    return call.parts

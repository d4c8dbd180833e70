"""The grammar: text to a tree that knows each part's place in the line. Nothing is executed.

Tidied text is on one line, and has its typographic signs replaced by plain ones. A span is a range of characters in
the line, which an error underlines.
"""

from __future__ import annotations

import re
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from pdsl.language import limits
from pdsl.language.errors import ProblemError
from pdsl.language.text import Text, origin_of

if TYPE_CHECKING:
    from lark import Lark, Token

NAME = r"[^\W\d_]\w*"
KEYWORDS = ("on", "where", "and", "or", "not")
_WHERE_UNITS_GO = "Only the number of a parameter or a bound carries one, in a problem that has the key 'units'."
EVENT_FORM = "an event gives a field its new value and says when, as in: v = -0.8*v when y < 0"
_NEXT_ASSIGNMENT = re.compile(rf"(?:[,;]| and)(?= ?{NAME}'*(?:\([^()]*\))? ?=)")
# Advice on the words by which people add a clause to a line.
_CLAUSES = {
    "when": "A jump of the state belongs under 'events'. A condition is narrowed by 'where', as in 'where t <= 0'.",
    "for": "A condition is narrowed by 'where', as in 'u = 1 where t <= 0'.",
    "if": "Write if(x > 0, a, b) in an expression, 'where' after a condition, and 'when' after an event.",
    "at": "Give the place as an argument, as in u(0, t) = 1. An event says 'when t > 5'.",
    "in": "Write an interval as an inequality, as in 'where -1 <= t <= 0'.",
    "as": "Give the limit as an argument, as in u(inf) = 1.",
}

_GRAMMAR = rf"""
line: any [EQUALS any] [_ON NAME] [_WHERE any]
?any: all (_OR all)*
?all: negation (_AND negation)*
?negation: NOT negation | comparison
?comparison: sum (COMPARE sum)*
?sum: product (SIGN product)*
?product: signed (TIMES signed)*
?signed: SIGN signed | power
?power: indexed (_POWER signed)?
?indexed: atom
    | indexed OPEN_VECTOR _items CLOSE_VECTOR -> component
    | indexed OPEN_VECTOR _items CLOSE_VECTOR OPEN _items CLOSE -> called_component
?atom: NUMBER -> number
    | NAME [PRIMES] -> name
    | NAME [PRIMES] OPEN _arguments CLOSE -> call
    | OPEN any CLOSE -> group
    | OPEN_VECTOR _items CLOSE_VECTOR -> vector
_items: any ("," any)*
_arguments: argument ("," argument)*
?argument: any
    | any _ON NAME [_WHERE any] -> restricted
    | any _WHERE any -> restricted
EQUALS: "="
_ON: "on"
_WHERE: "where"
_OR: "or"
_AND: "and"
NOT: "not"
COMPARE: /[<>]=?/
SIGN: /[-+]/
TIMES: /[*\/]/
_POWER.2: /\^|\*\*/
PRIMES: /'+/
OPEN: "("
CLOSE: ")"
OPEN_VECTOR: "["
CLOSE_VECTOR: "]"
NAME: /{NAME}/
NUMBER: /([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?(j(?!\w))?/
%ignore " "
"""


class Node(NamedTuple):
    """`kind` is a rule of the grammar. `words` are its name and primes, its digits, or its operators.

    A 'component' has its operand and then its indices as `parts`. A 'restricted' argument has its surface's name, if
    any, in `words`, and as `parts` its expression and any inequality.
    """

    kind: str
    words: tuple[str, ...]
    parts: tuple[Node, ...]
    span: tuple[int, int]


class Line(NamedTuple):
    """`left [= right] [on name] [where condition]`."""

    left: Node
    right: Node | None
    on: Node | None
    where: Node | None


def parse_line(text: str) -> Line:
    """Parses tidied text."""
    from lark import UnexpectedInput

    if len(text) > limits.LINE_CHARACTERS:
        raise ProblemError(f"this is longer than the limit of {limits.LINE_CHARACTERS} characters.", origin_of(text))
    try:
        return _parse(str(text))
    except ProblemError as error:
        raise ProblemError(error.reason, origin_of(text)) from None
    except UnexpectedInput as error:
        message, span = _explain(text, getattr(error, "token", None), error.pos_in_stream or 0)
        raise ProblemError(message, origin_of(text), span) from None


def parse_value(text: str) -> Node:
    """Parses tidied text that must be a lone expression or inequality."""
    line = parse_line(text)
    if extra := line.right or line.on or line.where:
        raise ProblemError("expected an expression, with no '=', 'on' or 'where'.", origin_of(text), extra.span)
    return line.left


def pieces_of_event(text: str) -> list[Line]:
    """Parses each assignment of an event, and last what follows its `when`. Commas or 'and' separate assignments.

    Each piece is parsed with blanks in place of what precedes it, so that its spans are those in the whole text.
    """
    origin = origin_of(text)
    if not (when := re.search(r"(?<=\S) when\b", text)):
        raise ProblemError(f"{EVENT_FORM}. Join several by 'and': v = 0 and w = w + 1 when v > 1", origin)
    if arrow := re.search(r"[-+*/:]=|->|<-(?=.* when)|→|←", text[: when.end()]):
        raise ProblemError(f"{EVENT_FORM}. Write it with a plain '='.", origin, arrow.span())
    text = text.replace("==", "= ")
    joints = [*_NEXT_ASSIGNMENT.finditer(text, 0, when.start()), when]
    edges = [0, *(edge for joint in joints for edge in joint.span()), len(text)]
    pieces = [" " * start + text[start:end] for start, end in zip(edges[::2], edges[1::2])]
    lines = [parse_line(Text(piece, origin.file, origin.line)) for piece in pieces]
    for clause in filter(None, (line.on or line.where for line in lines)):
        raise ProblemError("an event takes no 'on' or 'where'. Use if(...) in its value.", origin, clause.span)
    return lines


@lru_cache(maxsize=1024)
def _parse(text: str) -> Line:
    line: Any = _parser().parse(text)
    return line


@cache
def _parser() -> Lark:
    from lark import Lark

    return Lark(_GRAMMAR, start="line", parser="lalr", lexer="basic", tree_class=_node)


def _node(rule: str, children: list[Any]) -> Node | Line:
    """Builds the tree as lark reduces each rule.

    A rule whose name starts with an underscore is spliced into its parent. Brackets are left out of `words`.
    """
    if rule == "line":
        left, _, right, on, where = children
        return Line(left, right, on and Node("name", (str(on),), (), (on.start_pos, on.end_pos)), where)
    if rule.startswith("_"):
        return _Inlined(children)  # type: ignore[return-value]
    if rule == "called_component":
        return _called_component(children)
    children = [child for child in children if child is not None]
    first = children[0]
    last = children[-1]
    start = first.span[0] if isinstance(first, Node) else first.start_pos
    end = last.span[1] if isinstance(last, Node) else last.end_pos
    words = tuple(str(child) for child in children if not isinstance(child, Node) and child not in "()[]")
    return Node(str(rule), words, tuple(child for child in children if isinstance(child, Node)), (start, end))


def _called_component(children: list[Any]) -> Node:
    """Reads `S[x, y](0, y)` as `S(0, y)[x, y]`."""
    end = children.index("]")
    operand = children[0]
    if operand.kind != "name":
        raise ProblemError("only a component of a name takes arguments, as in S[x, y](0, y). A product needs its '*'.")
    span = (operand.span[0], children[-1].end_pos)
    parts = tuple(child for child in children[end:] if isinstance(child, Node))
    call = Node("call", operand.words, parts, span)
    return Node("component", (), (call, *children[2:end]), span)


class _Inlined(NamedTuple):
    """What lark expects of a rule whose children it splices into their parent."""

    children: list[Any]


def _explain(text: str, token: Token | None, start: int) -> tuple[str, tuple[int, int]]:
    """The message for a token that cannot stand where it does, or for a stray character, and the span to underline."""
    if token is None:
        hints = {"_": " A name starts with a letter.", "%": " Write mod(a, b), or a fraction.", "|": " Write abs(x)."}
        hints |= {"∂": " Write a derivative as u_t or u_xx.", "∇": " Write grad(u), div(q) or laplace(u)."}
        hints |= {"√": " Write sqrt(x).", "∫": " Write integral(expr, x, a, b).", "°": f" {_WHERE_UNITS_GO}"}
        hints |= {"±": " Write a line for each end, or 'on boundary'.", "→": f" {_CLAUSES['as']}"}
        return f"{text[start]!r} has no meaning here.{hints.get(text[start], '')}", (start, start + 1)
    if token.type == "$END":
        unclosed = text.count("(") > text.count(")")
        return "a ')' is missing." if unclosed else "the expression is incomplete.", (len(text), len(text) + 1)
    span = (start, start + len(token))
    before = text[:start].rstrip()
    previous = re.search(r"[\w.']{1,40}$|\)$", before[-40:])
    if token.type in ("NAME", "NUMBER", "OPEN") and previous and previous[0] not in KEYWORDS:
        if token.type == "NUMBER" and previous[0][0].isdigit():
            return "two numbers follow each other. Write a number without gaps, and a product with its '*'.", span
        if token in ("i", "I", "j", "J") and previous[0][0].isdigit():
            return f"an operator is missing before '{token}'. An imaginary number is written {previous[0]}j.", span
        if token in _CLAUSES:
            return f"'{token}' cannot stand here. {_CLAUSES[token]}", span
        unit = f". If {token} is a unit: {_WHERE_UNITS_GO}" if re.search(r"(^|= )[-+0-9.eE]+ $", text[:start]) else ""
        return f"an operator is missing before '{token}'. A product needs its '*': {previous[0]}*{token}{unit}", span
    if token == ">" and before.endswith("-"):
        return f"'->' has no meaning here. {_CLAUSES['as']}", span
    if token.type == "OPEN_VECTOR" and before.endswith(" on"):
        return f"'on' takes the name of a boundary. {_CLAUSES['in']}", span
    if token.type == "COMMA" and re.match(r", ?[-\w.]+ ?[<>]", text[start:]):
        return f"this comma is outside a function's brackets. {_CLAUSES['for']}", span
    if token.type == "EQUALS":
        if re.search(r"\b(where|if)\b", before):
            hint = "To name a face, write 'where x <= 0', or fix its coordinate, as in u(0, t)."
            return f"only <, <=, > and >= can compare. {hint}", span
        return "a line holds one '='. Start each further line with '- '.", span
    if token.type == "COMMA":
        return "this comma is outside a function's brackets. Write decimals with a point, and one item a line.", span
    if token.type == "CLOSE" and before.count("(") <= before.count(")"):
        return "this ')' closes nothing.", span
    if token.type == "CLOSE" and before.endswith("("):
        return "there is nothing between these brackets: every function takes an argument.", span
    if token.type == "PRIMES":
        return "a prime must follow a name. For an expression, write diff(expr, x).", span
    return f"'{token}' cannot stand here.", span

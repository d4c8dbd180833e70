"""A problem as Markdown with typeset mathematics, for notebooks. Only parsed text becomes LaTeX.

A `Node` of the syntax tree has a `kind`, its tokens as `words`, its children as `parts`, and its `span` in the text.
The typesetter has a method for each of the more involved kinds, named after it. A source is the mapping of an
equation file's keys to their values.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from sympy.core.alphabets import greeks
from sympy.printing.latex import tex_greek_dictionary

from pdsl.language.names import INFINITY_NAMES, Names
from pdsl.language.printing import mesh_summary
from pdsl.language.quantities import split_quantity
from pdsl.language.statement import Statement
from pdsl.language.syntax import Line, Node, parse_line, pieces_of_event

_GREEK = {name: rf"\{name}" for name in greeks} | tex_greek_dictionary | {"omicron": "o"}
_OPERATORS = {"<=": r"\le", ">=": r"\ge", "*": r"\,"}
_NABLAS = {"grad": r"\nabla", "div": r"\nabla\cdot", "laplace": r"\nabla^2", "curl": r"\nabla\times"}
_PRODUCTS = {"dot": r"\cdot", "inner": ":", "outer": r"\otimes", "cross": r"\times"}
_CONSTANTS = {"normal": r"\mathbf{n}", "identity": r"\mathbf{I}"} | dict.fromkeys(INFINITY_NAMES, r"\infty")
_PER_ROW = 6  # short formulas that fit across a notebook
_JOINTS = {"any": r"\ \mathrm{or}\ ", "all": r"\ \mathrm{and}\ "}


def markdown(statement: Statement) -> str:
    """The mathematics as it was written, with each derivative as it was understood."""
    parts = [_as_text(text) for text in (statement.name, statement.description) if text]
    for title, formulas in _sections(statement.source):
        if formulas:
            parts.append(f"**{title}**")
            parts += [f"$$ {formula} $$" for formula in formulas]
    if statement.mesh is not None:
        parts += ["**Mesh**", _as_text("\n".join(f"{label}: {text}" for label, text in mesh_summary(statement)))]
    if statement.data is not None:
        parts += ["**Data**", _as_text(repr(statement.data).strip("<>"))]
    return "\n\n".join(parts)


def _as_text(text: str) -> str:
    """Markdown sees no markup in character references, and MathJax leaves <pre> alone."""
    escaped = "".join(letter if letter.isalnum() or letter == " " else f"&#{ord(letter)};" for letter in text)
    return f'<pre style="white-space: pre-wrap; font-family: inherit">{escaped}</pre>'


def _sections(source: Mapping[str, Any]) -> Iterator[tuple[str, list[str]]]:
    """Each heading, with its formulas in LaTeX."""
    names = Names(source)
    typesetter = _Typesetter(names)

    def tex(text: str) -> str:
        """Returns the LaTeX of a line, or of a number with its unit."""
        if quantity := split_quantity(text, names.kinds):
            unit = quantity[1].replace("%", r"\%").replace("_", " ")
            return rf"{typesetter.line(quantity[0])}\ \text{{{unit}}}"
        return typesetter.line(text)

    def row(formulas: list[str]) -> list[str]:
        return [r",\quad ".join(formulas[start : start + _PER_ROW]) for start in range(0, len(formulas), _PER_ROW)]

    def within(name: str, bounds: list[str]) -> str:
        return rf"{_name(name)} \in \left[{tex(bounds[0])},\ {tex(bounds[1])}\right]"

    def named(key: str, sign: str = " = ") -> list[str]:
        return [_name(name) + sign + tex(text) for name, text in source.get(key, {}).items()]

    def unknown(name: str, entry: Mapping[str, Any]) -> str:
        return within(name, entry["range"]) if "range" in entry else rf"{_name(name)} \approx {tex(entry['guess'])}"

    notes = {name: rf"\ (\mathrm{{{key}}})" for key in ("periodic", "family") for name in source.get(key, ())}
    domain = [within(name, bounds) + notes.get(name, "") for name, bounds in source.get("domain", {}).items()]
    yield "Equations", [*map(tex, source["equations"]), *named("define", " := ")]
    yield "Conditions", [*map(tex, source.get("conditions", ()))]
    yield "Events", [*map(typesetter.event, source.get("events", ()))]
    yield "Eigenvalue", [_name(names.eigenvalue)] if names.eigenvalue else []
    yield f"Domain, {source['coordinates']}" if "coordinates" in source else "Domain", row(domain)
    yield "Region", named("region", r"\!:\ ")
    yield "Parameters", row(named("parameters"))
    yield "Unknowns", row([unknown(*item) for item in source.get("unknowns", {}).items()])


def _name(name: str) -> str:
    """The LaTeX of a name, with Greek letters as such and whatever follows an underscore as a subscript."""
    base, *suffixes = (_GREEK.get(w, w if len(w) < 2 else rf"\mathrm{{{w}}}") for w in name.split("_"))
    return f"{{{base}}}_{{{','.join(suffixes)}}}" if suffixes else base


def _bracketed(text: str) -> str:
    return rf"\left({text}\right)"


def _partial(operand: str, coordinates: Mapping[str, int]) -> str:
    """A partial derivative as a fraction. `coordinates` gives the order along each."""

    def raised(text: str, count: int) -> str:
        return f"{{{text}}}^{{{count}}}" if count > 1 else text

    below = r"\,".join(r"\partial " + raised(_name(name), count) for name, count in coordinates.items())
    above = raised(r"\partial", sum(coordinates.values()))
    return rf"\frac{{{above} {operand}}}{{{below}}}"


class _Typesetter:
    """Turns a syntax tree into LaTeX. The names tell a derivative from a subscript."""

    def __init__(self, names: Names) -> None:
        self._names = names

    def line(self, text: str) -> str:
        """The LaTeX of `left = right on name where inequality`, of which only the left side is required."""
        return self._line(parse_line(text))

    def event(self, text: str) -> str:
        """The LaTeX of an event's assignments and of its inequality."""
        *changes, inequality = map(self._line, pieces_of_event(text))
        return r",\ ".join(changes) + r"\quad\mathrm{when}\ " + inequality

    def _line(self, line: Line) -> str:
        """The LaTeX of a parsed line."""
        tails = ((" = ", line.right), (r"\quad\mathrm{on}\ ", line.on), (r"\quad\mathrm{where}\ ", line.where))
        return self._tex(line.left) + "".join(joint + self._tex(node) for joint, node in tails if node)

    def _bare(self, node: Node) -> str:
        """Without the brackets that a fraction or an exponent makes needless."""
        return self._tex(node.parts[0] if node.kind == "group" else node)

    def _tex(self, node: Node) -> str:
        """Returns the LaTeX of a node of any kind."""
        if node.kind in ("number", "name", "call", "product", "power", "component", "restricted"):
            return getattr(self, f"_{node.kind}")(node)
        parts = [*map(self._tex, node.parts)]
        words = [_OPERATORS.get(word, word) for word in node.words]
        if node.kind in _JOINTS:
            return _JOINTS[node.kind].join(parts)
        if node.kind in ("group", "vector"):
            return _bracketed(", ".join(parts))
        if node.kind in ("signed", "negation"):
            return (words[0] if node.kind == "signed" else r"\mathrm{not}\ ") + parts[0]
        return parts[0] + "".join(f" {word} {part}" for word, part in zip(words, parts[1:]))

    def _number(self, node: Node) -> str:
        digits, _, exponent = node.words[0].lower().removesuffix("j").partition("e")
        real = rf"{digits} \times 10^{{{exponent.removeprefix('+')}}}" if exponent else digits
        return real if node.words[0][-1] != "j" else (real + r"\,") * (real != "1") + r"\mathrm{i}"

    def _name(self, node: Node) -> str:
        """Typesets a name, as a partial derivative if its suffix spells one."""
        base, coordinates = self._names.split(node.words[0])
        if base in _CONSTANTS and base not in self._names.kinds:
            return _CONSTANTS[base]
        return (_partial(_name(base), Counter(coordinates)) if coordinates else _name(base)) + "".join(node.words[1:])

    def _component(self, node: Node) -> str:
        """Typesets `S[x, y]` with its indices as a subscript."""
        operand, *indices = map(self._tex, node.parts)
        operand = operand if node.parts[0].kind in ("name", "group", "vector") else _bracketed(operand)
        return f"{{{operand}}}_{{{' '.join(indices)}}}"

    def _restricted(self, node: Node) -> str:
        """The integral of which this is the argument."""
        integrand, *inequalities = map(self._tex, node.parts)
        place = r",\ ".join([*map(_name, node.words), *inequalities])
        return rf"\int_{{{place}}} {_bracketed(integrand)}\,d{'A' if node.words else 'V'}"

    def _power(self, node: Node) -> str:
        """Typesets a power, with brackets around a compound base."""
        base = self._tex(node.parts[0])
        exponent = self._bare(node.parts[1])
        compound = base.startswith(r"\frac") or (node.parts[0].kind != "group" and " " in base)
        return f"{{{_bracketed(base) if compound else base}}}^{{{exponent}}}"

    def _product(self, node: Node) -> str:
        """Divisions become fractions, and factors stand side by side."""
        factors = [self._bare(node.parts[0]) if node.words[0] == "/" else self._tex(node.parts[0])]
        for word, part in zip(node.words, node.parts[1:]):
            if word == "/":
                factors = [rf"\frac{{{' '.join(factors)}}}{{{self._bare(part)}}}"]
                continue
            factor = _bracketed(self._tex(part)) if part.kind == "signed" else self._tex(part)
            # Side by side, 2 and 3 would read as 23, and 2 and a fraction as their sum.
            apart = factor.lstrip("{")[0] in "0123456789." or part.kind == "group"
            factors += [r"\cdot" if apart else r"\,", factor]
        return " ".join(factors)

    def _call(self, node: Node) -> str:
        """An operator in its usual notation, or a name with its arguments."""
        name = node.words[0]
        parts = [*map(self._tex, node.parts)]
        arguments = _bracketed(", ".join(parts))
        if self._names.split(name)[0] in self._names.kinds:
            return self._name(node) + arguments
        operand = parts[0] if node.parts[0].kind == "name" else _bracketed(parts[0])
        if name in _NABLAS:
            return f"{_NABLAS[name]} {operand}"
        if name == "dn":
            return _partial(operand, {"n": 1})
        if name == "diff" and len(parts) == 2:
            return _partial("", {node.parts[1].words[0]: 1}) + operand
        if name in _PRODUCTS:
            other = parts[1] if node.parts[1].kind == "name" else _bracketed(parts[1])
            return _bracketed(f"{operand} {_PRODUCTS[name]} {other}")
        if name == "integral" and len(parts) == 1:
            return _bracketed(parts[0] if node.parts[0].kind == "restricted" else rf"\int {operand}\,dV")
        if name == "integral":
            return _bracketed(rf"\int_{{{parts[2]}}}^{{{parts[3]}}} {operand}\,d{{{parts[1]}}}")
        shapes = {
            "sqrt": rf"\sqrt{{{parts[0]}}}",
            "delta": rf"\delta{''.join(node.words[1:])}{arguments}",
            "conj": rf"\overline{{{parts[0]}}}",
            "abs": rf"\left|{parts[0]}\right|",
            "norm": rf"\left\|{parts[0]}\right\|",
            "transpose": rf"{{{operand}}}^{{\mathsf{{T}}}}",
        }
        return shapes.get(name, rf"\operatorname{{{name}}}{arguments}")

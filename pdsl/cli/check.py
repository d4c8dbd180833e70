"""`pdsl check`: the problem as it was understood.

A relation is an equation or a condition. A jet variable is a field or one of its derivatives. A region is an inequality
that limits the domain, a part is a named piece of the domain, and a family is a coordinate that stands for a parameter.
Most helpers yield one section's rows, as a label and a text.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from pdsl.cli.terminal import columns
from pdsl.compiler.conservation.form import remarks_on_fronts
from pdsl.compiler.scales import field_scales
from pdsl.language.build import lower_statement
from pdsl.language.coordinate_maps import CoordinateMap
from pdsl.language.eigenvalues import is_linear, powers
from pdsl.language.noise import counted_columns
from pdsl.language.printing import bound_text, mesh_summary, place_text, to_text, where_text
from pdsl.language.remarks import remarks
from pdsl.language.scope import Scope
from pdsl.language.statement import TIME, Relation, Statement
from pdsl.language.symbols import jet_variables, nonlocal_terms
from pdsl.results.points import listing
from pdsl.solvers.reformulation import objections

_INDENT = "  "


def description(statement: Statement) -> str:
    """All that `pdsl check` prints about a problem that has loaded."""
    shown = _with_plain_functions(statement)
    sections = {
        "Domain": columns(_domain(statement), _INDENT),
        "Mesh": columns(mesh_summary(statement), _INDENT),
        "Parts": columns(_parts(statement), _INDENT),
        "Fields": columns(_fields(statement), _INDENT),
        "Parameters": columns(_parameters(statement), _INDENT),
        "Eigenvalue": columns(_eigenvalue(statement), _INDENT),
        "Unknowns": columns(_unknowns(statement), _INDENT),
        "Data": columns(_data(statement), _INDENT),
        "Tables": columns(_tables(statement), _INDENT),
        "Equations": _relations(shown, shown.equations),
        "Conditions": _relations(shown, shown.conditions),
        "History": columns(_history(statement), _INDENT),
        "Events": columns(_events(statement), _INDENT),
        "Remarks": "\n".join(
            _INDENT + remark for remark in (*statement.notes, *remarks(statement), *remarks_on_fronts(statement))
        ),
        "Methods": columns(
            ((name, f"does not apply: {why}" if why else "applies") for name, why in objections(statement).items()),
            _INDENT,
        ),
    }
    heading = "\n".join(filter(None, [statement.name, statement.description.strip(), _kind(statement)]))
    return "\n\n".join([heading, *(f"{title}\n{body}" for title, body in sections.items() if body)])


def _with_plain_functions(statement: Statement) -> Statement:
    """The statement without the formulas that keep its unknown functions near their guesses and in their ranges.

    It is for printing, so that such a function shows by its name. Each relation keeps its line in the user's file.
    """
    if not statement.functions:
        return statement
    bare = {name: {"of": statement.unknowns[name].of, "guess": "0"} for name in statement.functions}
    plain = lower_statement(Scope({**statement.source, "unknowns": {**statement.source["unknowns"], **bare}}))
    lines = {relation.origin.text: relation.origin for relation in statement.relations}
    equations, conditions = (
        tuple(replace(relation, origin=lines[relation.origin.text]) for relation in relations)
        for relations in (plain.equations, plain.conditions)
    )
    return replace(plain, equations=equations, conditions=conditions)


def _parameters(statement: Statement) -> Iterator[tuple[str, str]]:
    """Each known value as the solvers take it, and as it was written if that was in another unit."""
    for name, value in statement.parameters.items():
        if name not in statement.unknowns and name != statement.eigenvalue:
            counted = f"{value:.12g}{_unit(statement, name)}"
            written = statement.source["parameters"][name]
            is_converted = name in statement.units and not written.endswith(statement.units[name])
            yield name, counted + f", from {written}" * is_converted
    for name, written in statement.source.get("parameters", {}).items():
        if name not in statement.parameters:
            yield name, f"stands for {written}"


def _eigenvalue(statement: Statement) -> Iterator[tuple[str, str]]:
    if name := statement.eigenvalue:
        listed = [str(power) for power in powers(statement) if power]
        yield name + _unit(statement, name), f"to the power{'s' * (len(listed) > 1)} {listing(listed)}"


def _history(statement: Statement) -> Iterator[tuple[str, str]]:
    """What each delayed field is before t starts."""
    for name, formula in statement.history.items():
        yield name, f"{to_text(formula, statement)}   before t = {statement.domain[TIME][0]:g}"


def _events(statement: Statement) -> Iterator[tuple[str, str]]:
    """Each event's assignments, and the level that sets it off."""
    for event in statement.events:
        changes = [f"{to_text(jet.symbol, statement)} = {to_text(new, statement)}" for jet, new in event.assignments]
        label = f"line {event.origin.line}" if event.origin.line else ""
        yield label, f"{', '.join(changes)}   when {to_text(event.level, statement)} turns positive"


def _unit(statement: Statement, name: str) -> str:
    """A name's unit after a space, or nothing."""
    return f" {statement.units[name]}" if name in statement.units else ""


def _unknowns(statement: Statement) -> Iterator[tuple[str, str]]:
    """Each unknown's name and arguments, with its guess, its range and its unit."""
    for name, unknown in statement.unknowns.items():
        bounds = f", from {unknown.lower:g} to {unknown.upper:g}" if unknown.bounded else ""
        yield (
            name + f"({', '.join(unknown.of)})" * bool(unknown.of),
            f"guess {unknown.guess:g}{bounds}{_unit(statement, name)}",
        )


def _tables(statement: Statement) -> Iterator[tuple[str, str]]:
    """The span of each table's arguments, and the date at which t is 0."""
    for name, entry in statement.source.get("tables", {}).items():
        first, *axes = (table.points for table in statement.tables if table.name == name)
        sizes = " x ".join(str(len(points)) for points in axes) + " nodes" if axes else f"{len(first)} rows"
        spans = " and ".join(f"from {points[0]:g} to {points[-1]:g}" for points in axes or [first])
        call = f"({', '.join(entry['arguments'])})" if "arguments" in entry else ""
        yield name + call, f"{sizes}, {spans}" + (f", counted from {entry['start']}" if "start" in entry else "")


def _data(statement: Statement) -> Iterator[tuple[str, str]]:
    """What each column of the data is taken for."""
    if statement.data is None:
        return
    for name in statement.observed:
        values = statement.data.columns[name]
        noise = to_text(statement.noise[name], statement) if name in statement.noise else "to be estimated"
        noise = "by Poisson's law" if counted_columns(statement.source, [name]) else noise
        yield name, f"{np.isfinite(values).sum():,} readings, noise {noise}"
    if settings := [name for name in statement.data.columns if name in statement.source.get("parameters", ())]:
        yield ", ".join(settings), "set for each row's experiment"
    if statement.data.unused:
        yield ", ".join(statement.data.unused), "unused"
    yield from (("note", note) for note in statement.data.notes)


def _kind(statement: Statement) -> str:
    """One sentence that classifies the problem."""
    residuals = [relation.residual for relation in statement.relations]
    derivatives = [jet.derivative for equation in statement.equations for jet in jet_variables(equation.residual)]
    order = max(map(len, derivatives), default=0)
    noun = ("algebraic equation", "ODE", "PDE")[min(2, len({name for item in derivatives for name in item}))]
    is_one = len(statement.equations) - len(statement.complex_fields) == 1
    # A bound that is solved for makes any problem nonlinear.
    has_free_bound = any(jet_variables(bound) for bounds in statement.moving.values() for bound in bounds)
    features = [kind.value for kind in statement.kinds] + ["an infinite bound"] * bool(statement.infinite)
    dimensions = len(statement.space)
    words = [
        "A linear," if all(map(is_linear, residuals)) and not has_free_bound else "A nonlinear,",
        "complex," if statement.complex_fields else "",
        "nonlocal," if any(nonlocal_terms(residual) for residual in residuals) else "",
        "time-dependent" if TIME in statement.domain else "steady",
        noun if is_one else f"{noun} system",
        f"of order {order}" if order else "",
        f"in {dimensions} space dimension{'s' * (dimensions > 1)}" if dimensions else "",
        "" if statement.system == "cartesian" else f"({statement.system})",
    ]
    return " ".join(filter(None, words)) + (f", with {listing(features)}." if features else ".")


def _domain(statement: Statement) -> Iterable[tuple[str, str]]:
    """Each coordinate's interval and role, and then the regions."""
    for name, ends in statement.domain.items():
        lower, upper = (bound_text(statement, name, end) or f"{end:.12g}" for end in ends)
        role = ", periodic" if name in statement.periodic else ", a family" if name in statement.family else ""
        yield name, f"from {lower} to {upper}{_unit(statement, name)}{role}"
    for name in statement.regions:
        yield name, f"only where {statement.source['region'][name]}"


def _parts(statement: Statement) -> Iterable[tuple[str, str]]:
    """Each named part of the domain that the file defines, with its condition as written."""
    defined = statement.source.get("define", {})
    return [(name, f"where {defined[name]}") for name in statement.parts if name in defined]


def _fields(statement: Statement) -> Iterable[tuple[str, str]]:
    """Each field's arguments, and its expected size."""
    scales = field_scales(CoordinateMap(statement, {}).boxed if statement.moving else statement)
    for name, coordinates in statement.fields.items():
        if statement.eigenvalue:
            yield f"{name}({', '.join(coordinates)})", "a mode, of any scale"
            continue
        scale = scales[name]
        # The field's offset, rounded to a hundredth of its scale. Adding zero turns -0.0 into 0.0.
        level = round(scale.offset / scale.size, 2) * scale.size + 0.0
        exact = f"; exactly {to_text(statement.exact[name], statement)}" if name in statement.exact else ""
        yield (
            f"{name}({', '.join(coordinates)})",
            f"scale {scale.size:.2g} about {level:.4g}{_unit(statement, name)}{exact}",
        )


def _relations(statement: Statement, relations: Iterable[Relation]) -> str:
    """Each relation as it was understood, with its line and its place.

    The place is the coordinates that it fixes, a named surface, those that stay free, and any further condition
    (`where`, which is 1 if there is none). `component` names its entry in a vector or tensor relation.
    """
    lines = []
    for relation in relations:
        place = [
            f"at {place_text(relation.fixed, statement)}" if relation.fixed else "",
            f"on {relation.surface}" if relation.surface else "",
            f"for all {listing(relation.free)}" if relation.free and not relation.surface else "",
            "" if relation.where == 1 else f"where {where_text(relation.where, statement)}",
        ]
        residual = to_text(relation.written, statement, relation.fixed)
        label = f"line {relation.origin.line}" if relation.origin.line else ""
        if relation.component:
            label += f" [{', '.join(relation.component)}]"
        lines.append((label.strip(), f"{residual} = 0   {', '.join(filter(None, place))}"))
    return columns(lines, _INDENT)

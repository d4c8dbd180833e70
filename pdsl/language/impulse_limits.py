"""Impulses that need more than a jump condition: those on the edge of the domain, and those that make a field infinite.

- Initial conditions hold just before an impulse at the start, as in the Laplace transform. Its jump is put into them,
  and into any integral of the rate from the start.
- An impulse at one place and one instant is spread over a very short time. So is one in a flux on a boundary.
- An impulse at an end of space, or at a terminal condition, may count fully, by half or not at all, so it is refused.

An impulse is held as `Diff(step, x)`, where the step is an `If` of 1 and 0 or a `Floor`. `If(level, a, b)` is a where
its level is positive, and b elsewhere. A relation's `written` keeps such derivatives, and in its `residual` they are
zero. A jet variable is the symbol for a field or one of its derivatives. A field's top rate is its highest derivative
by t.
"""

import math
from dataclasses import replace

import sympy
from sympy import Expr, S

from pdsl.language.calculus import moved
from pdsl.language.errors import ProblemError
from pdsl.language.history import orders_in_time
from pdsl.language.impulses import impulse_directions
from pdsl.language.numeric import evaluator
from pdsl.language.statement import TIME, Relation, Statement
from pdsl.language.symbols import (
    Diff,
    Floor,
    If,
    Integral,
    JetVariable,
    atoms_in,
    expand_derivatives,
    is_kink,
    jet_variables,
    nonlocal_terms,
    outer_derivatives,
    partial,
    symbol,
)

# Of the span. A later reading is off by this share of its age, and rounding leaves the pulse's area seven digits.
_PULSE = 1e-9
_INSET = 256  # spacings of floating-point numbers: a solver takes an impulse that is further in for an inner one


def with_impulses_resolved(statement: Statement) -> Statement:
    """The statement with only such impulses left as a jump condition describes. Raises ProblemError for the others."""
    if not any(_impulses(relation.written, name) for relation in statement.relations for name in statement.domain):
        return statement
    for relation in statement.relations:
        _check_ends(statement, relation)
    if (
        TIME not in statement.domain
        or TIME in statement.periodic
        or not all(map(math.isfinite, statement.domain[TIME]))
    ):
        return statement
    return _with_initial_jumps(_with_pulses(_with_initial_sources(statement)))


def _impulses(written: Expr, coordinate: str) -> list[Expr]:
    """The derivatives along a coordinate of one step that depends on no field, less at most a straight line."""
    found = []
    for term in written.atoms(Diff):
        operand = term.args[0]
        steps = operand.atoms(If, Floor)
        if term.args[1].name == coordinate and len(steps) == 1 and not (jet_variables(operand) or operand.has(Diff)):
            (step,) = steps
            is_step = isinstance(step, Floor) or step.args[1:] in ((1, 0), (0, 1))
            if is_step and step.has(term.args[1]) and not partial(operand, term.args[1]).has(term.args[1]):
                found.append(term)
    return sorted(found, key=str)


def _inset(statement: Statement, coordinate: str) -> float:
    """A distance that only just tells the two sides of an end apart."""
    ends = [end for end in statement.domain[coordinate] if math.isfinite(end)]
    return _INSET * math.ulp(max(*map(abs, ends), ends[-1] - ends[0]))


def _rise(term: Expr, before: float, after: float) -> Expr:
    """How much the step of an impulse rises between two places."""
    operand, coordinate = term.args
    return operand.xreplace({coordinate: sympy.Float(after)}) - operand.xreplace({coordinate: sympy.Float(before)})


def _is_present(statement: Statement, rise: Expr) -> bool:
    """Whether a rise is that of an impulse, at the present parameters, all along the other coordinates."""
    is_known = all(atom.name in statement.parameters for atom in rise.free_symbols)
    return is_known and abs(evaluator(rise, statement.tables)(statement.parameters)) > 0.5


def _check_ends(statement: Statement, relation: Relation) -> None:
    """Raises ProblemError for an impulse right at an end that is no start, unless given values make it do nothing."""
    for name in relation.free:
        is_periodic = name in statement.periodic
        ends = list(statement.domain[name])
        if name == TIME and not is_periodic:
            ends = ends[1:] if any(own.fixed.get(TIME) == ends[1] for own in statement.conditions) else []
        for term in _impulses(relation.written, name):
            if not is_periodic and partial(term.args[0], term.args[1]) != 0:
                continue  # a sawtooth, which ends where the domain does
            for end in filter(math.isfinite, ends):
                inset = _inset(statement, name)
                is_there = _is_present(statement, _rise(term, end - inset, end + inset))
                if not is_there or _is_supported(statement, relation, term, end):
                    continue
                advice = "Put its effect into the condition at that end, or move it inside."
                if is_periodic:
                    advice = f"Shift the interval of {name}, so that it lies inside."
                raise ProblemError(f"this has an impulse right at the end {name} = {end:g}. {advice}", relation.origin)


def _is_supported(statement: Statement, relation: Relation, term: Expr, end: float) -> bool:
    """Whether a plain impulse in an equation lies where all its fields have given values, which take its load."""
    name = term.args[1].name
    held = {
        jets[0].field
        for condition in statement.conditions
        if dict(condition.fixed) == {name: end} and condition.where == 1
        if len(jets := jet_variables(condition.residual)) == 1 and not jets[0].derivative
    }
    is_plain = term in outer_derivatives(relation.written) and not relation.fixed and name != TIME
    return is_plain and {jet.field for jet in jet_variables(relation.residual)} <= held


def _top_rates(statement: Statement, expression: Expr) -> list[JetVariable]:
    """The jet variables in an expression that hold their field's highest derivative by t, at the present time."""
    orders = orders_in_time(statement)
    return [jet for jet in jet_variables(expression) if not jet.delay and 0 < orders[jet.field] <= jet.order(TIME)]


def _rewritten(statement: Statement, relation: Relation, written: Expr, residual: Expr) -> Relation:
    """The relation with these two forms, once the derivatives in the new residual are carried out."""
    return replace(relation, written=written, residual=expand_derivatives(residual, statement.fields))


def _with_initial_sources(statement: Statement) -> Statement:
    """The statement with each impulse in an initial value made a source at the first instant."""
    start = statement.domain[TIME][0]
    equations = list(statement.equations)
    conditions = list(statement.conditions)
    onset = Diff(If(symbol(TIME) - start, S.One, S.Zero), symbol(TIME))
    for number, condition in enumerate(conditions):
        terms = [term for name in statement.space for term in _impulses(condition.written, name)]
        jets = jet_variables(condition.written)
        if not terms or dict(condition.fixed) != {TIME: start} or len(jets) != 1 or condition.where != 1:
            continue
        rate = jets[0].differentiated(TIME)
        slope = partial(condition.residual, jets[0].symbol)
        factors = [partial(equation.residual, rate.symbol) for equation in equations]
        is_top = any(rate in _top_rates(statement, equation.residual) for equation in equations)
        if not is_top or any(map(jet_variables, [slope, *factors])):
            continue
        # What is written, less what is left once its derivatives are carried out, is its impulses.
        value = (condition.residual - condition.written).xreplace({symbol(TIME): sympy.Float(start)}) / slope
        conditions[number] = replace(condition, written=condition.residual)
        equations = [
            replace(own, written=own.written - factor * value * onset) for own, factor in zip(equations, factors)
        ]
    return replace(statement, equations=tuple(equations), conditions=tuple(conditions))


def _with_pulses(statement: Statement) -> Statement:
    """The statement with a short pulse for each impulse in time that acts at a single place."""
    duration = _PULSE * statement.length(TIME)
    notes = list(statement.notes)

    def spread(relation: Relation) -> Relation:
        has_flux = any(set(jet.derivative) - {TIME} for jet in jet_variables(relation.residual))
        on_a_boundary = TIME in relation.free and bool(relation.surface or relation.fixed) and has_flux
        directions = [along for along in impulse_directions(relation.written) if TIME in along]
        is_concentrated = any(len(along) > 1 for along in directions)
        if any(len(along) + on_a_boundary > 2 for along in directions):
            raise ProblemError(
                "an impulse at one instant and one point of a plane or of space gives a field that has no finite mean "
                "square, so no error could be stated. Give it a width: write exp(-(z/w)^2)/(w*sqrt(pi)), with a small "
                "w, for each delta(z) along space.",
                relation.origin,
            )
        terms = [term for term in _impulses(relation.written, TIME) if expand_derivatives(term, statement.fields) == 0]
        if not terms or not (on_a_boundary or is_concentrated):
            return relation
        earlier = {symbol(TIME): symbol(TIME) - duration}
        pulses = {term: (term.args[0] - term.args[0].xreplace(earlier)) / duration for term in terms}
        notes.append(
            f"An impulse at one place and one instant is spread over {duration:.1g} of t. A reading that comes a time "
            f"d after it is off by about {duration:.1g}/d of itself. Rounding adds up to 1e-7."
        )
        written = relation.written.xreplace(pulses)
        added = written - relation.written.xreplace(dict.fromkeys(terms, S.Zero))
        return _rewritten(statement, relation, written, relation.residual + added)

    equations, conditions = tuple(map(spread, statement.equations)), tuple(map(spread, statement.conditions))
    return replace(statement, equations=equations, conditions=conditions, notes=tuple(dict.fromkeys(notes)))


def pulse_duration(statement: Statement) -> float:
    """The time over which the statement's impulses at one place and instant are spread, or zero if it has none."""
    has_one = statement.notes and any(_has_pulse(statement, relation) for relation in statement.relations)
    return _PULSE * statement.length(TIME) if has_one else 0.0


def _has_pulse(statement: Statement, relation: Relation) -> bool:
    if TIME not in statement.domain:
        return False
    earlier = {symbol(TIME): symbol(TIME) - _PULSE * statement.length(TIME)}
    steps = relation.written.atoms(If, Floor)
    return any(step.has(symbol(TIME)) and step.xreplace(earlier) in steps for step in steps)


def undamped_blow(statement: Statement) -> Relation | None:
    """An equation of second order in time that is struck at one place and instant, and does not damp short waves."""
    for equation in statement.equations if statement.notes else ():
        derivatives = [jet.derivative for jet in jet_variables(equation.residual)]
        is_damped = any(TIME in own and set(own) != {TIME} for own in derivatives)
        if (TIME, TIME) in derivatives and not is_damped and _has_pulse(statement, equation):
            return equation
    return None


def _with_initial_jumps(statement: Statement) -> Statement:
    """The statement with initial conditions that hold just after the impulses at the start."""
    start = statement.domain[TIME][0]
    starting = [condition for condition in statement.conditions if condition.fixed.get(TIME) == start]
    kicks = [_kick(statement, equation) for equation in statement.equations]
    if not starting or all(size == 0 for size, _ in kicks):
        return statement
    present = next((own for own, (_, is_present) in zip(statement.equations, kicks) if is_present), None)
    jumps = _jumps(statement, [size for size, _ in kicks])
    if jumps is None or any(jet.at for condition in starting for jet in jet_variables(condition.residual)):
        if present:
            raise _unclear(present, start)
        return statement
    before = {jet.symbol: jet.symbol - jump for jet, jump in jumps.items()}

    def shifted(condition: Relation) -> Relation:
        if condition.fixed.get(TIME) != start:
            return condition
        return _rewritten(statement, condition, condition.written.xreplace(before), condition.residual.xreplace(before))

    note = (
        f"The initial conditions hold just before the impulse at t = {start:g}, and the solution starts just after it."
    )
    notes = (*statement.notes, note) if present else statement.notes
    equations, conditions = (
        tuple(_remembering(statement, relation, jumps) for relation in relations)
        for relations in (statement.equations, map(shifted, statement.conditions))
    )
    return replace(statement, equations=equations, conditions=conditions, notes=notes)


def _remembered_rates(statement: Statement, relation: Relation) -> list[tuple[Expr, JetVariable]]:
    """Each integral over t from the start, with each derivative by t that it integrates."""
    return [
        (term, jet)
        for term in atoms_in(relation.residual, Integral)
        for jet in jet_variables(term)
        if TIME in jet.derivatives_over(term.args[1].name)
        if term.args[2].is_number and float(term.args[2]) == statement.domain[TIME][0]
    ]


def _remembering(statement: Statement, relation: Relation, jumps: dict[JetVariable, Expr]) -> Relation:
    """The relation with the impulses of these jumps at the start added to its integrals from there."""
    start = statement.domain[TIME][0]
    totals: dict[Expr, Expr] = {}
    for term, jet in _remembered_rates(statement, relation):
        if (jump := jumps.get(JetVariable(jet.field, jet.derivative).integrated(TIME))) is None:
            continue
        kernel = partial(term.args[0], jet.symbol)
        if jet_variables(kernel) or nonlocal_terms(term.args[0]):
            raise _unclear(relation, start)
        impulse = kernel * moved(jump, dict(jet.at), statement.fields)
        totals[term] = totals.get(term, term) + moved(impulse, {term.args[1].name: start}, statement.fields)
    if not totals:
        return relation
    return replace(relation, written=relation.written.xreplace(totals), residual=relation.residual.xreplace(totals))


def check_initial_steps(statement: Statement) -> None:
    """Raises ProblemError if the data step at the start, where the integrated rate of a field may then hold an impulse.

    A field with no initial value has none from before the step, so the size of that impulse is unknown.
    """
    for relation in statement.relations:
        for _, jet in _remembered_rates(statement, relation):
            start = statement.domain[TIME][0]
            if any(own.fixed.get(TIME) == start for own in statement.conditions_of[jet.field]):
                continue
            switches = [own for part in statement.equations for own in part.residual.atoms(If) if not is_kink(own)]
            steps = [Diff(If(own.args[0], S.One, S.Zero), symbol(TIME)) for own in switches]
            if any(_is_present(statement, _rise(step, start, start + _inset(statement, TIME))) for step in steps):
                raise ProblemError(
                    f"this integrates a rate of {jet.field} from t = {start:g}, just where the data have a step, so it "
                    f"does not say whether the step counts. Put the step later, or give {jet.field} an initial value "
                    "and its rate an impulse, delta(t).",
                    relation.origin,
                )


def _kick(statement: Statement, equation: Relation) -> tuple[Expr, bool]:
    """The integral of an equation's impulses at the start, and whether there is one at the present parameters.

    The integral stays an expression of the parameters, since a fit or a batch may move an impulse to the start.
    """
    start = statement.domain[TIME][0]
    hidden = {term: sympy.Dummy(real=True) for term in outer_derivatives(equation.written)}
    outer = equation.written.xreplace(hidden)
    total = S.Zero
    is_present = False
    for term in _impulses(equation.written, TIME):
        rise = _rise(term, start, start + _inset(statement, TIME))
        is_there = _is_present(statement, rise)
        if is_there and any(other != term and other.has(term) for other in hidden):
            raise _unclear(equation, start)
        if term in hidden and (is_there or rise.free_symbols):
            total += rise * partial(outer, hidden[term]).xreplace({dummy: own for own, dummy in hidden.items()})
            is_present |= is_there
    return total, is_present


def _jumps(statement: Statement, kicks: list[Expr]) -> dict[JetVariable, Expr] | None:
    """By how much the derivative below each top rate jumps, so that every equation balances its kick.

    None if the equations do not give that in terms of what stays continuous.
    """
    rates = [set(_top_rates(statement, equation.residual)) for equation in statement.equations]
    rows = {number for number, kick in enumerate(kicks) if kick != 0}
    unknowns: set[JetVariable] = set()
    while (reached := set().union(*(rates[number] for number in rows))) != unknowns:
        unknowns = reached
        rows |= {number for number, own in enumerate(rates) if own & unknowns}
    if len(rows) != len(unknowns) or any(jet.at or set(jet.derivative) != {TIME} for jet in unknowns):
        return None
    columns = sorted(unknowns, key=str)
    equations = [statement.equations[number] for number in sorted(rows)]
    masses = sympy.Matrix([[partial(own.residual, jet.symbol) for jet in columns] for own in equations])
    loads = sympy.Matrix([-kicks[number] for number in sorted(rows)])
    jumping = [replace(jet, derivative=jet.derivative[1:]) for jet in columns]
    read = set(jet_variables(sympy.Tuple(*masses, *loads)))
    has_point_mass = any(
        _impulses(own.written.coeff(jet.symbol), name)
        for own in equations
        for jet in columns
        for name in statement.space
    )
    if has_point_mass or read & {*columns, *jumping} or masses.det() == 0:
        return None
    return dict(zip(jumping, masses.LUsolve(loads)))


def _unclear(equation: Relation, start: float) -> ProblemError:
    """The error for an impulse at the start whose jump cannot be worked out."""
    return ProblemError(
        f"this has an impulse right at t = {start:g} whose effect on the initial state the equations do not give. "
        "Put that effect into the initial conditions, or move the impulse later.",
        equation.origin,
    )

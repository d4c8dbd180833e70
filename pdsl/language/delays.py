"""Calls at an earlier time, as in u(t - tau).

A jet variable is the symbol for a field or one of its derivatives. A delayed one has, in place of t, the name of a
delay, and `calculus.delays` gives the earlier time that each such name stands for.
"""

from sympy import Expr

from pdsl.language.calculus import dependence, moved
from pdsl.language.environment import Environment
from pdsl.language.errors import ProblemError
from pdsl.language.numeric import evaluator
from pdsl.language.statement import NEARNESS, TIME
from pdsl.language.symbols import DELAY, jet_variables, symbol

_SAMPLES = 33  # times at which a delay that is a given function is tried


def is_function_of_time(scope: Environment, expression: Expr) -> bool:
    """Whether an expanded expression varies with t, and with no other coordinate or variable of an integral."""
    names = scope.names
    variables = jet_variables(expression)
    others = expression.free_symbols - {jet.symbol for jet in variables}
    is_declared = all(atom.name in names.kinds or "#" in atom.name for atom in others)
    return is_declared and dependence(expression, names.coordinates, names.fields) == (TIME,)


def delay_name(scope: Environment, time: Expr) -> str:
    """The name under which this earlier time is kept. Equal times share one."""
    delays = scope.calculus.delays
    if any(jet.delay for jet in jet_variables(time)):
        raise ProblemError("the length of a delay cannot itself hold a delay.")
    name = next((name for name, known in delays.items() if known == time), f"{DELAY}{len(delays)}")
    delays[name] = time
    return name


def delayed(scope: Environment, written: Expr, name: str) -> Expr:
    """An expression as written, taken at the earlier time of this name. Its derivatives are carried out."""
    calculus = scope.calculus
    if calculus.holds_impulses(written):
        raise ProblemError("an impulse cannot be delayed by a call. Write its own time into it, as in delta(t - 2).")
    return moved(calculus.expand(written), {TIME: name}, calculus.fields).xreplace(
        {symbol(name): calculus.delays[name]}
    )


def sampled_times(scope: Environment, time: Expr) -> list[tuple[float, float]]:
    """Some times of the domain, each with the earlier time then. There are none if that depends on the fields."""
    constants = {atom.name: scope.value(atom) for atom in time.free_symbols if atom.name != TIME}
    known = {name: value for name, value in constants.items() if value is not None}
    if len(known) < len(constants):
        return []
    start, end = scope.interval(TIME)
    function = evaluator(time, scope.tables)
    times = [start + (end - start) * index / (_SAMPLES - 1) for index in range(_SAMPLES)]
    return [(now, function({**known, TIME: now})) for now in times]


def check_is_earlier(scope: Environment, time: Expr) -> None:
    """Raises ProblemError if a field is read at a time that is yet to come."""
    samples = sampled_times(scope, time)
    for now, then in samples:
        if not then <= now + NEARNESS * (samples[-1][0] - samples[0][0]):
            message = f"at t = {now:g} this reads a field at t = {then:g}, but a delay can only look back."
            raise ProblemError(f"{message} If this is a product, it needs its '*'.")

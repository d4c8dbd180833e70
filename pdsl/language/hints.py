"""What someone may have meant by a name that is not declared."""

import re

from pdsl.language.arithmetic import FUNCTIONS
from pdsl.language.errors import suggestion
from pdsl.language.names import Names
from pdsl.language.operators import OPERATORS
from pdsl.language.statement import TIME

_LONGEST = 50  # letters of the first of two names that may have been run together
CONSTANTS = ("pi", "normal", "identity")

# What people bring along from other tools.
_ABSENT = {
    **dict.fromkeys(("heaviside", "step", "piecewise"), " Write a step as if(x > a, 1, 0)."),
    **dict.fromkeys(("dirac", "diracdelta"), " Write an impulse as delta(x - a)."),
    **dict.fromkeys(("rand", "random", "randn"), " Nothing is random: use a sum of sines, or a table of values."),
    **dict.fromkeys(("real", "imag", "re", "im"), " The parts of a complex value are re(z) and im(z)."),
    **dict.fromkeys(("angle", "phase"), " The phase of a complex value is arg(z)."),
    "conjugate": " Write conj(z).",
    **dict.fromkeys(("lim", "limit"), " Give the limit as an argument, as in u(inf) = 0."),
    "sum": " Write the terms out. Impulses repeat by mod, as in delta(mod(t, 8)).",
    "pow": " Write a power as a^b.",
    **dict.fromkeys(("eye", "id"), " The unit tensor is written identity."),
    "tr": " Write trace(A).",
}


def hint_for(name: str, names: Names, line: str) -> str:
    """Returns advice on an undeclared name in a line, as a sentence that starts with a space, or else ''.

    `names` holds the problem's declarations: `kinds` says what each name is, `boundaries` are the names that may follow
    'on', and `volumes` are a mesh's. `suggestion` offers the nearest of some spellings.
    """
    base, _, suffix = name.rpartition("_")
    pieces = [(name[:cut], name[cut:]) for cut in range(1, min(len(name), _LONGEST))]
    if name in names.boundaries:
        hint = f" It is a surface, and so follows 'on', as in 'u = 0 on {name}' or integral(u on {name})."
    elif name == "I" and len(names.space) > 1:
        hint = " The unit tensor is written identity, and the imaginary unit 1j."
    elif name in ("n", "nx", "ny", "nz", "n_x", "n_y", "n_z") and " on " in line:
        hint = f" The outward normal is written normal, and a component as normal[{names.coordinates[0]}]."
    elif name in ("i", "I", "j"):
        hint = " The imaginary unit is written 1j, as in 1j*u_t or 2 + 0.5j."
    elif name in ("lambda", "λ"):
        hint = f" Declare it under 'parameters' or, if it is to be found, add 'eigenvalue: {name}'."
    elif name == "e":
        hint = " For Euler's number write exp(1), and exp(x) for its powers."
    elif name.lower() in _ABSENT:
        hint = _ABSENT[name.lower()]
    elif (leibniz := re.fullmatch(r"d\d?(.+)", name)) and leibniz[1] in names.fields and "/d" in line:
        hint = f" Write a derivative as {leibniz[1]}_{names.coordinates[-1]}, or with diff(...)."
    elif suffix and names.kinds.get(base) == "field" and not suggestion(name, set(names.kinds) - {base}):
        hint = f" A derivative's suffix is made of the coordinates {', '.join(names.coordinates)}."
    else:
        derivatives = [f"{field}_{c * n}" for field, own in names.fields.items() for c in own for n in (1, 2)]
        hint = suggestion(name, [*names.kinds, *derivatives, *FUNCTIONS, *OPERATORS, *names.volumes, *CONSTANTS])
        for left, right in pieces:
            if {left, right} <= {*names.kinds, "pi"} and f"{left}_{right}" not in derivatives:
                hint = f" A product needs its '*': {left}*{right}."
            if left in ("i", "I", "j") and left not in names.kinds and names.split(right)[0] in names.kinds:
                hint = f" If {left} is the imaginary unit, write 1j*{right}."
        hint = hint or _where_to_declare(name, names, line)
        if names.volumes and re.search(rf"(if\(|where|not|and|or) ?{re.escape(name)}\b", line):
            hint += f" The mesh's volumes are {', '.join(names.volumes)}."
    return hint


def _where_to_declare(name: str, names: Names, line: str) -> str:
    """Advice on a name that resembles none, by how the line uses it."""
    if TIME in names.coordinates and names.space and re.search(rf"\b{re.escape(name)}'*\({TIME}\)", line):
        return f" Give its formula under 'define' or, to solve for it, declare it under 'fields' as '{name}: [t]'."
    if not names.eigenvalue and "=" in line and TIME not in names.coordinates:
        return f" Declare it under 'parameters' or 'fields'. If it is an eigenvalue, add 'eigenvalue: {name}'."
    return ""

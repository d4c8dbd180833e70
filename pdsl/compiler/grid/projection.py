"""Terms that switch inside cells, where their values at a few points would serve badly.

Data, such as a round heater, enter by their L2 projection. A flux with kinks, as a tabulated conductivity gives, is
differenced as a whole: written out, its derivative would jump whenever a node passes a kink.

Data are the parts of a problem that hold no unknown field. A switch is an `If`, a `Floor` or a table's `Lookup`, and
its level is the operand that decides its branch. A kink is a switch whose branches meet. An enclosure is a bound by
interval arithmetic over a cell.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.discontinuities.breaks import Switch, is_jump, nudge, switches
from pdsl.compiler.discontinuities.fluxes import kinked_fluxes
from pdsl.compiler.grid.mesh import Mesh
from pdsl.kernel.evaluator import Kernel
from pdsl.language.statement import Relation, Statement
from pdsl.language.symbols import If, Lookup, expand_derivatives, jet_variables, nonlocal_terms, symbol
from pdsl.numerics.bisection import Flags
from pdsl.numerics.intervals import Interval

_SAMPLES = 4e6  # of projected data over the whole grid, which take about a tenth of a second
_MOVING_PIECES = 8  # the most for each node of a cell, if the data move, since those are sampled anew at every stage

Projected = sympy.Function("Projected")
"""`Projected(e)`: in each cell, the polynomial nearest to `e` in the mean square."""


Difference = sympy.Function("Difference")
"""`Difference(e, x)`: the derivative of the polynomial through the values of `e` at a cell's nodes."""
InexactJacobian = sympy.Function("InexactJacobian")
"""`InexactJacobian(e, model)`: `e`, with the Jacobian of a model that differs from it only by the grid's error."""


def difference_fluxes(statement: Statement, grid: Sequence[str], equation: Relation) -> Expr:
    """What to add to an equation's residual so that its kinked fluxes are differenced whole. Often zero."""
    kinked = {term: Difference(*term.args) for term in kinked_fluxes(statement, equation) if term.args[1].name in grid}
    if not kinked:
        return sympy.S.Zero
    return expand_derivatives(equation.written.xreplace(kinked), statement.fields) - equation.residual


def project_jumps(statement: Statement, grid: Sequence[str], expression: Expr) -> Expr:
    """The expression with `Projected` around those of its terms that hold no field and jump along a curve."""
    jumping = [
        term
        for term in sympy.Add.make_args(expression)
        if not jet_variables(term) and not nonlocal_terms(term)
        if any(
            len(switch.depends_on) > 1 and switch.depends_on & set(grid) and is_jump(statement, switch.term)
            for switch in switches(statement, term)
        )
    ]
    if not jumping:
        return expression
    return sympy.Add(Projected(sympy.Add(*jumping)), *(t for t in sympy.Add.make_args(expression) if t not in jumping))


def sampling_mesh(statement: Statement, mesh: Mesh, term: Expr) -> Mesh:
    """The finer mesh on which a `Projected` term is sampled.

    The rows and columns of cells that a jump passes through are cut as finely as `_SAMPLES` allows.
    """
    names = [name for name in mesh.edges if name not in mesh.equispaced]
    found = switches(statement, term)
    moving = any(switch.depends_on - set(names) for switch in found)
    # A jump that moves may pass through any cell.
    cut = np.full([len(mesh.edges[name]) - 1 for name in names], moving)
    if not moving:
        cut |= _switching_cells(statement, mesh, found, names)
    edges = dict(mesh.edges)
    for axis, name in enumerate(names):
        cells = np.flatnonzero(np.moveaxis(cut, axis, 0).reshape(cut.shape[axis], -1).any(1))
        affordable = _SAMPLES ** (1 / len(mesh.edges)) / mesh.degree / max(len(cells), 1)
        pieces = int(np.clip(affordable, 2, _MOVING_PIECES * mesh.degree if moving else np.inf))
        edges[name] = np.union1d(edges[name], np.linspace(edges[name][cells], edges[name][cells + 1], pieces + 1)[1:-1])
    return replace(mesh, edges=edges)


def _switching_cells(statement: Statement, mesh: Mesh, found: Sequence[Switch], names: Sequence[str]) -> Flags:
    """The cells within which one of the terms may switch, by enclosures of their levels."""
    insets = [nudge(*statement.domain[name]) for name in names]
    lower = np.ix_(*(mesh.edges[name][:-1] + inset for name, inset in zip(names, insets)))
    upper = np.ix_(*(mesh.edges[name][1:] - inset for name, inset in zip(names, insets)))
    levels = Kernel(statement, [switch.level for switch in found], [*map(symbol, names)])
    cut = np.zeros([part.size for part in lower], bool)
    with np.errstate(all="ignore"):
        for switch, bounds in zip(found, levels.enclose(*map(Interval, lower, upper))):
            if isinstance(switch.term, If | Lookup):
                values = statement.tables[int(switch.term.args[0])].points if isinstance(switch.term, Lookup) else [0.0]
                cut |= np.searchsorted(values, bounds.lower) != np.searchsorted(values, bounds.upper)
            else:
                cut |= np.floor(bounds.lower) != np.floor(bounds.upper)
    return cut

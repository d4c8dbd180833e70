"""The terms by which one run may go wrong on nodes that were chosen for other runs.

A run may pass a narrow peak between its nodes, jump a pole, or need a table beyond its span. Two passes can do any of
these alike. This needs no torch, which ODEs never load.

A run is the solution for one set of parameter values. A pass solves the runs together on a shared mesh, and each is
finer than the last. A term's inputs are the smooth quantities that it is a function of, such as fields, and sites are
the points in space at which they are sampled. An enclosure is a bound by interval arithmetic. A term's `use` is
positive where the branch of an `If` that holds it is taken. A jet variable is a field or one of its derivatives, taken
as a symbol.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.enclosure.nonlinearities import Nonlinearities
from pdsl.compiler.enclosure.subterms import balanced_parts, is_low_degree, is_opaque, subterms
from pdsl.fields.base import Floats
from pdsl.kernel.evaluator import Kernel
from pdsl.language.statement import Statement
from pdsl.language.symbols import If, Lookup, Series, jet_variables, symbol
from pdsl.language.unknowns import linked
from pdsl.numerics.bisection import Flags
from pdsl.solvers.transient.pole_crossings import divisions, is_barrier


class WatchedTerms:
    """Each method takes the values of `inputs` as (nodes, runs, *sites), in arrays that broadcast, and flags runs.

    `positions` are the places of the nodes along each array axis to look along. `varying` names the parameters in
    which the runs differ, and `residuals` says that the expressions vanish at the nodes. It is false if there is
    nothing to watch, as in a polynomial problem.
    """

    def __init__(
        self, statement: Statement, expressions: Iterable[Expr], varying: Collection[str], residuals: bool = False
    ) -> None:
        """Compiles the terms that may peak, the quotients and the tables, and lists the `inputs` that they need."""
        expressions = list(expressions)
        leaves = _Leaves(statement, sympy.Tuple(*expressions), varying)
        parts = [leaves.replaced(expression) for expression in expressions]
        lookups = [(call, leaves.replaced(call.args[2]), leaves.replaced(use)) for call, use in leaves.lookups()]
        quotients = list(dict.fromkeys(found for part in parts for found in divisions(part, sympy.S.One, [])))
        names = list(leaves.names.values())
        factors = [factor for part in parts for factor in balanced_parts(part)] if residuals else parts
        factors = [leaves.without_piecewise_polynomials(factor) for factor in factors]
        self._peaks = Nonlinearities(statement, factors, names, with_data=True)
        shaping = [names[index] for index in self._peaks.used] if self._peaks else []
        read = sympy.Tuple(*shaping, *quotients, *(lookup[1:] for lookup in lookups)).free_symbols
        self.inputs = [item for item, name in leaves.names.items() if name in read]
        names = [leaves.names[item] for item in self.inputs]
        self._shaping = [names.index(name) for name in shaping]
        self._quotients = [Kernel(statement, quotient, names) for quotient in quotients]
        self._tables = [
            (statement.tables[int(call.args[0])].points, Kernel(statement, [argument, use], names))
            for call, argument, use in lookups
        ]

    def __bool__(self) -> bool:
        return bool(self.inputs)

    def hide_a_peak(self, values: Sequence[Floats], positions: Mapping[int, Floats]) -> Flags:
        """Flags the runs in which an enclosure shows a term leaving, between nodes, the range that they show."""
        own = [values[index] for index in self._shaping]
        along = {axis: places for axis, places in positions.items() if any(part.shape[axis] > 1 for part in own)}
        return _by_run(self._peaks.check.hidden(own, along) if along else False, values)

    def jump_a_pole(self, values: Sequence[Floats], axes: Iterable[int]) -> Flags:
        """Flags the runs in which a denominator changes sign between two nodes, along these array axes.

        It does not count if its quotient is smooth there.

        Each quotient's kernel gives the denominator first and the `use` last. `is_barrier` tells a true pole.
        """
        found = _by_run(False, values)
        inputs = np.broadcast_arrays(*values)
        for kernel in self._quotients:
            level, _, use = (np.broadcast_to(part, inputs[0].shape) for part in kernel(*values))
            sides = np.sign(level) * (use > 0)
            for axis in axes:
                # A difference of 2 is a change between -1 and 1, with the quotient in use at both nodes.
                near = np.nonzero(np.abs(np.diff(sides, axis=axis)) == 2)
                if len(near[0]):
                    far = tuple(index + (other == axis) for other, index in enumerate(near))
                    ends = (np.array([part[end] for part in inputs]) for end in (near, far))
                    found[near[1][is_barrier(kernel, *ends)]] = True
        return found

    def leave_a_table(self, values: Sequence[Floats], tol: float) -> Flags:
        """Flags the runs in which a table's argument leaves its span by more than `tol` times that span."""
        found = _by_run(False, values)
        for points, kernel in self._tables:
            argument, use = kernel(*values)
            beyond = np.maximum(points[0] - argument, argument - points[-1])
            found |= _by_run((beyond > tol * (points[-1] - points[0])) & (use > 0), values)
        return found


def _by_run(flags: Flags | bool, values: Sequence[Floats]) -> Flags:
    """Whether any flag is set in each run, which is the second axis of the flags and of the values."""
    runs = max(part.shape[1] for part in values)
    others = tuple(axis for axis in range(np.ndim(flags)) if axis != 1)
    return np.broadcast_to(np.any(flags, axis=others), runs).copy()


class _Leaves:
    """Gives a symbol to each part that is smooth between nodes, so that it is interpolated and not looked into.

    Those are the fields, the unknown functions, the integrals, what no coordinate enters, and the data that all runs
    share, whose features the nodes were chosen for.
    """

    def __init__(self, statement: Statement, whole: Expr, varying: Collection[str]) -> None:
        """Prepares to look into `whole`, a tuple of expressions, whose runs differ in the `varying` parameters."""
        self._whole = whole
        self._coordinates = set(map(symbol, statement.domain))
        self._varying = set(map(symbol, varying))
        self._declared = self._coordinates | self._varying | set(map(symbol, statement.parameters))
        unknowns = [statement.unknowns[name] for name in statement.functions]
        functions = [linked(unknowns[int(term.args[0])], term) for term in whole.atoms(Series)]
        # An unknown function is a `Series`, which a tanh may keep within its range. That tanh counts as smooth too.
        self._links = {link for function in functions for link in function.atoms(sympy.tanh) if link.has(Series)}
        self.names: dict[Expr, Expr] = {}
        self._sides: set[Expr] = set()  # the symbols that say on which side of a given switch a node lies

    def lookups(self) -> list[tuple[Expr, Expr]]:
        """Each call of a table whose argument or use differs among the runs, and where it is in use."""
        found = dict.fromkeys(part for whole in self._whole for part in subterms(whole))
        calls = [(part.term, part.use) for part in found if isinstance(part.term, Lookup)]
        return [(call, use) for call, use in calls if any(map(self._differs, (call, use)))]

    def _differs(self, node: Expr) -> bool:
        """Whether the term may differ from run to run."""
        return bool(jet_variables(node) or node.has(Series, *self._varying))

    def replaced(self, node: Expr) -> Expr:
        """The expression with a symbol for each such part, which is entered in `names`."""
        if node.is_Symbol and node not in self._declared:  # a jet variable, or a component of the normal
            return self.names.setdefault(node, node)
        if not (jet_variables(node) or node.has(Series, *self._coordinates, *self._varying)):
            return node
        if is_opaque(node) or node in self._links or self._is_given(node):
            return self.names.setdefault(node, symbol(f"input#{len(self.names)}"))
        if isinstance(node, If) and self._is_given(node.args[0]):  # interpolation must not move its switch
            side = self.replaced(If(node.args[0], 1, -1))
            self._sides.add(side)
            return If(side, *map(self.replaced, node.args[1:]))
        return node.func(*map(self.replaced, node.args))

    def without_piecewise_polynomials(self, replaced: Expr) -> Expr:
        """A sum without the terms that are polynomials on either side of each given switch, as materials make them."""

        def merged(term: Expr) -> Expr:
            """With each such switch as a sum of its branches, whose degree is that of the higher."""
            return term.replace(
                lambda node: isinstance(node, If) and node.args[0] in self._sides,
                lambda node: sympy.Dummy() * node.args[1] + sympy.Dummy() * node.args[2],
            )

        leaves = frozenset(self.names.values())
        return sympy.Add(*(term for term in sympy.Add.make_args(replaced) if not is_low_degree(merged(term), leaves)))

    def _is_given(self, node: Expr) -> bool:
        """Whether a term is data: free of the solution, and not a function of both the run and the place."""
        moves = node.has(*self._coordinates) and node.has(*self._varying)
        return not (moves or jet_variables(node) or node.has(Series))

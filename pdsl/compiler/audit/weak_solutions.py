"""The audit of an answer that has jumps: is it a weak solution of the equations as written?

Each equation is integrated against smooth test functions, over space and time. A jump then passes only if it moves at
the speed that Rankine and Hugoniot's condition gives it (LeVeque, Finite Volume Methods for Hyperbolic Problems,
Cambridge, 2002, chapter 11). Only the answer's values are read, and nothing of the scheme or of its fluxes.

The sums are taken on a lattice. An equation that seems to fail is tried on finer ones, and is defective only if the
failure persists unchanged. The companion is the solution on a coarser grid. A jet variable is a field or one of its
derivatives.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from pdsl.compiler.audit.answer import EXPLAINED, Answer
from pdsl.compiler.audit.defect import Defect, out_of_balance
from pdsl.compiler.audit.lattice_terms import LatticeTerms
from pdsl.compiler.discontinuities.breaks import nudge
from pdsl.compiler.lengthscales.features import feature_edges
from pdsl.fields.base import Floats
from pdsl.language.statement import TIME, Relation
from pdsl.language.symbols import jet_variables, partial
from pdsl.numerics.point_sets import kronecker_points

# Nodes along each axis of space, and along time, in each lattice. By the number of axes of space.
_LATTICES = {
    1: ((160, 80), (640, 200), (4000, 400)),
    2: ((32, 20), (64, 40), (150, 70)),
    3: ((12, 10), (22, 16), (36, 28)),
}
_TESTS = {1: 5, 2: 3, 3: 2}  # test functions along each coordinate, each of which overlaps its neighbours by half
_JITTER = 0.6  # of the nodes' spacing, so that no front keeps in step with them
# Of the size of an equation's terms. A jump that is too fast by twice this share leaves as much.
_LEAST_DEFECT = 0.005
_PERSISTENT = 2.0  # times the change from the lattice before, which is allowed for the error of the sums


class _Lattice:
    """One lattice, with the answer and its companion on it, and the test functions."""

    def __init__(self, answer: Answer, counts: Sequence[int]) -> None:
        statement = answer.statement
        self._answer = answer
        self._lines = []
        self._tests = []  # for each axis, as (functions, nodes), times the nodes' weights
        self.supports: dict[str, Floats] = {}  # the two ends of each test function
        tests = _TESTS[len(statement.space)]
        features = feature_edges(statement)
        for name in statement.coordinates:
            # Equal shares of the nodes are spread evenly, as the cells are, and as the data's features are.
            parts = [np.array(statement.domain[name]), next(iter(answer.fields.values())).breaks(name), features[name]]
            cells = np.unique(np.concatenate(parts))
            marks = np.mean([np.interp(cells, own, np.linspace(0, 1, len(own))) for own in parts], axis=0)
            count = counts[name == TIME]
            shares = (np.arange(1, count) + _JITTER * (kronecker_points(count - 1, 1)[:, 0] - 0.5)) / count
            step = nudge(cells[0], cells[-1])
            line = np.union1d(np.interp(shares, marks, cells), [cells[0] + step, cells[-1] - step])
            phases = np.interp(line, cells, marks) * (tests + 1) - np.arange(1, tests + 1)[:, None]
            weights = np.convolve(np.diff(line), [0.5, 0.5])
            self._lines.append(line)
            self._tests.append(np.cos(np.pi / 2 * phases.clip(-1, 1)) ** 2 * (np.abs(phases) < 1) * weights)
            ends = np.interp(np.linspace(0, 1, tests + 2), marks, cells)
            self.supports[name] = np.column_stack([ends[:-2], ends[2:]])
        self._ours = LatticeTerms(statement, answer.fields, self._lines)

    @cached_property
    def _theirs(self) -> LatticeTerms:
        return LatticeTerms(self._answer.statement, self._answer.companion, self._lines)

    def _tested(self, values: Floats) -> Floats:
        """The integral against each test function, with an axis for each coordinate."""
        for tests in self._tests:
            values = np.tensordot(values, tests, (0, 1))
        return values

    def balance(self, equation: Relation) -> tuple[Floats, Floats, Floats]:
        """For each test function: the equation's integral, that of its terms' sizes, and what tol allows it."""
        answer = self._answer
        terms = self._ours.terms(equation.written)
        sizes = self._tested(sum(map(np.abs, terms), np.zeros(())))
        # An error of tol that comes and goes within a test function changes a rate by so much.
        duration = np.diff(self.supports[TIME]).min() / 2
        jets = jet_variables(equation.residual)
        allowed = _LEAST_DEFECT * sizes
        for jet in [jet for jet in jets if jet.order(TIME)] or jets:
            slopes = self._ours.values(partial(equation.residual, jet.symbol))
            change = answer.tol * answer.scales[jet.field] / duration ** jet.order(TIME)
            allowed += change * self._tested(np.abs(slopes))
        return self._tested(sum(terms, np.zeros(()))), sizes, allowed

    def of_the_companion(self, equation: Relation) -> Floats:
        return self._tested(sum(self._theirs.terms(equation.written), np.zeros(())))


def weak_defects(answer: Answer) -> list[Defect]:
    """The equations of which the answer is no weak solution."""
    statement = answer.statement
    suspects: dict[int, Floats | None] = dict.fromkeys(range(len(statement.equations)))  # their last integrals
    defects: list[Defect] = []
    for counts in _LATTICES[len(statement.space)]:
        if not suspects:
            break
        lattice = _Lattice(answer, counts)
        defects = []
        for index, earlier in list(suspects.items()):
            answer.tick()
            equation = statement.equations[index]
            integrals, sizes, allowed = lattice.balance(equation)
            if (np.abs(integrals) > allowed).any():
                allowed += EXPLAINED * np.abs(integrals - lattice.of_the_companion(equation))
            if not (np.abs(integrals) > allowed).any():
                del suspects[index]
                continue
            suspects[index] = integrals
            excess = np.abs(integrals) - allowed - _PERSISTENT * np.abs(integrals - (0 if earlier is None else earlier))
            worst = np.unravel_index(excess.argmax(), excess.shape)
            if excess[worst] > 0:
                cells = {name: lattice.supports[name][[at]] for name, at in zip(statement.coordinates, worst)}
                size = max(abs(integrals[worst]) / sizes[worst], 2 * answer.tol)  # so that it is not accepted
                defects.append(out_of_balance(equation, size, cells))
    return defects

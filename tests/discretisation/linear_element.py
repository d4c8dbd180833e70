"""A Galerkin method with hat functions on an interval, written against the `Discretisation` interface alone.

It takes one equation c + diff(q, x) = 0, where c and q may depend on x, t, u, u_x and rates of u, with a condition on
the value of u at each end.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import sympy
from scipy import sparse

from pdsl.compiler.plan import plan_of
from pdsl.fields.axes import CellAxis
from pdsl.fields.grid import GridField
from pdsl.kernel.evaluator import Kernel
from pdsl.language.symbols import Diff, JetVariable, partial, symbol
from pdsl.solvers import ClassicalSolver, Discretisation, SparseLinearisation

GAUSS = (-(3**-0.5), 3**-0.5)
CURVATURE = JetVariable("u", ("x", "x")).symbol
VARIABLES = [JetVariable("u", derivative).symbol for derivative in (("x",), (), ("t",))]


@dataclass(frozen=True)
class LinearElements(ClassicalSolver):
    name = "p1"

    def objection(self, statement):
        return None if statement.fields.keys() == {"u"} and statement.space == ("x",) else "it needs one field u of x"

    def discretise(self, statement, tol, varying=()):
        written = statement.equations[0].written
        fluxes = {term: term.args[0] for term in written.atoms(Diff)} | {CURVATURE: VARIABLES[0]}
        source = written.xreplace(dict.fromkeys(fluxes, sympy.S.Zero))
        flux = (written - source).xreplace(fluxes)
        ends = sorted((c for c in statement.conditions if "x" in c.fixed), key=lambda c: c.fixed["x"])
        terms = [source, flux, *(end.residual for end in ends)]
        terms += [partial(term, variable) for variable in VARIABLES for term in terms[:4]]
        kernel = Kernel(statement, terms, [symbol("x"), symbol("t"), *VARIABLES])
        return HatFunctions(plan_of(statement), kernel, np.linspace(*statement.domain["x"], 9))


@dataclass(frozen=True, eq=False)
class HatFunctions(Discretisation):
    plan: object
    kernel: Kernel  # the source, the flux and the two conditions, and then their derivatives by each of VARIABLES
    nodes: np.ndarray

    columns = property(lambda self: {"u": slice(0, len(self.nodes))})
    shares = property(lambda self: np.convolve(np.diff(self.nodes), [0.5, 0.5]) / np.ptp(self.nodes))
    mass = property(lambda self: self._tests[0] @ self._trials[1])

    @cached_property
    def _points(self):
        """Two Gauss points in each element, and the ends."""
        return np.append(CellAxis(self.nodes, GAUSS).points, self.nodes[[0, -1]])

    @cached_property
    def _trials(self):
        """Matrices that give u_x, u and (from the rates) u_t at the points."""
        return [self.observe(JetVariable("u", derivative), {"x": self._points}) for derivative in (("x",), (), ())]

    @cached_property
    def _tests(self):
        """Matrices that take the source, the flux and each condition at the points to the rows."""
        weights = sparse.diags_array(np.append(CellAxis(self.nodes, GAUSS).quadrature, [0, 0]))
        inner = sparse.diags_array(np.pad(np.ones(self.size - 2), 1))
        shape = self.size, len(self._points)
        ends = [
            sparse.csr_array(([1.0], ([row], [shape[1] - back])), shape) for row, back in ((0, 2), (shape[0] - 1, 1))
        ]
        return [inner @ self._trials[1].T @ weights, -inner @ self._trials[0].T @ weights, *ends]

    def _terms(self, point):
        """All of the kernel's values at one member of a batch, as (4, 4, points)."""
        states = [point.states[order][0] if order < len(point.states) else 0 * self.nodes for order in (0, 0, 1)]
        inputs = [trial @ state for trial, state in zip(self._trials, states)]
        values = self.kernel(self._points, point.time, *inputs, parameters=point.parameters)
        return np.reshape([value + 0 * self._points for value in values], (4, 4, -1))

    def residual(self, point):
        members = [self._terms(point.member(index))[0] for index in range(len(point.states[0]))]
        return np.array([sum(test @ term for test, term in zip(self._tests, terms)) for terms in members])

    def linearise(self, point):
        matrices = []
        for index in range(len(point.states[0])):
            by_slope, by_value, by_rate = (
                sum(test * term for test, term in zip(self._tests, terms)) @ trial
                for terms, trial in zip(self._terms(point.member(index))[1:], self._trials)
            )
            matrices.append([by_slope + by_value, by_rate][: len(point.states)])
        return SparseLinearisation(self, point, matrices)

    def interpolate(self, name, function):
        return function({"x": self.nodes})

    def observe(self, jet, points):
        cells, weights = CellAxis(self.nodes, (-1.0, 1.0)).weights(points["x"], len(jet.derivative))
        places = np.repeat(np.arange(len(cells)), 2), np.add.outer(cells, [0, 1]).ravel()
        return sparse.csr_array((weights.ravel(), places), (len(cells), self.size))

    def fields(self, states, steps=None):
        by_element = np.repeat(states.T, 2, axis=0)[1:-1]
        axes = [CellAxis(self.nodes, (-1.0, 1.0)), *([steps] if steps else [])]
        return {"u": GridField(self.plan.statement.fields["u"], axes, by_element)}

    def indicators(self, states, allowed):
        """An element leaves out h^2 u_xx / sqrt(120), and the jumps of the slope at its ends give u_xx."""
        widths = np.diff(self.nodes)
        jumps = np.mean(np.diff(np.diff(states) / widths) ** 2, axis=0)
        return {
            "x": np.convolve(np.pad(jumps, 1, "edge"), [0.5, 0.5], "valid")
            * widths**3
            / widths.sum()
            / 120
            / allowed[0] ** 2
        }

    def refined(self, indicators):
        shares = indicators["x"]
        return self._bisected(shares > shares.max() / 16) if shares.sum() > 1 else None

    def finer(self, smooth=True):
        return self._bisected(slice(None))

    def _bisected(self, elements):
        return replace(self, nodes=np.union1d(self.nodes, (self.nodes[1:] + self.nodes[:-1])[elements] / 2))

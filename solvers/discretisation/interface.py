"""The seam: discrete equations F(t, y, y′, …; p) = 0 on one mesh, as every classical solver sees them.

A new discretisation implements the abstract methods of `Discretisation`. Its other methods have defaults that are built
from those, which it may override to be quicker or to know more. A scheme that brings its own steps implements
`fully_discrete.py` instead.

Arrays of states are (batch, unknowns). The unknowns of one field are contiguous, in the order of `plan.fields`.

A `Point` is not a place: it holds a batch of states and their time derivatives, each as (batch, unknowns), with their
times and parameters. A march is an integration in time, or along the coordinate that plays its part. The `plan` pairs
each field with its equation, and its `grid` names the coordinates that the mesh spans. A pass is one solve of the whole
problem at one accuracy, and `level` holds its settings. A jet variable is a field or one of its derivatives, taken as a
symbol. Sites are points inside the domain at which expressions can be sampled. A field's deviation is its RMS about its
mean. The audit tests an answer against the equations as stated, and a defect is a place where it fails.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sympy import Expr

from pdsl.compiler.audit.defect import Defect
from pdsl.compiler.discontinuities.branch_points import singular_places
from pdsl.compiler.discontinuities.breaks import Switch, all_switches
from pdsl.compiler.plan import Plan
from pdsl.compiler.point import Point
from pdsl.fields.axes import CellAxis
from pdsl.fields.base import Field, Floats
from pdsl.language.symbols import JetVariable, nonlocal_terms
from pdsl.numerics.polynomials import Nodes
from pdsl.solvers.discretisation.base import BaseDiscretisation
from pdsl.solvers.discretisation.batched import BatchedEquations
from pdsl.solvers.discretisation.initial_state import write_start
from pdsl.solvers.discretisation.level import Level
from pdsl.solvers.discretisation.linear_solver import LinearSolver
from pdsl.solvers.discretisation.parameter_derivatives import ParameterJacobian
from pdsl.solvers.discretisation.sampling import Points, PointSampler, SiteGroup, Sites, SiteSampler, default_sites
from pdsl.solvers.discretisation.term_sites import TermSites, input_ranges

if TYPE_CHECKING:
    from pdsl.solvers.discretisation.linearisation import Linearisation

Flags = NDArray[np.bool_]

# Error indicators, by family of cells: the elements of a mesh, or the intervals along each axis of a grid.
# Each is the squared share of the allowed error that its cell leaves out, so a family that sums to one is just enough.
Indicators = Mapping[str, Floats]
Unresolved = Mapping[str, Flags]  # by the same families, and under the marched coordinate for the step itself

_UNRESOLVED = 1e5  # the indicator of a cell that hides something: large enough to have it cut at once
_CACHED_VALUES = 30_000  # of an array that fits in a core's own cache


class Discretisation(BaseDiscretisation):
    """The equations of a plan on one mesh, which the shared solvers iterate on and step in time."""

    plan: Plan
    columns: Mapping[str, slice]  # the unknowns of each of `plan.fields`

    is_nodal = True  # whether the unknowns are values of the fields, and not coefficients of a hierarchical basis
    stages = (6, 8)  # of the Radau steps in the first pass and in later ones. They must be even.
    has_pressure = False  # whether a constraint binds fields that have rates, so that the equations are of index two
    has_nonlocal = False  # whether integrals couple unknowns beyond what a linearisation's `matrices` show
    has_costly_steps = False  # whether the factorisations of a step outweigh all else, so that a march should save them

    # What every discretisation must offer

    @abstractmethod
    def residual(self, point: Point) -> Any:
        """F, as (batch, unknowns). An equation's rows keep the sign of its residual, and are weighted as in `mass`."""

    @abstractmethod
    def linearise(self, point: Point) -> Linearisation:
        """The derivatives of F by y, y′, … at each member of the batch."""

    @property
    @abstractmethod
    def mass(self) -> sparse.csr_array:
        """Takes a state to the rows that each field's value would add to its own equation.

        The rows of constraints, such as values on the boundary, are empty.
        """

    @property
    @abstractmethod
    def shares(self) -> Floats:
        """Each unknown's weight in the mean square of its field, as (unknowns,). A field's weights sum to one."""

    @abstractmethod
    def interpolate(self, name: str, function: Callable[[Points], Floats]) -> Floats:
        """One field's unknowns that represent a function of flat arrays of its coordinates, given by name."""

    @abstractmethod
    def observe(self, jet: JetVariable, points: Points) -> sparse.csr_array:
        """The matrix that takes a state to a field's derivative in space, at points given as flat arrays by name."""

    @abstractmethod
    def fields(self, states: Floats, steps: CellAxis | None = None) -> dict[str, Field]:
        """The fields of one steady state, or of a march whose `states` are at the nodes of `steps`."""

    @abstractmethod
    def indicators(self, states: Floats, allowed: Floats) -> Indicators:
        """Each cell's squared error indicator for these states, over the square of the RMS error `allowed` by field."""

    @abstractmethod
    def refined(self, indicators: Indicators) -> Self | None:
        """The equations on a mesh whose worst cells are refined.

        None if the indicators sum to less than one, or if nothing can be made finer.
        """

    @abstractmethod
    def finer(self, smooth: bool = True) -> Self:
        """The equations on a mesh that is finer everywhere, so that the error falls by half at least.

        Raising the degree will do if the solution is `smooth`.
        """

    # States

    @cached_property
    def size(self) -> int:
        return max(part.stop for part in self.columns.values())

    @cached_property
    def linear(self) -> bool:
        """Whether F is affine in the states."""
        return self.plan.is_linear

    @cached_property
    def has_constant_jacobian(self) -> bool:
        """Whether F is linear, with coefficients that do not change along the march."""
        return self.linear and not self.plan.has_varying_coefficients

    @cached_property
    def starts(self) -> NDArray[np.intp]:
        """The first unknown of each field."""
        return np.array([part.start for part in self.columns.values()])

    def spread(self, by_field: Floats | Mapping[str, float]) -> Floats:
        """Repeats one number per field for each of its unknowns, as to scale them."""
        if isinstance(by_field, Mapping):
            by_field = np.array([by_field.get(name, 0.0) for name in self.columns])
        return np.asarray(by_field).repeat(self._counts)

    @cached_property
    def _counts(self) -> NDArray[np.intp]:
        """The number of unknowns of each field."""
        return np.array([part.stop - part.start for part in self.columns.values()])

    def uniform(self, by_field: Floats | Mapping[str, float]) -> Floats:
        """The state in which each field has that value everywhere."""
        return self.spread(by_field) if self.is_nodal else self.spread(by_field) * self._ones

    @cached_property
    def _ones(self) -> Floats:
        """The state in which every field is one."""
        return self.state_of(dict.fromkeys(self.columns, lambda points: 1.0))[0]

    def means(self, states: Floats) -> Floats:
        """Each field's mean over the batch and the domain. Override it unless the basis is nodal."""
        return np.add.reduceat(states.sum(axis=0) * self.shares, self.starts) / len(states)

    def norms(self, states: Floats) -> Floats:
        """Each field's root mean square over the batch and the domain."""
        is_large = states.size > _CACHED_VALUES  # then a temporary array costs more than the call of einsum does
        squares = (np.einsum("bu,bu->u", states, states) if is_large else np.add.reduce(states * states)) / len(states)
        return np.sqrt(np.add.reduceat(squares * self.shares, self.starts) if self.plan.grid else squares)

    def deviations(self, states: Floats) -> Floats:
        """Each field's root mean square about its mean."""
        return self.norms(states - self.uniform(self.means(states)))

    def state_of(self, functions: Mapping[str, Callable[[Points], Any]]) -> Floats:
        """The batch of one state that represents these functions, by field. The other fields are zero."""
        state = np.zeros((1, self.size))
        for name, function in functions.items():
            state[0, self.columns[name]] = self.interpolate(name, partial(_at_every_point, function))
        return state

    def transfer(self, states: Floats, other: Self) -> Floats:
        """States from another mesh, on this one."""

        def values(name: str, state: Floats, points: Points) -> Floats:
            return other.observe(JetVariable(name), points) @ state

        return np.vstack([self.state_of({n: partial(values, n, state) for n in self.columns}) for state in states])

    def start(self, point: Point) -> None:
        """Writes the guesses and the initial conditions into the point's states."""
        write_start(self, point)

    def initial(self, time: Any, parameters: Mapping[str, Any] | None = None, runs: int = 1) -> list[Any]:
        """The state from which a march starts, and its lower derivatives, each as (runs, unknowns)."""
        assert self.plan.march
        states = [np.zeros((runs, self.size)) for _ in range(self.plan.march.depth + 1)]
        self.start(Point(states, time, parameters))
        return states[:-1]

    def states_in(self, fields: Mapping[str, Field], times: Floats) -> Floats | None:
        """An earlier march's states at these times, as guesses for a step. None where that is not worth its cost."""
        return None

    @cached_property
    def parameter_jacobian(self) -> ParameterJacobian:
        """The derivatives of F and of the initial state by the unknowns of a fit. By default they are differences."""
        return ParameterJacobian(self)

    # Rows

    def weighted(self, factors: Floats, states: Floats) -> Floats:
        """The product of `mass` with the states, each field times its factor."""
        return np.asarray((self.mass @ (states * self.spread(factors)).T).T)

    @cached_property
    def is_constraint(self) -> Flags:
        """Which rows hold a condition in place of an equation."""
        return np.asarray(abs(self.mass).sum(axis=1) == 0)

    @cached_property
    def has_rate(self) -> Flags:
        """Which unknowns an equation differentiates along the march. The others follow from constraints."""
        orders = self.plan.march.orders if self.plan.march else {}
        return np.asarray((self.spread(orders) > 0) & ~self.is_constraint)

    def linear_solver(self, level: Level) -> LinearSolver:
        """What inverts this discretisation's linearisations, on this mesh and on its refinements."""
        return LinearSolver(level)

    # The equations as written, at sites inside the domain. Checks of poles and of stability read them there.

    @cached_property
    def sites(self) -> Sites:
        """The points at which the equations are sampled."""
        return default_sites(self.plan)

    def sampler(self, expressions: Sequence[Expr], pointwise: bool = True) -> SiteSampler:
        """Evaluates expressions of the fields at the sites, or just once if they do not depend on the place."""
        return PointSampler(self, expressions, self.sites.points if pointwise else {})

    @cached_property
    def site_groups(self) -> list[SiteGroup]:
        """The residuals, grouped by the sites at which they can be sampled. By default they are the equations alone."""
        local = {name: field for name, field in self.plan.fields.items() if not nonlocal_terms(field.residual)}
        return [SiteGroup(tuple(field.residual for field in local.values()), tuple(local), self.cached_sampler)]

    def site_values(self, states: Floats) -> list[Floats]:
        """Each field's values at its equation's sites."""
        march = self.plan.march
        sampler = self.cached_sampler(tuple(JetVariable(name).symbol for name in self.columns))
        return sampler.values(Point([states], march.start if march else 0.0))

    @cached_property
    def cached_sampler(self) -> Callable[[tuple[Expr, ...]], SiteSampler]:
        """Like `sampler`, but each is made only once."""
        return cache(self.sampler)

    # Adaptivity beyond the indicators. Each default is safe, and an override saves passes.

    def for_pass(self, level: Level, earlier: Mapping[str, Field] | None) -> Self:
        """The discretisation that a pass starts from, where the equations or the mesh depend on the pass's target.

        `earlier` holds the fields of the pass before, if there was one.
        """
        return self

    def with_mesh_of(self, other: Self) -> Self:
        """These equations on the mesh of another, which undoes any change that `for_pass` made to them."""
        return other

    def free_to_adapt(self, target: float) -> Self:
        """A first mesh for an adaptive pass, if the user's options have fixed this one's order."""
        return self

    def after_pass(self, fields: Mapping[str, Field], has_compared: bool) -> Self:
        """The equations on a mesh refined at what a pass's `fields` show and no indicator does, such as a kink.

        It is called when a pass was not accepted. A first pass never is, since it has nothing to be compared with.
        `has_compared` says that two passes have been compared and were not good enough, which justifies costlier
        refinement.
        """
        return self

    def graded_for_layers(self, point: Point) -> Self | None:
        """Graded toward the boundary layers that the equations' coefficients make possible, if there are any."""
        return None

    def after_failure(self, adaptive: bool) -> Self:
        """The mesh to try when Newton's method finds no solution on this one."""
        return self.finer(smooth=False)

    def at_defects(self, defects: Sequence[Defect]) -> Self:
        """Finer where the audit has found these."""
        return self.finer(smooth=False)

    def resolving(self, waves: Mapping[str, float], places: Mapping[str, Floats] | None = None) -> Self:
        """Fine enough for so many waves across the domain along each coordinate, at least at these places.

        It returns the equations on such a mesh. This default ignores `places`, and refines everywhere.
        """
        # A polynomial needs about pi nodes to a wave.
        needed = len(self.columns) * (np.pi * max(waves.values(), default=0.0)) ** len(self.plan.grid)
        found = self
        while found.size < needed:
            found = found.finer(smooth=False)
        return found

    def unresolved(self, point: Point, stages: Nodes | None = None) -> Unresolved:
        """The cells in which a term of the solution does something that the rows do not see, such as a narrow peak.

        With `stages` the batch is those of a step, which may be unresolved itself.
        """
        return {}

    def unresolved_at_start(self, point: Point) -> Unresolved:
        """The cells in which a term of the initial conditions does something that the nodes do not see."""
        return {}

    def ripples(self, states: Floats, allowed: Floats) -> Indicators:
        """Indicators of the cells whose own error is beyond what is allowed, however small those cells are."""
        return {}

    def spacing(self, coordinate: str) -> float:
        """A measure of the finest cell along a coordinate, whose collapse shows a shock."""
        return float(self.size ** (-1 / len(self.plan.grid)))

    # Batches: many runs on one mesh

    def batched(self, level: Level) -> BatchedEquations:
        """What evaluates and solves these equations for the runs of a batch."""
        return BatchedEquations(self, level)

    def term_sites(self, inputs: tuple[Expr, ...]) -> TermSites | None:
        """Where to look for the peaks and poles of terms that have these inputs. None if there is no way to."""
        return input_ranges(self, inputs)

    # What the error estimate must allow for

    def unfitted_switches(self) -> list[Switch]:
        """The jumps and kinks that may lie inside cells, and make the error erratic."""
        statement = self.plan.statement
        return [switch for switch in all_switches(statement) if switch.along(statement) is None]

    @property
    def has_singular_data(self) -> bool:
        """Whether the data have a branch point at which the error falls only slowly from pass to pass."""
        return any(singular_places(self.plan.statement).values())

    def has_singular_corners(self, fields: Mapping[str, Field], lasting: bool = False) -> bool:
        """Whether these fields show a corner at which the error falls only slowly; with `lasting`, late in a march."""
        return False

    # Keeping and reusing results

    def without_caches(self) -> Self:
        """An equal discretisation that holds nothing large, to keep beside old states."""
        return self

    def state_in(self, fields: Mapping[str, Field]) -> Floats:
        """The steady state that these fields were made from."""

        def values(field: Field, points: Points) -> Floats:
            return field.at([points[name] for name in field.coordinates])

        return self.state_of({name: partial(values, field) for name, field in fields.items()})


def _at_every_point(function: Callable[[Points], Any], points: Points) -> Floats:
    """The function's values, even if it returns one number for them all."""
    count = max(map(len, points.values()), default=1)
    return np.broadcast_to(np.ravel(function(points)), count).astype(float)


def with_unresolved(indicators: Indicators, unresolved: Unresolved) -> Indicators:
    """The indicators, raised so far in each unresolved cell that refinement will cut it."""
    raised = {name: indicators.get(name, 0.0) + _UNRESOLVED * cells for name, cells in unresolved.items()}
    return {**indicators, **raised}

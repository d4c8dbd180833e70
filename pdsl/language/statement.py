"""The Statement: a checked, immutable problem, which everything after the parser works from.

The box is the product of the coordinates' intervals. A region is an inequality that cuts the domain
out of it. A part is a named subdomain, such as one material. A level is a level-set function: a comparison holds
where its level is positive. `If(level, a, b)` is a where the expression `level` is positive, and b elsewhere. A jet
variable is the symbol for a field or one of its derivatives. The coordinates of a `family` only index independent
solutions. An unknown is fitted to data, and readings are the measured values.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from sympy import Expr, Float, S, pi

from pdsl.language.errors import Origin
from pdsl.language.impulses import holds_point_source
from pdsl.language.kinds import ProblemKind
from pdsl.language.readings import Readings
from pdsl.language.symbols import JetVariable, jet_variables, symbol, symbols_in

if TYPE_CHECKING:  # only a problem with a mesh waits for its readers to be imported
    from pdsl.geometry import Shape

TIME = "t"
BOUNDARY = "boundary"
BOX = "box"
NEARNESS = 1e-9  # a point this close to the domain, relative to its size, counts as inside
_LARGEST_SHARE = 0.9  # of half a range, by which a function starts off its middle; tanh still has slope 0.19 there

Value = TypeVar("Value")


class Frozen(dict[str, Value]):
    """A dict that cannot be changed. Unlike a mapping proxy, it can be pickled and written as JSON."""

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("a problem cannot be changed; use problem.replace(...)")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return Frozen, (dict(self),)


@dataclass(frozen=True)
class Relation:
    """An equation or a condition, as `residual = 0`.

    It holds at the `fixed` coordinates, over the `free` ones, wherever `where` (an `If` of 1 and 0) is 1. A coordinate
    that is neither does not enter, except through `JetVariable.at`. Fixed coordinates stay in the residual as
    symbols, and its jet variables have an `at` only where they differ from the place. An equation fixes nothing.
    `on boundary` and `on box` give one relation per face, and a line of vectors or tensors one per `component`.

    A relation with a `surface` has all of space free. The surface is the boundary of a region, a mesh's named surface,
    `BOUNDARY` for all that bounds a mesh, or the boundary of a part inside the domain (`Statement.is_interface`).
    There `written` holds the symbols `normal(x)`. So does `residual` on a mesh; elsewhere it has the level's gradient.
    On the boundary of a part, the normal points out of the part, and coefficients are those just inside it.

    On a surface, each comparison of `where` is moved by `NEARNESS` of the domain's size, so that a face which lies on
    the level is taken in by <= and left out by <. `cuts` has the levels as they were written, to split the place by.
    """

    residual: Expr
    written: Expr  # the residual with its `Diff`s unexpanded
    free: tuple[str, ...]
    fixed: Mapping[str, float]
    where: Expr
    surface: str | None
    origin: Origin
    component: tuple[str, ...] = ()  # the coordinates that name it within a tensor, and then any 're' or 'im'
    cuts: tuple[Expr, ...] = ()

    @classmethod
    def over(cls, free: tuple[str, ...], residual: Expr, origin: Origin) -> "Relation":
        """The relation `residual = 0` all over these coordinates, with none fixed and no derivative left unexpanded."""
        return cls(residual, residual, free, Frozen(), S.One, None, origin)


@dataclass(frozen=True)
class StateEvent:
    """At each instant when `level` turns positive, every jet variable in `assignments` takes its value, all at once.

    The level varies with t alone. The values read the state just before. A jet variable on the left is a field or one
    of its derivatives by t, of lower order than the equations have.
    """

    level: Expr
    assignments: tuple[tuple[JetVariable, Expr], ...]
    origin: Origin


@dataclass(frozen=True)
class Table:
    """A measured curve, interpolated linearly. `points` increase strictly.

    A table of several arguments is several of these under one name, as `symbols.Multilinear` explains.
    """

    name: str
    points: tuple[float, ...]
    values: tuple[float, ...]


@dataclass(frozen=True)
class Unknown:
    """A constant, or a function `of` coordinates or fields. Without a range, the bounds are infinite.

    `logarithmic` says that the range spans decades, so that it is handled in logarithms. `length` is the correlation
    length of random draws of a function, which a fit does not use.
    """

    name: str
    guess: float
    lower: float
    upper: float
    logarithmic: bool
    of: tuple[str, ...]
    length: float | None
    origin: Origin
    prior: tuple[float, float] | None = None  # the mean and the standard deviation of a Gaussian

    @property
    def bounded(self) -> bool:
        return math.isfinite(self.lower)

    @property
    def band(self) -> tuple[float, float]:
        """The middle and the half width of the range, in logarithms if it spans decades."""
        lower, upper = (math.log(bound) if self.logarithmic else bound for bound in (self.lower, self.upper))
        return (lower + upper) / 2, (upper - lower) / 2

    @property
    def offset(self) -> float:
        """The number whose tanh is the guess's position in the range, scaled to run from -1 to 1.

        An unknown function is `middle + half*tanh(offset + series)`, so that it stays in its range. The position is
        clipped, since much nearer to a bound the function could hardly move.
        """
        middle, half = self.band
        share = ((math.log(self.guess) if self.logarithmic else self.guess) - middle) / half
        return math.atanh(max(-_LARGEST_SHARE, min(_LARGEST_SHARE, share)))


@dataclass(frozen=True, eq=False)
class Statement:
    """Expressions are made of `symbols.py`'s primitives, with parameters left as symbols and `define` substituted."""

    domain: Mapping[str, tuple[float, float]]
    family: tuple[str, ...]
    periodic: tuple[str, ...]
    system: str  # cartesian, cylindrical or spherical; vector operators are already written out
    regions: Mapping[str, Expr]  # functions of the coordinates that are positive inside and zero on the boundary
    fields: Mapping[str, tuple[str, ...]]  # each field's coordinates, in the domain's order
    parameters: Mapping[str, float]
    tables: tuple[Table, ...]
    equations: tuple[Relation, ...]
    conditions: tuple[Relation, ...]
    guess: Mapping[str, Expr]
    exact: Mapping[str, Expr]
    name: str
    description: str
    source: Mapping[str, Any]  # the canonical form: JSON of the file's keys, tables included, that gives this again
    unknowns: Mapping[str, Unknown] = field(default_factory=Frozen)  # the constants are also among the parameters
    placing: tuple[str, ...] = ()  # the unknowns that set a bound or a place, and so were used as numbers
    expansions: Mapping[str, Any] = field(default_factory=Frozen)  # of unknown functions; one left out is its guess
    data: Readings | None = None  # not part of `source`
    observed: tuple[str, ...] = ()  # the columns of the data that hold readings
    noise: Mapping[str, Expr] = field(default_factory=Frozen)  # a column's own symbol is its fitted value
    inputs: tuple[Path, ...] = ()  # the files that it was read from; not part of `source`, so never saved
    mesh: "Shape | None" = None  # its extent is the domain along x, y and z, and there are no regions
    # The defined inequalities of space alone, and a mesh's volumes, each as a level that is positive inside.
    parts: Mapping[str, Expr] = field(default_factory=Frozen)
    # The defined vectors and tensors, expanded: a tuple of components, or of rows, in the order of `space`.
    tensors: Mapping[str, tuple[Any, ...]] = field(default_factory=Frozen)
    units: Mapping[str, str] = field(default_factory=Frozen)  # what names are counted in; all fit one coherent system
    notes: tuple[str, ...] = ()  # sentences for the summary, on how an impulse has been read
    eigenvalue: str | None = None  # also among the parameters, where its value only stands in
    events: tuple[StateEvent, ...] = ()
    # The earlier time, such as t - tau, at which a jet variable is taken, by the name in `JetVariable.delay`.
    delays: Mapping[str, Expr] = field(default_factory=Frozen)
    history: Mapping[str, Expr] = field(default_factory=Frozen)  # of each field that a delay reads before t starts
    # The lower and upper bound of each coordinate of which one moves, as expressions of t and of fields of t alone.
    # In `domain`, `Relation.fixed` and `JetVariable.at`, an infinity stands for a bound that moves.
    moving: Mapping[str, tuple[Expr, Expr]] = field(default_factory=Frozen)
    # Which of its two ends were written as inf, for each coordinate with such an end. `domain` has them cut off.
    infinite: Mapping[str, tuple[bool, bool]] = field(default_factory=Frozen)
    # The two members of `fields` that are the real and the imaginary part of each complex field.
    complex_fields: Mapping[str, tuple[str, str]] = field(default_factory=Frozen)

    @cached_property
    def kinds(self) -> tuple[ProblemKind, ...]:
        """The special kinds that the problem holds. Complex fields are not one, since their parts are plain fields."""
        held = {
            ProblemKind.EIGENVALUE: self.eigenvalue,
            ProblemKind.EVENTS: self.events,
            ProblemKind.DELAY: self.delays,
            ProblemKind.MOVING_BOUND: self.moving,
            ProblemKind.POINT_SOURCE: any(holds_point_source(e.written, self.space) for e in self.equations),
        }
        return tuple(kind for kind, is_held in held.items() if is_held)

    @cached_property
    def functions(self) -> tuple[str, ...]:
        """The names of the unknowns that are functions."""
        return tuple(name for name, unknown in self.unknowns.items() if unknown.of)

    @property
    def coordinates(self) -> tuple[str, ...]:
        return tuple(self.domain)

    @cached_property
    def space(self) -> tuple[str, ...]:
        """The coordinates other than time and those of a family."""
        return tuple(name for name in self.domain if name != TIME and name not in self.family)

    @cached_property
    def relations(self) -> tuple[Relation, ...]:
        return self.equations + self.conditions

    @cached_property
    def equations_of(self) -> Mapping[str, list[Relation]]:
        """The equations that hold each field, so that a large system is not searched once for every field."""
        return _by_field(self.fields, self.equations)

    @cached_property
    def conditions_of(self) -> Mapping[str, list[Relation]]:
        """The conditions that hold each field."""
        return _by_field(self.fields, self.conditions)

    @cached_property
    def parameter_values(self) -> Mapping[Expr, Expr]:
        """The number for each parameter's symbol, ready for `xreplace`."""
        return {symbol(name): Float(value) for name, value in self.parameters.items()}

    def with_parameters_of(self, *expressions: Expr) -> "Statement":
        """The statement with only the parameters of these expressions and of its shape, whose points copy quickly."""
        names = {a.name for e in (*expressions, *self.regions.values(), *self.parts.values()) for a in symbols_in(e)}
        return replace(self, parameters=Frozen({n: self.parameters[n] for n in names if n in self.parameters}))

    @property
    def is_box(self) -> bool:
        """Whether the domain is all of its box, and no condition holds on the boundary of a part."""
        return self.mesh is None and not self.regions and not any(c.surface for c in self.conditions)

    @property
    def volume_element(self) -> Expr:
        """The true volume of a unit cell of the coordinates of space. Angles that are left out make the full turn."""
        if self.system == "spherical":
            return 4 * pi * symbol("r") ** 2
        if self.system == "cylindrical":
            return symbol("r") if {"theta", "θ"} & set(self.space) else 2 * pi * symbol("r")
        return S.One

    @property
    def radial_power(self) -> int:
        """The power of r in the volume element."""
        return {"cartesian": 0, "cylindrical": 1, "spherical": 2}[self.system]

    def whole_field(self, name: str) -> str:
        """The complex field of which this is a part, or else the field itself."""
        return next((whole for whole, parts in self.complex_fields.items() if name in parts), name)

    def is_interface(self, surface: str | None) -> bool:
        """Whether this surface is the boundary of a part, which has the domain on both its sides."""
        return surface in self.parts

    def level(self, surface: str) -> Expr | None:
        """The function that is zero on the boundary of a region or a part. A mesh's surfaces have none."""
        return self.regions.get(surface, self.parts.get(surface))

    def length(self, coordinate: str) -> float:
        lower, upper = self.domain[coordinate]
        return upper - lower


def _by_field(fields: Iterable[str], relations: Iterable[Relation]) -> dict[str, list[Relation]]:
    """The relations, in their order, under each field that their residuals hold."""
    found: dict[str, list[Relation]] = {name: [] for name in fields}
    for relation in relations:
        for name in {jet.field for jet in jet_variables(relation.residual)}:
            found.setdefault(name, []).append(relation)
    return found

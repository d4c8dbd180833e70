"""The strains of a nearly incompressible solid, read with the shift that it was solved with.

The plain slopes of its displacement would give a stress that is all error, since a large modulus multiplies them. With
the shift of `weak/incompressibility.py`, any expression of them is as accurate as in an ordinary solid.

A jet variable is a field or one of its derivatives, taken as a plain symbol.
"""

from collections.abc import Mapping
from functools import lru_cache

from sympy import Expr, Float, S

from pdsl.fields.base import Field
from pdsl.fields.displacement import DisplacementField
from pdsl.language.statement import Statement
from pdsl.language.symbols import If, JetVariable, symbol

_ON_AXIS = 1e-30  # of the radius: a distance from the axis at which nothing but a quotient differs from its limit


def strain_shift(statement: Statement, fields: Mapping[str, Field], jet: JetVariable) -> tuple[Expr, dict[str, Field]]:
    """What to add to the plain value of a jet variable, which is mostly zero, and the fields that this is read from.

    The expression is of plain values, at the jet variable's own place and on its own side of any interface.
    """
    if not jet.derivative or not isinstance(fields[jet.field], DisplacementField):
        return S.Zero, {}
    imaginary = {part for _, part in statement.complex_fields.values()}
    components = {
        field.axis: (name, field)
        for name, field in fields.items()
        if isinstance(field, DisplacementField) and (name in imaginary) == (jet.field in imaginary)
    }
    names, own = zip(*(components[axis] for axis in range(len(statement.space))))
    plain = JetVariable(jet.field, jet.derivative)
    gain, pressure = _gain(statement, names, tuple(field.sign for field in own), plain)
    return gain, {**fields, pressure: own[0].pressure}


@lru_cache(maxsize=64)
def _gain(
    statement: Statement, components: tuple[str, ...], signs: tuple[int, ...], jet: JetVariable
) -> tuple[Expr, str]:
    """What the jet variable gains by the shift, and the name of the pressure in that.

    On an axis the hoop strain u/r is read as u_r, which is itself shifted, and the shift there allows for that.
    """
    from pdsl.compiler.weak.incompressibility import NearlyIncompressible
    from pdsl.compiler.weak.plan import weak_plan  # late, so that a solve on a grid never loads it

    solid = NearlyIncompressible(weak_plan(statement), components, signs)
    gain = solid.gain(jet, solid.exact_shift(solid.measure))
    if gain != 0 and statement.system != "cartesian" and statement.domain["r"][0] == 0:
        radius = symbol("r")
        radial = JetVariable(components[statement.space.index("r")])
        limit = solid.measure.xreplace({radial.symbol: radius * radial.differentiated("r").symbol})
        on_axis = solid.gain(jet, solid.exact_shift(limit)).xreplace({radius: Float(_ON_AXIS * statement.length("r"))})
        gain = If(radius, gain, on_axis)
    return gain, solid.pressure

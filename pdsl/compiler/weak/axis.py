"""The fields that must vanish on an axis of symmetry, as a radial displacement or velocity does.

The equation of such a field has a term u/r^2, which nothing else could balance. Galerkin's method alone would make it
only small there, and a hoop strain u/r would then be infinite.

A jet variable is the symbol for a field or one of its derivatives, such as u or u_xx.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from sympy import S

from pdsl.compiler.weak.algebra import jets_in, substitute
from pdsl.compiler.weak.divergence import DivergenceForm
from pdsl.compiler.weak.surfaces import SurfaceSample
from pdsl.language.symbols import JetVariable, partial, symbols_in

_BESIDE = 1e-30  # of the domain: a distance from the axis at which all is lost beside 1/r^2,
_RESOLVED = 1e-9  # or this share of the axis's coordinate, if that is more
_PRESENT = 1e-6  # of the coefficient of u_rr: a term in 1/r^2 that is smaller is rounding


def vanishing_on_axis(forms: Mapping[str, DivergenceForm], axis: SurfaceSample) -> list[str]:
    """The fields that are zero on this piece of an axis. `forms` are their equations."""
    statement = axis.statement
    column = int(np.abs(axis.normals[0]).argmax())
    radius = statement.space[column]
    distance = max(_BESIDE * statement.length(radius), _RESOLVED * abs(axis.points[0, column]))
    beside = replace(axis, points=axis.points - distance * axis.normals.round())
    radial = {vector[column] for vector in statement.tensors.values()}
    found = []
    for name, form in forms.items():
        value = JetVariable(name).symbol
        factor = partial(form.strong, value)
        if factor == 0 or (value in symbols_in(factor) and value not in radial):
            continue  # an angle, with sin(u)/r^2, could as well be pi there
        rest, factor, leading = (
            substitute(part, {value: S.Zero})
            for part in (form.strong, factor, partial(form.strong, JetVariable(name, (radius, radius)).symbol))
        )
        others = [rest, *(partial(rest, jet.symbol) for jet in jets_in(rest))]
        sizes = np.abs(beside.values([[leading, factor, *others]])[:, 0])
        is_present = sizes[:, 1:] * distance**2 > _PRESENT * sizes[:, :1]
        if is_present[:, 0].all() and not is_present[:, 1:].any():
            found.append(name)
    return found

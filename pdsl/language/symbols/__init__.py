"""What every expression of a Statement is made of: jet variables, a few primitives, and their derivatives."""

from pdsl.language.symbols.differentiation import differentiate, expand_derivatives, partial
from pdsl.language.symbols.jets import DELAY, JetVariable, jet_variables, normal, symbol
from pdsl.language.symbols.primitives import (
    RECIPROCALS,
    Convolve,
    Diff,
    Floor,
    If,
    Indicator,
    Integral,
    Lookup,
    Minimum,
    Multilinear,
    Series,
    SpaceIntegral,
    exp,
    is_kink,
    nonlocal_terms,
    outer_derivatives,
)
from pdsl.language.symbols.queries import atoms_in, symbols_in

__all__ = [
    "DELAY",
    "RECIPROCALS",
    "Convolve",
    "Diff",
    "Floor",
    "If",
    "Indicator",
    "Integral",
    "JetVariable",
    "Lookup",
    "Minimum",
    "Multilinear",
    "Series",
    "SpaceIntegral",
    "atoms_in",
    "differentiate",
    "exp",
    "expand_derivatives",
    "is_kink",
    "jet_variables",
    "nonlocal_terms",
    "normal",
    "outer_derivatives",
    "partial",
    "symbol",
    "symbols_in",
]

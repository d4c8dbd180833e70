"""Gradient, divergence and curl of tensors, in physical components of Cartesian, cylindrical or spherical coordinates.

Each is built from the derivative along one direction, which adds to the change of the components the turning of the
basis: along an angle a, d(e_r)/da = e_a and d(e_a)/da = -e_r.

A `Quantity` is a scalar expression or a `Tensor` of them. An `Index` picks one component, by positions among the
`directions` of the frame, which is the orthonormal basis. `is_flux` keeps a derivative unevaluated, so that weak
forms can read the flux inside it.
"""

import sympy
from sympy import Expr, S

from pdsl.language.calculus import Calculus
from pdsl.language.errors import ProblemError
from pdsl.language.frame import ANGLES, OrthonormalFrame, is_undefined
from pdsl.language.symbols import symbol
from pdsl.language.tensors import Index, Quantity, Tensor, assemble, axial, entries_of, rank_of, scaled, shape_name


class VectorCalculus:
    """The vector operators of one problem. Their derivatives are left as `Calculus.derivative` writes them."""

    def __init__(self, calculus: Calculus, frame: OrthonormalFrame) -> None:
        self._calculus = calculus
        self._frame = frame

    def derivative(self, quantity: Quantity, coordinate: str) -> Quantity:
        """The derivative by a coordinate, as `diff` means it."""

        def entry(index: Index) -> Expr:
            return self._change(quantity, index, coordinate) + self._turning(quantity, index, coordinate)

        return assemble(self._frame.size, rank_of(quantity), entry)

    def gradient(self, quantity: Quantity) -> Tensor:
        """The tensor with one more index, the last, for the direction of the derivative."""
        self._check_system()
        rank = rank_of(quantity) + 1
        return Tensor.build(self._frame.size, rank, lambda index: self._along(quantity, index[:-1], index[-1]))

    def divergence(self, tensor: Tensor) -> Quantity:
        """Contracts the derivative with the last index, so that each row is a flux."""
        self._check_system()

        def entry(index: Index) -> Expr:
            return sympy.Add(*(self._along(tensor, (*index, k), k, is_flux=True) for k in range(tensor.size)))

        return assemble(tensor.size, tensor.rank - 1, entry)

    def curl(self, quantity: Quantity) -> Quantity:
        """Returns the curl. In a plane, a number stands for a vector that is normal to it."""
        self._check_system()
        size = self._frame.size
        if size not in (2, 3):
            raise ProblemError("curl needs two or three coordinates of space.")
        if rank_of(quantity) == 1:
            curl = axial(size, lambda j, k: self._along(quantity, (k,), j, is_flux=True))
        elif rank_of(quantity) == 0 and size == 2:
            turned = [self._along(quantity, (), 1, is_flux=True), -self._along(quantity, (), 0, is_flux=True)]
            curl = Tensor.build(2, 1, lambda index: turned[index[0]])
        else:
            raise ProblemError(f"curl takes a vector, not {shape_name(rank_of(quantity))}.")
        return scaled(curl, sympy.Integer(self._frame.orientation))

    def _along(self, quantity: Quantity, index: Index, direction: int, is_flux: bool = False) -> Expr:
        """One component of the derivative by length along a direction."""
        name = self._frame.directions[direction]
        change = self._change(quantity, index, name, is_flux) if name in self._frame.space else S.Zero
        if name not in self._frame.angles:
            return change
        return change / symbol("r") + self._turning(quantity, index, name) / symbol("r")

    def _change(self, quantity: Quantity, index: Index, coordinate: str, is_flux: bool = False) -> Expr:
        """The plain derivative of one component.

        A marker of a component with no one meaning (`is_undefined`) is passed on, to be refused if a line depends on
        it.
        """
        entry = entries_of(quantity)[index]
        if index and is_undefined(entry):
            return entry
        return self._calculus.derivative(entry, coordinate, is_flux)

    def _turning(self, quantity: Quantity, index: Index, coordinate: str) -> Expr:
        """What one component gains, per unit of an angle, because the basis turns."""
        if coordinate not in self._frame.angles:
            return S.Zero
        radial = self._frame.directions.index("r")
        angular = self._frame.directions.index(coordinate)
        entries = entries_of(quantity)
        terms = []
        for slot, direction in enumerate(index):
            if direction == angular:
                terms.append(entries[(*index[:slot], radial, *index[slot + 1 :])])
            elif direction == radial:
                terms.append(-entries[(*index[:slot], angular, *index[slot + 1 :])])
        return sympy.Add(*terms)

    def _check_system(self) -> None:
        """Raises ProblemError if there is no space, or if r or theta is used with no coordinate system stated."""
        if not self._frame.space:
            raise ProblemError("vector operators act on space, and this problem has none.")
        curved = [name for name in self._frame.space if name in ("r", *ANGLES)]
        if self._frame.system is None and curved:
            raise ProblemError(
                f"with a coordinate named '{curved[0]}' this operator could mean several things. "
                "Add 'coordinates: cylindrical', 'coordinates: spherical' or 'coordinates: cartesian'."
            )

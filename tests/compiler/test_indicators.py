"""A mesh's named volume in a kernel, on each of its back ends."""

from dataclasses import replace

import numpy as np
import torch

import pdsl
from pdsl.compiler.discontinuities.breaks import is_jump
from pdsl.kernel.evaluator import Kernel
from pdsl.language.symbols import If, Indicator, symbol
from pdsl.numerics.bisection import Boxes

X, Y = symbol("x"), symbol("y")
CONDUCTIVITY = If(Indicator(0, X, Y), 390 * Y, 15)


class LeftHalf:
    """Stands for a mesh whose one volume is x < 0.5."""

    def in_volume(self, index, points):
        return points[:, 0] < 0.5

    def crosses_volume(self, index, lower, upper):
        return (lower[:, 0] <= 0.5) & (upper[:, 0] >= 0.5)


SQUARE = pdsl.Problem(domain={"x": [0, 1], "y": [0, 1]}, fields="u", equations="u = x").statement
MESHED = replace(SQUARE, mesh=LeftHalf())
KERNEL = Kernel(MESHED, [CONDUCTIVITY], [X, Y])


def test_values_broadcast():
    (values,) = KERNEL(np.array([[0.2], [0.7]]), np.array([1.0, 0.1]))
    assert values.tolist() == [[390, 39], [15, 15]]


def test_torch_differentiates_the_branch():
    y = torch.tensor([0.5, 0.5], dtype=torch.float64, requires_grad=True)
    KERNEL.on_torch(y.new_tensor([0.2, 0.7]), y)[0].sum().backward()
    assert y.grad.tolist() == [390, 0]


def test_only_a_box_across_the_boundary_encloses_both_branches():
    boxes = Boxes.of([[0.0, 0.5], [0.4, 0.5], [0.6, 0.5]], [[0.3, 1.0], [0.6, 1.0], [1.0, 1.0]])
    (bounds,) = KERNEL.enclose(*boxes.variables())
    assert bounds.lower.tolist() == [195, 15, 15]
    assert bounds.upper.tolist() == [390, 390, 15]
    assert bounds.regular.tolist() == [True, False, True]
    assert is_jump(MESHED, CONDUCTIVITY)

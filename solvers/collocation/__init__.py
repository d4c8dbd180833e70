"""The `fd` method: spline collocation at Gauss points, on a tensor-product grid that refines itself.

`pdsl.compiler.grid` turns the statement into equations on a mesh. This package chooses the mesh, and solves the linear
systems. A pass is one solve of the whole problem. The first has 6 Gauss points in a cell. Each further one has two
more, up to 12, and after that half the spacing.

meshing             Cells end at every jump, kink and table knot. They shrink toward thin layers, narrow sources, and
                    roots or logarithms that vanish at an end. Then any cell whose highest terms are too large is split.
                    A periodic axis has equispaced nodes if the data join smoothly across its ends, and otherwise cells.
corners, kinks      Each pass grades the cells toward singular corners, and ends them at the solution's own kinks.
linear_solvers      Banded LU along one axis, and sparse LU on more while that is cheap. Beyond it, GMRES.
preconditioners     Direct solvers of the separable or Fourier average, which take strong drift along one axis exactly.
                    In a step on a smooth periodic box or a separable problem, that average alone is implicit, as in an
                    IMEX scheme, and no matrix is factorised.
semilinear          The equations as a diagonal stiff part and a remainder, in `modal_bases`, for exponential substeps.
fixed_steps, sesav  The steppers of equal steps.

A steady problem that is parabolic along one coordinate, such as a duct without conduction along it, is stepped along
that. With conditions at several times, a periodic time or an integral over time, time is one more axis of the grid.
"""

from pdsl.solvers.collocation.method import FiniteDifferences

__all__ = ["FiniteDifferences"]

"""The lowering to orthogonal spline collocation on a graded tensor-product grid.

See de Boor and Swartz, Collocation at Gaussian points (SIAM J. Numer. Anal. 10, 1973). Each axis is cut into cells,
and a stencil spans the nodes of one cell. Equations hold at a cell's Gauss points, fluxes match between cells, and
conditions close the ends. No equation is evaluated on a boundary or at a jump. A smooth periodic axis has equispaced
nodes and spectral or central stencils instead.

The terms of this package:

node        A place at which a field's value is an unknown. A cell has its Gauss points, and one more node for each
            order of the field's equation.
site        A place at which an expression is evaluated: a Gauss point, either side of a joint between cells, an end.
jet         A jet variable: a field or one of its derivatives, taken as an independent symbol.
march       The coordinate that is stepped along, usually time. It is no axis of the grid.
form        Expressions that share their sites, compiled once for all meshes.
block       A form on one mesh. It evaluates the expressions and their derivatives.
gather      The linear map from the unknowns to a jet variable's values at a block's sites.
row group   The rows that come from one equation, one matched quantity or one end.
partner     The unknown that lies at a row's place, and so is its likely pivot.
inset       A distance of a few rounding errors, by which a site is moved to one side of a jump.
gauge       The free constant of a field that only derivatives determine. A Lagrange multiplier fixes it.
"""

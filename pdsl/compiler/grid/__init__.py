"""The lowering to stencils on a graded tensor grid.

Each axis is cut into cells, and a stencil spans the nodes of one cell. Equations hold at a cell's Gauss points, fluxes
match between cells, and conditions close the ends: Keller's box scheme, raised to any order. No equation is evaluated
on a boundary or at a jump. A smooth periodic axis has equispaced nodes and spectral or central stencils instead.
"""

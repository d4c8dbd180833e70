"""From a statement to a labelled, curved mesh for NGSolve. Importing this package imports NGSolve.

`layout` lists the walls that the mesh must follow, `surfaces` makes them shapes of Open CASCADE, `arrangement` cuts the
box by them, `generation` meshes the result, and `labels` says what holds in each part of it.

A wall is a curve or surface on which the domain ends, a coefficient jumps, or a condition changes.
"""

from pdsl.compiler.meshing.generation import labelled_mesh
from pdsl.compiler.meshing.labels import LabelledMesh, MeshRegion, Piece, Side

__all__ = ["LabelledMesh", "MeshRegion", "Piece", "Side", "labelled_mesh"]

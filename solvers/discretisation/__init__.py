"""The interface between a discretisation of space and all that uses one, and the refinement that checks it."""

"""Bounds that move or are infinite, for every method: the problem is solved on a box and read back from it."""

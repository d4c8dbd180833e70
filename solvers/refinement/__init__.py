"""Solves a problem again and again, each time finer, until the differences show the error to be small enough.

`loop.py` has the one loop. `adaptive.py` fills it in for a `Discretisation`, and `uniform.py` for a
`FullyDiscreteScheme`.
"""

"""Steady problems on any discretisation: Newton's method, continuation, and the choice among several states."""

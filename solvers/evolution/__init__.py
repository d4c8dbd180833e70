"""Evolutional networks: networks of space alone, whose weights move in time."""

from pdsl.solvers.evolution.methods import Ednn, EdnnSav

__all__ = ["Ednn", "EdnnSav"]

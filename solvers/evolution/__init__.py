"""Evolutional networks: networks of space alone, whose weights move in time.

Du and Zaki, Evolutional deep neural network, Physical Review E 104 (2021).
"""

from pdsl.solvers.evolution.methods import Ednn, EdnnSav

__all__ = ["Ednn", "EdnnSav"]

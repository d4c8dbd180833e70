"""Physics-informed networks. Torch is imported only when a solve begins."""

from pdsl.solvers.neural.methods import Lagaris, Pinn

__all__ = ["Lagaris", "Pinn"]

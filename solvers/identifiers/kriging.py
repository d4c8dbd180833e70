"""The inverse network's last layer: kriging of its map of an unknown, under a prior learnt from the training maps.

A network reads a map badly where the frames say little, as on a boundary with given values. It also says how precise
each site (grid point) is, so the map can be filled in there from the other sites. See Rasmussen and Williams, Gaussian
Processes for Machine Learning (MIT Press, 2006), section 2.1.

The prior's basis is the product of each axis's principal components: De Lathauwer, De Moor and Vandewalle, A
multilinear singular value decomposition, SIAM J. Matrix Anal. Appl. 21 (2000). What that misses of the training maps is
the nugget, a variance at each site, so rough maps keep their detail. Maps are standardised, and are (batch, *grid).
"""

import torch
from torch import Tensor, nn

from pdsl.solvers.identifiers.regression import contracted, weighted_gram

_COMPONENTS = {1: 32, 2: 16}  # along each axis, by their number: a factorisation then costs little beside the network
NO_PRIOR = 1e30  # a nugget with which every map passes unchanged


class Kriging(nn.Module):
    """Takes noisy maps and the precision at each site to the posterior mean."""

    bases: Tensor  # of all axes, one below the other
    deviations: Tensor  # of the coefficients
    nugget: Tensor

    def __init__(self, grid: tuple[int, ...]) -> None:
        """It changes no map until `fit`."""
        super().__init__()
        self.grid = grid
        self.count = min(_COMPONENTS[len(grid)], *grid)
        self.register_buffer("bases", torch.zeros(sum(grid), self.count, dtype=torch.float64))
        self.register_buffer("deviations", torch.zeros(self.count ** len(grid), dtype=torch.float64))
        self.register_buffer("nugget", torch.full((1,), NO_PRIOR, dtype=torch.float64))

    def fit(self, maps: Tensor) -> None:
        """Learns the prior from true maps. The basis sees only half of them, so that the others show what it misses."""
        lines = [maps[::2].movedim(axis, 0).flatten(1) for axis in range(1, maps.ndim)]
        self.bases = torch.cat([torch.linalg.eigh(own @ own.T)[1][:, -self.count :] for own in lines])
        coefficients = self._projected(maps)
        self.deviations = coefficients.square().mean(0).sqrt()
        self.nugget = (maps - self._expanded(coefficients))[1::2].square().mean()[None]

    def _projected(self, maps: Tensor) -> Tensor:
        """The maps' products with each function of the basis, as (batch, functions)."""
        return contracted(maps, self.bases.split(self.grid)).flatten(1)

    def _expanded(self, coefficients: Tensor) -> Tensor:
        """The maps with these coefficients."""
        transposed = [basis.T for basis in self.bases.split(self.grid)]
        return contracted(coefficients.unflatten(1, [self.count] * len(self.grid)), transposed)

    def forward(self, maps: Tensor, precisions: Tensor) -> Tensor:
        """The posterior mean, given that each site of `maps` has an error with one over that variance."""
        weights = precisions / (1 + self.nugget * precisions)
        bases = self.bases.split(self.grid)
        with torch.no_grad():
            normal = weighted_gram(weights, bases, bases) * self.deviations[:, None] * self.deviations
            normal.diagonal(0, 1, 2).add_(1)
            factor, _ = torch.linalg.cholesky_ex(normal)

        def newton_step(scaled: Tensor) -> Tensor:
            """The solution, from any coefficients over their deviations."""
            misses = maps - self._expanded(self.deviations * scaled)
            slope = self.deviations * self._projected(weights * misses) - scaled
            half = torch.linalg.solve_triangular(factor, slope[..., None], upper=False)
            return scaled + torch.linalg.solve_triangular(factor.mT, half, upper=True)[..., 0]

        # A second step from the solution has its exact gradient, which spares differentiating the factorisation.
        solution = newton_step(maps.new_zeros(normal.shape[:2])).detach()
        smooth = self._expanded(self.deviations * newton_step(solution))
        return smooth + self.nugget * weights * (maps - smooth)

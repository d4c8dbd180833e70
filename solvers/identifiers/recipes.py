"""The networks that `train` knows by name.

A recipe is a network's sizes and training settings. A `Design` says what it reads and outputs.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from pdsl.language.errors import ProblemError, suggestion
from pdsl.solvers.identifiers.cnn import Cnn, PlainNetwork
from pdsl.solvers.identifiers.coupled import PaperCoupled
from pdsl.solvers.identifiers.design import Design
from pdsl.solvers.identifiers.forecasting import PhysicsGuided
from pdsl.solvers.identifiers.guided import GuidedInverse
from pdsl.solvers.identifiers.learner import Learner, Recipe, Stream


def _guided(design: Design, recipe: Recipe, generator: torch.Generator) -> Learner:
    """The default for frames. A steady problem has nothing to forecast, and gets the inverse network alone."""
    return (PhysicsGuided if design.layout.time else GuidedInverse)(design, recipe, generator)


# A Recipe's arguments are: the name, the layers' widths, the windows in a minibatch, the learning rate, and the
# optimiser, which is Adam unless named. `halvings` is how often Adam's rate is halved during training.
_KNOWN: list[tuple[Recipe, Callable[[Design, Recipe, torch.Generator], Learner]]] = [
    # Widths before and after the strided convolution, and of the head.
    (Recipe("cnn", (64, 96, 128), 256, 3e-3, "muon"), Cnn),
    # Three convolutions, then three dense layers. The MLP has only the dense ones.
    (Recipe("cnn-paper", (32, 32, 32, 128, 64, 32), 512, 1e-3), PlainNetwork),
    (Recipe("mlp", (256, 128, 64), 512, 1e-3), PlainNetwork),
    # Channels on each grid, from the finest: four for the inverse network, then four for the forward one.
    (Recipe("convlstm", (16, 16, 24, 32, 16, 16, 16, 24), 8, 1.5e-2, "muon"), _guided),
    # Channels on each grid, the same in both networks.
    (Recipe("convlstm-paper", (8, 8, 16, 24), 1, 1e-3, halvings=1), PaperCoupled),
    (Recipe("ae-convlstm", (8, 8, 16, 24), 1, 1e-3, halvings=1), partial(PaperCoupled, skips=False)),
]
RECIPES = {recipe.name: recipe for recipe, _ in _KNOWN}
_BUILDERS = {recipe.name: builder for recipe, builder in _KNOWN}


def recipe_named(name: object) -> Recipe:
    """The recipe that a user's `method` names, or an error that suggests one."""
    if not isinstance(name, str) or name not in RECIPES:
        hint = suggestion(str(name), RECIPES) or f" Choose from {', '.join(RECIPES)}."
        raise ProblemError(f"there is no identifier '{name}'.{hint}")
    return RECIPES[name]


def reads_frames(recipe: Recipe) -> bool:
    """Whether the network reads fields on a grid, and not a few series."""
    return "convlstm" in recipe.name


def build(design: Design, recipe: Recipe, seed: int, device: str) -> Learner:
    """The untrained network, with weights that the seed decides."""
    generator = torch.Generator().manual_seed(int(np.random.SeedSequence([seed, Stream.WEIGHTS]).generate_state(1)[0]))
    return _BUILDERS[recipe.name](design, recipe, generator).to(device)

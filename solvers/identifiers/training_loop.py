"""The one training loop: schedule, validation, early stopping, checkpoints, CUDA graphs and several processes.

A learner is a network with its loss, and `examples` supplies its minibatches of simulated time windows. The plan is the
intended number of steps. `group` is the processes that train together, and `group.largest` is a maximum over them.
"""

import math
import time
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from pdsl.numerics.cuda_graphs import Function, graphed
from pdsl.solvers.base import Task
from pdsl.solvers.batches.process_group import ProcessGroup
from pdsl.solvers.identifiers.dataset import WindowDataset
from pdsl.solvers.identifiers.layers import AffineLayer
from pdsl.solvers.identifiers.learner import Learner, Stream
from pdsl.solvers.identifiers.migration import migrated_weights, widened
from pdsl.solvers.identifiers.muon import Muon

_CHECKS = 30  # validations in a whole training, unless it is short
_STEPS_PER_CHECK = 25  # at least, so that validation takes a small part of the time
_PATIENCE = 10  # validations with no gain: a third of the plan, since the last gains come as the rate falls
_GAIN = 1e-3  # a smaller relative fall of the error is chance
_VALIDATION_BATCHES = 6  # at most
_STEPS_PER_VALIDATION_BATCH = 100  # a short training gets fewer
_LEAST_ERROR = 1e-6  # one network's error below this cannot make up for another's
_WARM_UP = 0.02  # of the steps, over which Muon's rate rises while its momentum fills
_MOST_WARM_UP = 100  # steps: five times the memory of that momentum
_COOLING = 0.7  # the last share of the steps, over which Muon's rate falls to zero
_GRAPH_WARM_UPS = 2  # steps, of which the first makes the optimisers' moments
_ADAM_BETAS = (0.9, 0.99)  # a short memory of the gradients' size, which falls quickly


@dataclass
class TrainingState:
    """How far a training has come. `done` is its share of the plan, which runs ahead of the steps if time is short."""

    steps: int
    step: int = 0
    done: float = 0.0
    checks: int = 0  # validations that are due or past
    stale: int = 0  # validations since the last gain
    best: float = math.inf  # the least mean logarithm of the validation errors
    history: list[list[float]] = field(default_factory=list)  # the step, and each network's validation error
    ended: str = ""  # why: "plan", "no gain", "time" or "interrupt"


class TrainingLoop:
    """Trains a learner for a planned number of steps, in every process of the group at once."""

    def __init__(self, learner: Learner, examples: WindowDataset, steps: int, task: Task, group: ProcessGroup) -> None:
        """Makes the optimisers, and draws the minibatches that every validation will use.

        `steps` is the plan, and `task` has the seed, the device and the report of progress.
        """
        self.learner = learner
        self.examples = examples
        self.task = task
        self.group = group
        self.state = TrainingState(steps)
        self.best_weights = deepcopy(learner.state_dict())
        self.optimisers = _optimisers(learner)
        self._rates = [float(optimiser.defaults["lr"]) for optimiser in self.optimisers]
        self._updates: dict[object, Function] = {}  # by the shapes of a minibatch
        generator = self._generator(0)
        count = min(_VALIDATION_BATCHES, 1 + steps // _STEPS_PER_VALIDATION_BATCH)
        self._validation = [learner.minibatch(examples, generator, "validation") for _ in range(count)]

    @property
    def _checks(self) -> int:
        """The number of validations in the whole plan."""
        return min(_CHECKS, 1 + self.state.steps // _STEPS_PER_CHECK)

    def _generator(self, number: int) -> np.random.Generator:
        """The random generator of one step, so that a resumed training sees the minibatches that it would have seen."""
        return np.random.default_rng([self.task.seed, Stream.MINIBATCHES, number])

    def run(self, until: float, save: Callable[[], None], by_the_clock: bool = False) -> None:
        """Trains until the plan is done or `time.monotonic()` reaches `until`, and leaves the best weights.

        `save` is called after each validation. Ctrl-C ends it early. With `by_the_clock` the plan is only a limit,
        and the rate and the validations follow the share of the time that is spent.
        """
        state = self.state
        model: nn.Module = self.learner
        if self.group.size > 1:
            is_steady = self.learner.design.layout.time is None  # one frame leaves some recurrent weights unused
            model = DistributedDataParallel(model, broadcast_buffers=False, find_unused_parameters=is_steady)
        began = time.monotonic()
        before = state.done
        state.ended = ""
        try:
            if not state.history:
                self._validate()
            while state.done < 1 and state.stale < _PATIENCE:
                self._step(model)
                spent = self.group.largest((time.monotonic() - began) / max(until - began, 1e-9))
                state.done = max(state.step / state.steps, self._hurried(before, spent, by_the_clock))
                if state.done * self._checks >= state.checks:
                    self._validate()
                    save()
                self.task.report(f"step {state.step:,}, {state.done:.0%}, error {state.history[-1][1]:.3g}")
            state.ended = "plan" if state.step >= state.steps else "no gain" if state.done < 1 else "time"
        except KeyboardInterrupt:
            state.ended = "interrupt"
            self._validate()
            save()
        self.learner.load_state_dict(self.best_weights)

    def _hurried(self, before: float, spent: float, by_the_clock: bool) -> float:
        """The fraction of the plan that must count as done, to end in time, when the fraction `spent` of the time is
        gone.

        `before` was done when this call of `run` began. Early on the result is zero, so a slow start changes nothing.
        """
        return before + (1 - before) * spent if by_the_clock or spent > 1 - _COOLING else 0.0

    def _step(self, model: nn.Module) -> None:
        """One step of the optimisers, on this process's part of a new minibatch."""
        state = self.state
        group = self.group
        recipe = self.learner.recipe
        if recipe.optimiser == "muon":
            warming = (state.step + 1) / min(_WARM_UP * state.steps + 1, _MOST_WARM_UP)
            factor = min(1.0, warming, (1 - state.done) / _COOLING)
        else:
            factor = 0.5 ** math.floor(state.done * (recipe.halvings + 1))
        for optimiser, rate in zip(self.optimisers, self._rates):
            optimiser.param_groups[0]["lr"].fill_(factor * rate)
        minibatch = self.learner.minibatch(self.examples, self._generator(1 + state.step), "training", group.size)
        if group.size > 1:  # whose exchange of gradients cannot be captured
            self._update(model, *(part[group.rank :: group.size] for part in minibatch))
        else:
            if (shapes := tuple(part.shape for part in minibatch)) not in self._updates:
                self._updates[shapes] = graphed(partial(self._update, model), minibatch[0].device, _GRAPH_WARM_UPS)
            self._updates[shapes](*minibatch)
        state.step += 1

    def _update(self, model: nn.Module, *minibatch: Tensor) -> list[Tensor]:
        """Moves the weights against the loss's gradient. It reads nothing back, so that it can be one CUDA graph."""
        self.learner.zero_grad()
        model(*minibatch).backward()
        if self.learner.recipe.optimiser == "muon":
            nn.utils.clip_grad_norm_(self.learner.parameters(), 1.0)
        for optimiser in self.optimisers:
            optimiser.step()
        return []

    def _validate(self) -> None:
        """Records the errors on the validation windows, and keeps the weights if they are the best so far."""
        state = self.state
        with torch.no_grad():
            errors = torch.stack([self.learner.validation_errors(*minibatch) for minibatch in self._validation]).mean(0)
        state.history.append([state.step, *errors.tolist()])
        score = self.group.largest(errors.clamp(min=_LEAST_ERROR).log().mean().nan_to_num(math.inf).item())
        state.stale = 0 if score < state.best - _GAIN else state.stale + 1
        state.checks = math.floor(state.done * self._checks) + 1
        if score < state.best:
            state.best = score
            self.best_weights = deepcopy(self.learner.state_dict())

    def tensors(self) -> dict[str, Tensor]:
        """All that resuming needs, beside the state.

        Keys start with "now/" for the current weights, "best/" for the best so far, or an optimiser's number for its
        moments.
        """
        found = {f"now/{key}": value for key, value in self.learner.state_dict().items()}
        found |= {f"best/{key}": value for key, value in self.best_weights.items()}
        for number, optimiser in enumerate(self.optimisers):
            for index, moments in optimiser.state_dict()["state"].items():
                found |= {f"{number}/{index}/{key}": value for key, value in moments.items()}
        return found

    def restore(self, state: TrainingState, tensors: dict[str, Tensor]) -> None:
        """Goes on from a checkpoint, which holds a `state` and what `tensors` returned."""

        def under(prefix: str) -> dict[str, Tensor]:
            return {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}

        self.state = state
        self.learner.load_state_dict(migrated_weights(self.learner, under("best/")))
        self.best_weights = deepcopy(self.learner.state_dict())
        self.learner.load_state_dict(migrated_weights(self.learner, under("now/")))
        names = {id(weight): name for name, weight in self.learner.named_parameters()}
        for number, optimiser in enumerate(self.optimisers):
            states: dict[int, dict[str, Any]] = {}
            for path, value in under(f"{number}/").items():
                index, key = path.split("/")
                name = names[id(optimiser.param_groups[0]["params"][int(index)])]
                states.setdefault(int(index), {})[key] = widened(self.learner, name, value.float())
            optimiser.load_state_dict(optimiser.state_dict() | {"state": states})


def _optimisers(learner: Learner) -> list[torch.optim.Optimizer]:
    """Adam for all weights, or Muon for the hidden layers' matrices and Adam for the rest.

    Their rates are tensors, which can change under a CUDA graph.
    """
    recipe = learner.recipe
    adam = partial(torch.optim.Adam, fused=True, capturable=learner.means.is_cuda)
    rate = learner.means.new_tensor(recipe.rate, dtype=torch.float32)
    if recipe.optimiser == "adam":
        return [adam(learner.parameters(), rate)]
    matrices = [layer.weight for layer in learner.modules() if isinstance(layer, AffineLayer) and not layer.is_output]
    rest = [weight for weight in learner.parameters() if not any(weight is matrix for matrix in matrices)]
    return [Muon(matrices, rate), adam(rest, rate / 2, _ADAM_BETAS)]

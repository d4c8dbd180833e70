"""The one training loop: schedule, validation, early stopping, checkpoints, mixed precision and several processes.

A learner is a network with its loss, and `examples` supplies its minibatches of simulated time windows. The plan is the
intended number of steps. `group` is the processes that train together, and `group.largest` is a maximum over them.
"""

import math
import time
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from pdsl.solvers.base import Task
from pdsl.solvers.batches.process_group import ProcessGroup
from pdsl.solvers.identifiers.dataset import WindowDataset
from pdsl.solvers.identifiers.layers import AffineLayer
from pdsl.solvers.identifiers.learner import Learner, Stream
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
_FIRST_LOSS_SCALE = 256.0  # for half precision. torch's default overflows, and wastes the first steps.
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
        self.mixed = is_mixed(task.device)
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

    def run(self, until: float, save: Callable[[], None]) -> None:
        """Trains until the plan is done or `time.monotonic()` reaches `until`, and leaves the best weights.

        `save` is called after each validation. Ctrl-C ends it early.
        """
        state = self.state
        device = torch.device(self.task.device).type
        model = DistributedDataParallel(self.learner, broadcast_buffers=False) if self.group.size > 1 else self.learner
        scaler = torch.amp.GradScaler(device, init_scale=_FIRST_LOSS_SCALE, enabled=self.mixed)
        began = time.monotonic()
        before = state.done
        state.ended = ""
        try:
            if not state.history:
                self._validate()
            while state.done < 1 and state.stale < _PATIENCE:
                self._step(model, scaler, device)
                spent = self.group.largest((time.monotonic() - began) / max(until - began, 1e-9))
                state.done = max(state.step / state.steps, self._hurried(before, spent))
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

    def _hurried(self, before: float, spent: float) -> float:
        """The fraction of the plan that must count as done, to end in time, when the fraction `spent` of the time is
        gone.

        `before` was done when this call of `run` began. Early on the result is zero, so a slow start changes nothing.
        """
        return before + (1 - before) * spent if spent > 1 - _COOLING else 0.0

    def _step(self, model: nn.Module, scaler: torch.amp.GradScaler, device: str) -> None:
        """One step of the optimisers, on this process's part of a new minibatch."""
        state = self.state
        group = self.group
        recipe = self.learner.recipe
        minibatch = self.learner.minibatch(self.examples, self._generator(1 + state.step), "training", group.size)
        with torch.autocast(device, torch.float16, enabled=self.mixed):
            loss = model(*(part[group.rank :: group.size] for part in minibatch))
        self.learner.zero_grad()
        scaler.scale(loss).backward()
        if recipe.optimiser == "muon":
            warming = (state.step + 1) / min(_WARM_UP * state.steps + 1, _MOST_WARM_UP)
            factor = min(1.0, warming, (1 - state.done) / _COOLING)
        else:
            factor = 0.5 ** math.floor(state.done * (recipe.halvings + 1))
        for optimiser in self.optimisers:
            scaler.unscale_(optimiser)
        nn.utils.clip_grad_norm_(self.learner.parameters(), 1.0 if recipe.optimiser == "muon" else math.inf)
        for optimiser in self.optimisers:
            for settings in optimiser.param_groups:
                settings["lr"] = factor * optimiser.defaults["lr"]
            scaler.step(optimiser)
        scaler.update()
        state.step += 1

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
        self.learner.load_state_dict(under("best/"))
        self.best_weights = deepcopy(self.learner.state_dict())
        self.learner.load_state_dict(under("now/"))
        for number, optimiser in enumerate(self.optimisers):
            states: dict[int, dict[str, Any]] = {}
            for path, value in under(f"{number}/").items():
                index, key = path.split("/")
                states.setdefault(int(index), {})[key] = value.float()
            optimiser.load_state_dict(optimiser.state_dict() | {"state": states})


def is_mixed(device: str) -> bool:
    """Whether to train in mixed precision. That is float16, since the three digits of bfloat16 would show."""
    return device.startswith("cuda")


def _optimisers(learner: Learner) -> list[torch.optim.Optimizer]:
    """Adam for all weights, or Muon for the hidden layers' matrices and Adam for the rest."""
    recipe = learner.recipe
    if recipe.optimiser == "adam":
        return [torch.optim.Adam(learner.parameters(), recipe.rate)]
    matrices = [layer.weight for layer in learner.modules() if isinstance(layer, AffineLayer) and not layer.is_output]
    rest = [weight for weight in learner.parameters() if not any(weight is matrix for matrix in matrices)]
    return [
        Muon(matrices, recipe.rate),
        torch.optim.Adam(rest, recipe.rate / 2, _ADAM_BETAS, fused=True),
    ]

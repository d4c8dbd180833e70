"""The one training loop: schedule, validation, early stopping, checkpoints, mixed precision and several processes."""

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
from pdsl.solvers.identifiers.learner import Learner
from pdsl.solvers.identifiers.muon import Muon

_CHECKS = 30  # validations in a whole training, unless it is short
_PATIENCE = 10  # of those, with no gain
_GAIN = 1e-3
_VALIDATION_BATCHES = 6  # in the validation set
_WARM_UP = 0.02
_COOLING = 0.7  # the last share of the steps, over which Muon's rate falls to zero


@dataclass
class TrainingState:
    """How far a training has come. `done` is its share of the plan, which runs ahead of the steps if time is short."""

    steps: int
    step: int = 0
    done: float = 0.0
    checks: int = 0
    stale: int = 0
    best: float = math.inf
    history: list[list[float]] = field(default_factory=list)  # the step, and each network's validation error
    ended: str = ""


class TrainingLoop:
    def __init__(self, learner: Learner, examples: WindowDataset, steps: int, task: Task, group: ProcessGroup) -> None:
        self.learner, self.examples, self.task, self.group = learner, examples, task, group
        self.course, self.best_state = TrainingState(steps), deepcopy(learner.state_dict())
        self.optimisers = _optimisers(learner)
        self.mixed = is_mixed(task.device)
        generator = self._generator(0)
        count = min(_VALIDATION_BATCHES, 1 + steps // 100)
        self._validation = [learner.minibatch(examples, generator, "validation") for _ in range(count)]

    @property
    def _checks(self) -> int:
        return min(_CHECKS, 1 + self.course.steps // 25)

    def _generator(self, number: int) -> np.random.Generator:
        """Each step has its own, so that a resumed training sees the minibatches that it would have seen."""
        return np.random.default_rng([self.task.seed, 2, number])

    def run(self, until: float, save: Callable[[], None]) -> None:
        """Leaves the best weights in the learner. Ctrl-C ends it early."""
        course, device = self.course, torch.device(self.task.device).type
        model = DistributedDataParallel(self.learner, broadcast_buffers=False) if self.group.size > 1 else self.learner
        scaler = torch.amp.GradScaler(device, init_scale=256.0, enabled=self.mixed)
        began, before, course.ended = time.monotonic(), course.done, ""
        try:
            if not course.history:
                self._validate()
            while course.done < 1 and course.stale < _PATIENCE:
                self._step(model, scaler, device)
                spent = self.group.largest((time.monotonic() - began) / max(until - began, 1e-9))
                course.done = max(course.step / course.steps, self._hurried(before, spent))
                if course.done * self._checks >= course.checks:
                    self._validate()
                    save()
                self.task.report(f"step {course.step:,}, {course.done:.0%}, error {course.history[-1][1]:.3g}")
            course.ended = "plan" if course.step >= course.steps else "no gain" if course.done < 1 else "time"
        except KeyboardInterrupt:
            course.ended = "interrupt"
            self._validate()
            save()
        self.learner.load_state_dict(self.best_state)

    def _hurried(self, before: float, spent: float) -> float:
        """The share that must be done by now to end in time. Early on it is none, so a slow start changes nothing."""
        return before + (1 - before) * spent if spent > 1 - _COOLING else 0.0

    def _step(self, model: nn.Module, scaler: torch.amp.GradScaler, device: str) -> None:
        course, group, recipe = self.course, self.group, self.learner.recipe
        minibatch = self.learner.minibatch(self.examples, self._generator(1 + course.step), "training", group.size)
        with torch.autocast(device, torch.float16, enabled=self.mixed):
            loss = model(*(part[group.rank :: group.size] for part in minibatch))
        self.learner.zero_grad()
        scaler.scale(loss).backward()
        if recipe.optimiser == "muon":
            warming = (course.step + 1) / min(_WARM_UP * course.steps + 1, 100)
            factor = min(1.0, warming, (1 - course.done) / _COOLING)
        else:
            factor = 0.5 ** math.floor(course.done * (recipe.halvings + 1))
        for optimiser in self.optimisers:
            scaler.unscale_(optimiser)
        nn.utils.clip_grad_norm_(self.learner.parameters(), 1.0 if recipe.optimiser == "muon" else math.inf)
        for optimiser in self.optimisers:
            for settings in optimiser.param_groups:
                settings["lr"] = factor * optimiser.defaults["lr"]
            scaler.step(optimiser)
        scaler.update()
        course.step += 1

    def _validate(self) -> None:
        course = self.course
        with torch.no_grad():
            errors = torch.stack([self.learner.validation_errors(*minibatch) for minibatch in self._validation]).mean(0)
        course.history.append([course.step, *errors.tolist()])
        score = self.group.largest(errors.clamp(min=1e-6).log().mean().nan_to_num(math.inf).item())
        course.stale = 0 if score < course.best - _GAIN else course.stale + 1
        course.checks = math.floor(course.done * self._checks) + 1
        if score < course.best:
            course.best, self.best_state = score, deepcopy(self.learner.state_dict())

    def tensors(self) -> dict[str, Tensor]:
        """All that resuming needs, beside the course."""
        found = {f"now/{key}": value for key, value in self.learner.state_dict().items()}
        found |= {f"best/{key}": value for key, value in self.best_state.items()}
        for number, optimiser in enumerate(self.optimisers):
            for index, state in optimiser.state_dict()["state"].items():
                found |= {f"{number}/{index}/{key}": value for key, value in state.items()}
        return found

    def restore(self, course: TrainingState, tensors: dict[str, Tensor]) -> None:
        def under(prefix: str) -> dict[str, Tensor]:
            return {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}

        self.course = course
        self.learner.load_state_dict(under("best/"))
        self.best_state = deepcopy(self.learner.state_dict())
        self.learner.load_state_dict(under("now/"))
        for number, optimiser in enumerate(self.optimisers):
            states: dict[int, dict[str, Any]] = {}
            for path, value in under(f"{number}/").items():
                index, key = path.split("/")
                states.setdefault(int(index), {})[key] = value.float()
            optimiser.load_state_dict(optimiser.state_dict() | {"state": states})


def is_mixed(device: str) -> bool:
    """Half precision, and not bfloat16, whose three digits would limit the estimates."""
    return device.startswith("cuda")


def _optimisers(learner: Learner) -> list[torch.optim.Optimizer]:
    recipe = learner.recipe
    if recipe.optimiser == "adam":
        return [torch.optim.Adam(learner.parameters(), recipe.rate)]
    matrices = [layer.weight for layer in learner.modules() if isinstance(layer, AffineLayer) and not layer.is_output]
    rest = [weight for weight in learner.parameters() if not any(weight is matrix for matrix in matrices)]
    return [
        Muon(matrices, recipe.rate),
        torch.optim.Adam(rest, recipe.rate / 2, (0.9, 0.99), fused=True),
    ]

"""The processes that `torchrun` starts. Without it there is one, and nothing is sent."""

import atexit
import os
from dataclasses import dataclass

import torch
from torch import distributed

from pdsl.fields.base import Floats


@dataclass(frozen=True)
class Cluster:
    rank: int
    size: int
    device: str

    def share(self, values: Floats, owner: int) -> None:
        """Overwrites the array with the owner's."""
        if self.size > 1:
            tensor = torch.tensor(values, device=self.device)
            distributed.broadcast(tensor, owner)
            values[...] = tensor.cpu().numpy()

    def largest(self, value: float) -> float:
        """Clocks differ, so whatever is decided by one must be agreed on."""
        if self.size == 1:
            return value
        tensor = torch.tensor(float(value), dtype=torch.float64, device=self.device)
        distributed.all_reduce(tensor, distributed.ReduceOp.MAX)
        return tensor.item()


def is_first() -> bool:
    """Whether this is the process that writes files and prints."""
    return int(os.environ.get("RANK", 0)) == 0 or not _launched()


def _launched() -> bool:
    return distributed.is_available() and distributed.is_torchelastic_launched()


def join_cluster(device: str) -> Cluster:
    """Uses the default process group, and under torchrun starts it if the caller has not."""
    if device == "cuda" and _launched():
        device = f"cuda:{os.environ['LOCAL_RANK']}"
    if _launched() and not distributed.is_initialized():
        on_cuda = device.startswith("cuda")
        distributed.init_process_group(
            "nccl" if on_cuda else "gloo", device_id=torch.device(device) if on_cuda else None
        )
        atexit.register(distributed.destroy_process_group)
    if distributed.is_available() and distributed.is_initialized():
        return Cluster(distributed.get_rank(), distributed.get_world_size(), device)
    return Cluster(0, 1, device)

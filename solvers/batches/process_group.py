"""The processes that `torchrun` starts. Without it there is one, nothing is sent, and torch is not loaded."""

import atexit
import os
import sys
from dataclasses import dataclass

from pdsl.fields.base import Floats
from pdsl.numerics.devices import own_device


@dataclass(frozen=True)
class ProcessGroup:
    """This process is number `rank` of `size`, and computes on `device`."""

    rank: int
    size: int
    device: str

    def share(self, values: Floats, owner: int) -> None:
        """Overwrites the array with the owner's."""
        if self.size > 1:
            import torch

            tensor = torch.tensor(values, device=self.device)
            torch.distributed.broadcast(tensor, owner)
            values[...] = tensor.cpu().numpy()

    def largest(self, value: float) -> float:
        """The largest of the values of all processes. Their clocks differ, so they must agree on decisions."""
        if self.size == 1:
            return value
        import torch

        tensor = torch.tensor(float(value), dtype=torch.float64, device=self.device)
        torch.distributed.all_reduce(tensor, torch.distributed.ReduceOp.MAX)
        return tensor.item()


def is_first() -> bool:
    """Whether this is the process that writes files and prints."""
    return int(os.environ.get("RANK", 0)) == 0 or not is_launched()


def is_launched() -> bool:
    """Whether `torchrun` has started this process."""
    return "TORCHELASTIC_RUN_ID" in os.environ  # torch's own test


def join_process_group(device: str) -> ProcessGroup:
    """Uses the default process group, and under torchrun starts it if the caller has not."""
    if not (is_launched() or "torch" in sys.modules):
        return ProcessGroup(0, 1, device)
    import torch
    from torch import distributed

    device = own_device(device)
    if is_launched() and not distributed.is_initialized():
        on_cuda = device.startswith("cuda")
        distributed.init_process_group(
            "nccl" if on_cuda else "gloo", device_id=torch.device(device) if on_cuda else None
        )
        atexit.register(distributed.destroy_process_group)
    if distributed.is_available() and distributed.is_initialized():
        return ProcessGroup(distributed.get_rank(), distributed.get_world_size(), device)
    return ProcessGroup(0, 1, device)

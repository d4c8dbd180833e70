"""The processes that `torchrun` starts. Without it there is one, nothing is sent, and torch is not loaded."""

import atexit
import os
import sys
from dataclasses import dataclass

from pdsl.fields.base import Floats


@dataclass(frozen=True)
class ProcessGroup:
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
        """Clocks differ, so whatever is decided by one must be agreed on."""
        if self.size == 1:
            return value
        import torch

        tensor = torch.tensor(float(value), dtype=torch.float64, device=self.device)
        torch.distributed.all_reduce(tensor, torch.distributed.ReduceOp.MAX)
        return tensor.item()


def is_first() -> bool:
    """Whether this is the process that writes files and prints."""
    return int(os.environ.get("RANK", 0)) == 0 or not _launched()


def _launched() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ  # torch's own test


def join_process_group(device: str) -> ProcessGroup:
    """Uses the default process group, and under torchrun starts it if the caller has not."""
    if not (_launched() or "torch" in sys.modules):
        return ProcessGroup(0, 1, device)
    import torch
    from torch import distributed

    if device == "cuda" and _launched():
        device = f"cuda:{os.environ['LOCAL_RANK']}"
    if _launched() and not distributed.is_initialized():
        on_cuda = device.startswith("cuda")
        distributed.init_process_group(
            "nccl" if on_cuda else "gloo", device_id=torch.device(device) if on_cuda else None
        )
        atexit.register(distributed.destroy_process_group)
    if distributed.is_available() and distributed.is_initialized():
        return ProcessGroup(distributed.get_rank(), distributed.get_world_size(), device)
    return ProcessGroup(0, 1, device)

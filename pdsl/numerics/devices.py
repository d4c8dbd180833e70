"""The state of torch that pdsl's work needs, whatever its caller has set. torch is loaded only for another device."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from pdsl.numerics.process_setting import ProcessSetting

_CUBLAS_WORKSPACE = ":4096:8"  # the setting with which NVIDIA promises that products repeat on several streams


def own_device(device: str) -> str:
    """The device of this process: under `torchrun`, a bare "cuda" is the GPU of its local rank.

    That GPU is made the current one, since NCCL and anything that names no index would otherwise use the first.
    """
    if device != "cuda" or "TORCHELASTIC_RUN_ID" not in os.environ:
        return device
    import torch

    index = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(index)
    return f"cuda:{index}"


@contextmanager
def torch_settings(device: object = "cpu") -> Iterator[None]:
    """Meanwhile a tensor that names no device is on the host, and work on another `device` repeats for a seed."""
    with ExitStack() as stack:
        if str(device) != "cpu" or "torch" in sys.modules:
            import torch

            if torch.get_default_device().type != "cpu":
                stack.enter_context(torch.device("cpu"))
            if str(device) != "cpu":
                stack.enter_context(_DETERMINISM.held())
        yield


def _ask_for_determinism(undo: ExitStack) -> None:
    """Has sums taken in a fixed order, and not as atomic additions arrive. `undo` puts torch's settings back."""
    import torch.utils.deterministic

    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", _CUBLAS_WORKSPACE)
    if not torch.are_deterministic_algorithms_enabled():
        # The public function also imports torch's compiler, which takes seconds.
        # An operation of the user's own module that has no such algorithm warns, and is still carried out.
        torch._C._set_deterministic_algorithms(True, warn_only=True)
        undo.callback(torch._C._set_deterministic_algorithms, False)
    # Filling new tensors would add a launch to each, and timing convolutions could choose another algorithm each time.
    for owner, name in ((torch.utils.deterministic, "fill_uninitialized_memory"), (torch.backends.cudnn, "benchmark")):
        undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, False)


_DETERMINISM = ProcessSetting(_ask_for_determinism)

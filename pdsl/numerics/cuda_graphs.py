"""Replays the many small kernels of a function as one CUDA graph, so that the host launches them with one call.

A GPU finishes a small kernel sooner than Python can launch the next, so without this it mostly waits.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

Function = Callable[..., Sequence[Tensor]]

_WAIT_WARNING = "synchronizing CUDA operation"  # in what torch says when the host waits for the device


def graphed(function: Function, device: torch.device, warm_ups: int = 1) -> Function:
    """A function that gives the same results, from a graph if the device has those.

    `function` maps tensors to tensors, and must launch the same kernels at every call: their shapes are fixed, and
    whatever else varies is in tensors that it is given or that are changed in place. Each result is overwritten by the
    next call. The first `warm_ups` calls run as usual, and must leave nothing to be set up later.
    """
    module = torch.get_device_module(device)
    return _Graphed(function, module, device, warm_ups) if hasattr(module, "CUDAGraph") else function


class _Graphed:
    """Captures a function after its warm-up. One that makes the host wait cannot be captured, and is left as it is."""

    def __init__(self, function: Function, module: Any, device: torch.device, warm_ups: int) -> None:
        """`module` is torch's own for the device, such as `torch.cuda`."""
        self._function = function
        self._module = module
        self._device = device
        self._warm_ups = warm_ups
        self._waits = False
        self._calls = 0
        self._graph: Any = None
        self._inputs: list[Tensor] = []
        self._outputs: Sequence[Tensor] = ()

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        self._calls += 1
        if self._calls <= self._warm_ups + self._waits:  # a first call may wait only to upload its constants
            return self._watched(inputs)
        if self._waits:
            return self._function(*inputs)
        with self._module.device(self._device):
            if self._graph is None:
                self._capture(inputs)
            else:
                for kept, given in zip(self._inputs, inputs, strict=True):
                    kept.copy_(given)
            self._graph.replay()
        return self._outputs

    def _watched(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Calls the function on the stream that will capture it, and notes whether the host had to wait."""
        module = self._module
        usual = module.current_stream(self._device)
        stream = _side_stream(module, self._device)
        stream.wait_stream(usual)
        mode = module.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as heard, module.stream(stream):
            warnings.simplefilter("always")
            module.set_sync_debug_mode("warn")
            try:
                outputs = self._function(*inputs)
            finally:
                module.set_sync_debug_mode(mode)
                usual.wait_stream(stream)
        self._waits = any(_WAIT_WARNING in str(warning.message) for warning in heard)
        return outputs

    def _capture(self, inputs: Sequence[Tensor]) -> None:
        """Records the kernels, which read copies of these inputs."""
        self._inputs = [tensor.clone() for tensor in inputs]
        graph = self._module.CUDAGraph()
        stream = _side_stream(self._module, self._device)
        with self._module.graph(graph, stream=stream, capture_error_mode="thread_local"):
            self._outputs = self._function(*self._inputs)
        self._graph = graph


@cache
def _side_stream(module: Any, device: torch.device) -> Any:
    """The stream that captures, as the default one cannot. There is one, since cuBLAS keeps a workspace for each."""
    return module.Stream(device)

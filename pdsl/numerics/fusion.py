"""Compiles a function of tensors into fused loops with `torch.compile`, where a C++ compiler is at hand."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx

_OPTIONS: dict[str, Any] = {"cpp.enable_floating_point_contract_flag": "fast"}  # a product and a sum in one instruction


def fused(function: Callable[..., Any], *example: torch.Tensor) -> Callable[..., Any]:
    """The same function for tensors of the example's shapes. Without a working compiler it is left as it is."""
    function(*example)  # fills the caches, which tracing must not
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            compiled = torch.compile(make_fx(function)(*example), dynamic=False, fullgraph=True, options=_OPTIONS)
            compiled(*example)
    except Exception:  # torch has no one class for a missing compiler, a missing header or an untraceable operation
        return function
    return compiled

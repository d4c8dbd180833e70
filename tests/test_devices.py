"""The device paths, on a pretend device that keeps CUDA's rules, and on CUDA where there is a GPU.

The pretend device cannot be taken out of torch again, so each test that needs it runs in a process of its own.
"""

import pytest
import torch

import pdsl
from pdsl.numerics.cuda_graphs import graphed
from pdsl.numerics.devices import own_device, torch_settings
from pdsl.solvers.computing import computing_on


def graphs_follow_their_inputs(device):
    place = torch.device(device)
    calls = []

    def quiet(x):
        calls.append(1)
        return [(x.sin() * x).cumsum(0)]

    def waiting(x):
        return [x * float(x.sum())]

    replayed, left = graphed(quiet, place), graphed(waiting, place)
    for shift in range(5):
        x = torch.arange(4.0) + shift
        assert torch.allclose(replayed(x.to(place))[0].cpu(), (x.sin() * x).cumsum(0), atol=1e-5)
        assert torch.allclose(left(x.to(place))[0].cpu(), x * x.sum())
    assert len(calls) == 2  # to warm up, and to capture


CHECKS = [graphs_follow_their_inputs]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("check", CHECKS)
def test_on_cuda(check):
    check("cuda")


def test_determinism_is_asked_for_only_meanwhile():
    with torch_settings("meta"), torch_settings("meta"):
        assert torch.are_deterministic_algorithms_enabled()
    assert not torch.are_deterministic_algorithms_enabled()


def test_each_rank_takes_its_own_gpu(monkeypatch):
    chosen = []
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    assert own_device("cuda") == "cuda"
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "test")
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert [own_device("cuda"), own_device("cpu"), chosen] == ["cuda:3", "cpu", [3]]


def test_a_full_device_is_a_plain_error():
    with pytest.raises(pdsl.ConvergenceError, match="out of memory on meta"), computing_on("meta"):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

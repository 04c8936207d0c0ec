"""A model that exceeds the card is saved without all of it being in RAM."""

import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from cuda_support import OPTIONS
from safetensors import torch as safetensors
from support import MIB, assert_same_bits
from torch.utils._python_dispatch import TorchDispatchMode

from teraio_lightning import offload


class Copies(TorchDispatchMode):
    """Notes the most bytes that copies from the GPU have held at once."""

    def __init__(self):
        super().__init__()
        self.storages, self.most = weakref.WeakSet(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op is torch.ops.aten._to_copy.default and args[0].is_cuda and result.is_cpu:
            self.storages.add(result.untyped_storage())
            self.most = max(self.most, sum(storage.nbytes() for storage in self.storages))
        return result


def tensors(device):
    weights = {f"layer.{i}": torch.full((2, MIB), float(i), device=device) for i in range(48)}
    halves = torch.arange(12.0).to(device).chunk(2)
    odd = {
        "é": torch.ones(3, 1, dtype=torch.bfloat16),
        "scalar": torch.tensor(7),
        "none": torch.ones(0, 2),
        "flags": torch.ones(5, dtype=torch.bool),
    }
    return weights | {"first": halves[0], "second": halves[1]} | {k: v.to(device) for k, v in odd.items()}


def test_safetensors_writes_the_same_file_one_tensor_at_a_time():
    safetensors.save_file(tensors("cpu"), "stock.safetensors", {"format": "pt"})
    with offload(**OPTIONS) as run:
        state = tensors("cuda")
        with Copies() as copies:
            safetensors.save_file(state, filename="ours.safetensors", metadata={"format": "pt"})
        with pytest.raises(RuntimeError, match="share memory"):
            safetensors.save_file(state | {"again": state["layer.0"]}, "ours.safetensors")
        with pytest.raises(ValueError, match="contiguous"):
            safetensors.save_file(state | {"layer.0": state["layer.0"].T}, "ours.safetensors")
        del state
    assert run.stats.host_read_bytes and 0 < copies.most <= 16 * MIB
    assert Path("ours.safetensors").read_bytes() == Path("stock.safetensors").read_bytes()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_lets_go_of_what_it_has_written():
    with offload(**OPTIONS) as run:
        state = tensors("cuda") | {"on the host": torch.ones(4)}
        with Copies() as copies:
            dcp.save(state, checkpoint_id="saved", no_dist=True)
        assert state.pop("on the host").tolist() == [1] * 4
        del state
    dcp.load(
        loaded := {k: torch.zeros_like(v) for k, v in tensors("cpu").items()},
        checkpoint_id="saved",
        no_dist=True,
    )
    assert run.stats.host_read_bytes and 0 < copies.most <= 32 * MIB
    assert_same_bits(loaded, tensors("cpu"))

"""How long an operator takes on a GPU: its arithmetic or its memory traffic, whichever is slower."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from teraio_lightning.backends.calibration import Speed
from teraio_lightning.planner.plan import UNMEASURED, Machine
from teraio_lightning.planner.wear import SPARING_UNDER_ALLOWANCE
from teraio_lightning.runtime.operators import Operator
from teraio_lightning.torch_private import flops_of, storage_of, tree_leaves

GROUPED_MM = "aten._grouped_mm.default"
_LAUNCH_SECONDS = 4e-6
_ATTENTION_BACKWARD = 2.5  # times the forward pass, whose scores it computes again


class Gpu(NamedTuple):
    """Rates are what training sustains, well below the data sheet's."""

    memory: int
    fp32_flops: float
    half_flops: float
    memory_bandwidth: float
    host_link: float


GPUS = {
    "a100": Gpu(80 * 10**9, 16e12, 190e12, 1.6e12, 24e9),
    "h100": Gpu(80 * 10**9, 42e12, 480e12, 2.5e12, 50e9),
    "h100-nvl": Gpu(94 * 10**9, 42e12, 480e12, 2.5e12, 50e9),
    "l40s": Gpu(48 * 10**9, 50e12, 220e12, 0.7e12, 24e9),
    "rtx3060": Gpu(12 * 10**9, 8e12, 24e12, 0.3e12, 24e9),
    "rtx3070": Gpu(8 * 10**9, 12e12, 38e12, 0.38e12, 24e9),
    "rtx3080": Gpu(10 * 10**9, 18e12, 56e12, 0.65e12, 24e9),
    "rtx3090": Gpu(24 * 10**9, 22e12, 66e12, 0.8e12, 24e9),
    "rtx4060": Gpu(8 * 10**9, 9e12, 28e12, 0.23e12, 12e9),
    "rtx4060ti": Gpu(16 * 10**9, 13e12, 41e12, 0.24e12, 12e9),
    "rtx4070": Gpu(12 * 10**9, 17e12, 55e12, 0.43e12, 24e9),
    "rtx4080": Gpu(16 * 10**9, 29e12, 92e12, 0.6e12, 24e9),
    "rtx4090": Gpu(24 * 10**9, 50e12, 155e12, 0.85e12, 24e9),
    "rtx5060ti": Gpu(16 * 10**9, 14e12, 44e12, 0.38e12, 24e9),
    "rtx5070": Gpu(12 * 10**9, 19e12, 58e12, 0.57e12, 50e9),
    "rtx5080": Gpu(16 * 10**9, 34e12, 105e12, 0.8e12, 50e9),
    "rtx5090": Gpu(32 * 10**9, 63e12, 195e12, 1.5e12, 50e9),
}
PCIE_4_DRIVE = Speed(6e9, 6e9, 3e9, 3e9)


def with_assumed_links(machine: Machine) -> Machine:
    """A run measures only the links that it uses. The others are taken to be those of a PC with PCIe 4."""
    if machine.host_link == UNMEASURED:
        machine = replace(machine, host_link=GPUS["rtx4090"].host_link)
    if machine.ssd_read == UNMEASURED:
        machine = replace(machine, ssd_read=PCIE_4_DRIVE.read, ssd_write=PCIE_4_DRIVE.write)
        machine = replace(machine, ssd_duplex=PCIE_4_DRIVE.duplex, sparing=SPARING_UNDER_ALLOWANCE)
    return machine


def seconds_on(gpu: Gpu, op: Operator, args: Any, kwargs: Any, result: Any) -> float:
    inputs, outputs = _tensors((args, kwargs)), _tensors(result)
    if "empty" in op.name:
        return _LAUNCH_SECONDS
    if op.shape_only:
        inputs = []
    elif op.name == "aten.embedding.default":  # reads the rows it returns, not the table
        inputs = outputs
    elif op.written and not outputs:
        outputs = _tensors([args[at] for at in op.written if at < len(args)])
    traffic = sum(min(tensor.nbytes, storage_of(tensor).nbytes()) for tensor in inputs + outputs)
    if "_scaled_dot_product" in op.name:
        flops = _attention_flops(op, args)
    elif op.name == GROUPED_MM:  # however tokens are routed, each meets one expert's matrix
        flops = (
            2 * args[0].numel() * args[1].size(-1) / (len(args[0]) if args[0].dim() > args[1].dim() else 1)
        )
    else:
        flops = flops_of(op.func, args, kwargs, result)
    rate = gpu.half_flops if inputs and inputs[0].element_size() <= 2 else gpu.fp32_flops
    return max(flops / rate, traffic / gpu.memory_bandwidth, _LAUNCH_SECONDS)


def _attention_flops(op: Operator, args: Any) -> float:
    backward = "backward" in op.name
    query, key = args[backward : backward + 2]
    causal = any(value is True for value in args)
    flops: float = 4 * query.numel() * key.shape[-2] / (2 if causal else 1)
    return flops * (_ATTENTION_BACKWARD if backward else 1)


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [
        leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided
    ]

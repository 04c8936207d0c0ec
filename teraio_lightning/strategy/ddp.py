"""The strategy behind `strategy="teraio"`: one device, or several through DDP."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy, Strategy
from lightning.pytorch.utilities import rank_zero_warn
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import override

from teraio_lightning.config import OPTIONS, Directories, Size, TeraIOConfig, reject_unknown
from teraio_lightning.runtime.session import Session
from teraio_lightning.strategy.lightning_private import let_strategy_deny_being_distributed
from teraio_lightning.strategy.offloading import Offloading
from teraio_lightning.torch_private import small_ddp_buckets
from teraio_lightning.units import MIB

_STOCK_BUCKET_SIZE = 25 * MIB
_LARGEST_BUCKET = 0.6  # of the budget

_DDP_OPTIONS = [
    name
    for kind in (DDPStrategy, DistributedDataParallel)
    for name in inspect.signature(kind).parameters
    if name not in ("kwargs", "module", "device_ids")
]


class TeraIOStrategy(Offloading, DDPStrategy):
    """Trains within a memory budget by moving idle tensors to SSD and host RAM, with the same bits as stock.

    An option left at None comes from its `TERAIO_*` environment variable, or else has its default.

    Args:
        memory_budget: Device memory that training may use, per rank: bytes, "20GiB", or a share of what
            is free, such as "80%". Default: 90%.
        offload_dirs: A directory, several, or a mapping from local rank to either. Default: /var/tmp.
        host_memory: Size of the host RAM tier, per rank. Default: half the free RAM, divided among local
            ranks, on CUDA; none on CPU.
        ssd_bandwidth: Cap in bytes a second, in each direction, per rank. Default: none.
        min_tensor_size: Smaller storages stay resident. Default: 1 MiB.
        profile_steps: Profile at least this many optimizer steps. Default: the fewest that suffice.
        profile_epochs: Profile this many epochs instead.
        backend: "auto" uses GPUDirect Storage where it works, "gds" insists on it, "posix" never tries.
        checksums: Verify everything that is read back from the SSD. Default: false.
        plan_file: A JSON file that the plan is saved to, and reused from to skip profiling.
        recompute: Whether the plan may drop activations and compute them again. Default: true.
        defer_update: Whether it may move the optimizer's update into the next forward pass. Default: false.
        **kwargs: Options of Lightning's `DDPStrategy` and PyTorch's `DistributedDataParallel`.
    """

    def __init__(
        self,
        *,
        memory_budget: Size | None = None,
        offload_dirs: Directories | Mapping[int, Directories] | None = None,
        host_memory: Size | None = None,
        ssd_bandwidth: Size | None = None,
        min_tensor_size: Size | None = None,
        profile_steps: int | None = None,
        profile_epochs: int | None = None,
        backend: str | None = None,
        checksums: bool | None = None,
        plan_file: str | Path | None = None,
        recompute: bool | None = None,
        defer_update: bool | None = None,
        **kwargs: Any,
    ) -> None:
        given = locals()
        reject_unknown(kwargs, [*OPTIONS, *_DDP_OPTIONS])
        self.config = TeraIOConfig.from_options(**{name: given[name] for name in OPTIONS})
        if hasattr(sys, "ps1") or sys.flags.interactive:  # a notebook has no script to launch again
            kwargs.setdefault("start_method", "fork")
        super().__init__(**kwargs)

    @classmethod
    @override
    def register_strategies(cls, strategy_registry: Any) -> None:
        strategy_registry.register(
            "teraio", cls, description="Offloads idle tensors; DDP on several devices", override=True
        )

    @property
    def _alone(self) -> bool:
        return self.num_nodes * self.num_processes == 1

    @property
    @override
    def local_rank(self) -> int:
        return 0 if self._alone else super().local_rank

    @property
    @override
    def global_rank(self) -> int:
        return 0 if self._alone else super().global_rank

    @property
    @override
    def world_size(self) -> int:
        return 1 if self._alone else super().world_size

    @override
    def set_world_ranks(self) -> None:
        if not self._alone:
            super().set_world_ranks()

    @override
    def _configure_launcher(self) -> None:
        if not self._alone:
            super()._configure_launcher()

    @override
    def setup_distributed(self) -> None:
        if not self._alone:
            super().setup_distributed()

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if not self._alone:
            super().barrier(*args, **kwargs)

    @override
    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return obj if self._alone else super().broadcast(obj, src)

    @override
    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        return tensor if self._alone else super().reduce(tensor, group, reduce_op)

    @override
    def all_gather(self, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False) -> torch.Tensor:
        return tensor if self._alone else super().all_gather(tensor, group, sync_grads)

    @override
    def _setup_model(self, model: torch.nn.Module) -> Any:
        if self._alone:
            return model
        # Lightning does this on a side stream, for CUDA graphs. Gradients would then be accumulated there,
        # and the buckets allocated in a pool that is not compacted.
        return DistributedDataParallel(model, device_ids=self.determine_ddp_device_ids(), **self._ddp_kwargs)

    @override
    def _setup_model_and_more(self, trainer: Trainer) -> None:
        if self._alone:
            Strategy.setup(self, trainer)
            return
        assert Session.current is not None and self.lightning_module is not None
        budget, slice_size = Session.current.budget, Session.current.engine.slice_size
        gradients = sum(p.nbytes for p in self.lightning_module.parameters() if p.requires_grad)
        # A sum of two is the same in any order. With more ranks its rounding depends on the buckets,
        # so they stay as they are in stock DDP wherever that is possible.
        split_first_step = self.world_size == 2 or gradients > budget * _LARGEST_BUCKET
        if self.world_size == 2 and slice_size < _STOCK_BUCKET_SIZE:
            self._ddp_kwargs.setdefault("bucket_cap_mb", slice_size / MIB)
        elif self.world_size > 2 and split_first_step and not self._ddp_kwargs.get("find_unused_parameters"):
            rank_zero_warn(
                "DDP's first step reduces all gradients in one bucket, which does not fit in memory_budget. "
                "It is split, so that step's sums may round differently from stock DDP. With "
                "find_unused_parameters=True both use small buckets and agree bit for bit."
            )
        with small_ddp_buckets(slice_size, min(slice_size, _STOCK_BUCKET_SIZE) if split_first_step else None):
            super()._setup_model_and_more(trainer)


let_strategy_deny_being_distributed(TeraIOStrategy)

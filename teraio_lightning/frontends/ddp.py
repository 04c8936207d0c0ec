"""The strategy behind `strategy="teraio"`: one device, or several through DDP."""

from __future__ import annotations

import inspect
import sys
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy, Strategy, StrategyRegistry
from lightning.pytorch.utilities import rank_zero_warn
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import override

from teraio_lightning.frontends.lightning_private import let_strategy_deny_being_distributed
from teraio_lightning.frontends.strategy import OffloadingStrategy
from teraio_lightning.intercept.buckets import fitting_buckets
from teraio_lightning.session import Session

_DDP_OPTIONS = [
    name
    for kind in (DDPStrategy, DistributedDataParallel)
    for name in inspect.signature(kind).parameters
    if name not in ("kwargs", "module", "device_ids")
]


class TeraIOStrategy(OffloadingStrategy, DDPStrategy):
    """Trains within a memory budget by moving idle tensors to SSD and host RAM, with the same bits as stock.

    It takes teraio's options, and those of Lightning's `DDPStrategy` and PyTorch's `DistributedDataParallel`.
    """

    strategy_name = "teraio"
    _base_options = _DDP_OPTIONS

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
            in_notebook = hasattr(sys, "ps1") or sys.flags.interactive
            if in_notebook and self._start_method == "popen":  # there is no script to launch again
                self._start_method = "fork"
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
        budget, module = Session.current.memory.budget, self.lightning_module
        with fitting_buckets(budget, module, self.world_size, self._ddp_kwargs, rank_zero_warn):
            super()._setup_model_and_more(trainer)


let_strategy_deny_being_distributed(TeraIOStrategy)
TeraIOStrategy.register_strategies(StrategyRegistry)

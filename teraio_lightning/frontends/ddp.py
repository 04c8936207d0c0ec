"""The strategy behind `strategy="teraio"`: one device, or several through DDP."""

from __future__ import annotations

import inspect
import sys
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import Trainer, strategies
from lightning.pytorch.strategies import DDPStrategy, Strategy
from lightning.pytorch.utilities import rank_zero_warn
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import override

from teraio_lightning.frontends.devices import OneOrSeveralDevices
from teraio_lightning.frontends.strategy import OffloadingStrategy
from teraio_lightning.intercept.buckets import fitting_buckets
from teraio_lightning.session import Session

if TYPE_CHECKING:
    _Base = DDPStrategy
else:
    _Base = object


class Replicating(OffloadingStrategy, OneOrSeveralDevices, _Base):
    """All of `TeraIOStrategy` that is the same under both of Lightning's names."""

    strategy_name = "teraio"
    _base_options = tuple(
        name
        for kind in (DDPStrategy, DistributedDataParallel)
        for name in inspect.signature(kind).parameters
        if name not in ("kwargs", "module", "device_ids")
    )

    @override
    def set_world_ranks(self) -> None:
        """Lightning's first call once it knows the devices."""
        if not hasattr(self, "num_processes") or self._choose_base():
            return
        if (hasattr(sys, "ps1") or sys.flags.interactive) and self._start_method == "popen":
            self._start_method = "fork"  # a notebook has no script to launch again
        super().set_world_ranks()

    @override
    def _setup_model(self, model: torch.nn.Module) -> Any:
        if self.world_size == 1:
            return model
        # Lightning does this on a side stream, for CUDA graphs. Gradients would then be accumulated there,
        # and the buckets allocated in a pool that is not compacted.
        return DistributedDataParallel(model, device_ids=self.determine_ddp_device_ids(), **self._ddp_kwargs)

    @override
    def _setup_model_and_more(self, trainer: Trainer) -> None:
        assert Session.current is not None and self.lightning_module is not None
        budget, module = Session.current.memory.budget, self.lightning_module
        if self.world_size == 1:
            super()._setup_model_and_more(trainer)
            return
        with fitting_buckets(budget, module, self.world_size, self._ddp_kwargs, rank_zero_warn):
            super()._setup_model_and_more(trainer)


class _TakesDDPOptions(Strategy):
    """LightningCLI reads the options from the constructors' source, so this names the one that gets them."""

    def __init__(self, **kwargs: Any) -> None:
        vars(self).update(vars(DDPStrategy(**kwargs)))


class TeraIOStrategy(Replicating, _TakesDDPOptions):
    """Trains within a memory budget by moving idle tensors to SSD and host RAM, with the same bits as stock.

    It takes teraio's options, and those of Lightning's `DDPStrategy` and PyTorch's `DistributedDataParallel`.
    """

    _strategies = strategies


TeraIOStrategy.__abstractmethods__ = frozenset()  # each instance's base supplies them

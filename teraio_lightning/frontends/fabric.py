"""The strategies behind `Fabric(strategy="teraio")` and `Fabric(strategy="teraio_fsdp")`."""

from __future__ import annotations

import inspect
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from lightning.fabric import strategies
from lightning.fabric.plugins.io import CheckpointIO
from lightning.fabric.strategies.ddp import DDPStrategy
from lightning.fabric.strategies.model_parallel import ModelParallelStrategy
from lightning.fabric.strategies.strategy import Strategy, _BackwardSyncControl
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import override

from teraio_lightning.config import OPTIONS, TeraIOConfig, reject_unknown
from teraio_lightning.frontends.checkpoints import StreamingCheckpointIO
from teraio_lightning.frontends.devices import OneOrSeveralDevices
from teraio_lightning.frontends.offloading import Offloading
from teraio_lightning.frontends.sharding import automatic, private
from teraio_lightning.frontends.sharding.model import ShardedModel, is_sharded
from teraio_lightning.resources import Rank
from teraio_lightning.session import Session

if TYPE_CHECKING:
    _Base = Strategy
    _DDP = DDPStrategy
    _ModelParallel = ModelParallelStrategy
else:
    _Base = _DDP = _ModelParallel = object


class _OffloadingStrategy(_Base):
    """Offloads from its first use. Fabric has no end, so that lasts until other code wants to offload."""

    _offloading: Offloading | None = None

    def _take_options(self, options: dict[str, Any], *bases: type) -> dict[str, Any]:
        """Returns those that are for Lightning's class."""
        reject_unknown(
            options, [*OPTIONS, *(name for base in bases for name in inspect.signature(base).parameters)]
        )
        self._config = TeraIOConfig.from_options(**{name: options.pop(name, None) for name in OPTIONS})
        return options

    def _start(self) -> None:
        if self._offloading is None or self._offloading._session is not Session.current:
            Offloading.hand_over_to_a_trainer()
            ours: Any = self
            local_count = len(getattr(self, "parallel_devices", [None]))
            rank = Rank(ours.global_rank, ours.world_size, ours.local_rank, local_count)
            self._offloading = Offloading(self._config, None, self.root_device, rank)
            self._offloading._session.gives_way = lambda: True
            Offloading.watch_for_the_run(self._offloading._session)

    @property
    @override
    def checkpoint_io(self) -> CheckpointIO:
        self._checkpoint_io = self._checkpoint_io or StreamingCheckpointIO()
        return self._checkpoint_io

    @checkpoint_io.setter
    def checkpoint_io(self, io: CheckpointIO) -> None:
        self._checkpoint_io = io

    @override
    def setup_environment(self) -> None:
        super().setup_environment()
        self._start()

    @override
    def tensor_init_context(self) -> AbstractContextManager[Any]:
        self._start()
        return super().tensor_init_context()

    @override
    def module_init_context(self, empty_init: bool | None = None) -> AbstractContextManager[Any]:
        self._start()
        return super().module_init_context(empty_init)

    @override
    def module_to_device(self, module: torch.nn.Module) -> None:
        self._start()
        module.to(self.root_device)

    @override
    def backward(self, *args: Any, **kwargs: Any) -> None:
        self._start()
        super().backward(*args, **kwargs)

    @override
    def teardown(self) -> None:
        if self._offloading:
            self._offloading._close()
        super().teardown()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_offloading": None}


class Replicating(_OffloadingStrategy, OneOrSeveralDevices, _DDP):
    """All of `TeraIOFabricStrategy` that is the same under both of Lightning's names."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**self._take_options(options, DDPStrategy, DistributedDataParallel))

    @override
    def _set_world_ranks(self) -> None:
        """Fabric's first call once it knows the devices."""
        if hasattr(self, "num_processes") and not self._choose_base():
            super()._set_world_ranks()

    @override
    def setup_module(self, module: torch.nn.Module) -> Any:
        """On the main stream, as in `TeraIOStrategy`."""
        self._start()
        if self.world_size == 1:
            return module
        return DistributedDataParallel(module, self._determine_ddp_device_ids(), **self._ddp_kwargs)


class TeraIOFabricStrategy(Replicating, Strategy):
    """For Fabric. It takes the options of `TeraIOStrategy`, and those of Fabric's `DDPStrategy`."""

    _strategies = strategies


class _AlwaysReducing(_BackwardSyncControl):
    """Whole gradients would take as much room as the unsharded model."""

    @override
    def no_backward_sync(self, module: torch.nn.Module, enabled: bool) -> AbstractContextManager[None]:
        return nullcontext()


class Sharding(_OffloadingStrategy, _ModelParallel):
    """All of `TeraIOFabricFSDPStrategy` that is the same under both of Lightning's names."""

    def __init__(self, **options: Any) -> None:
        options = {"parallelize_fn": _unchanged, "tensor_parallel_size": 1} | options
        super().__init__(**self._take_options(options, ModelParallelStrategy))
        self._backward_sync_control = _AlwaysReducing()
        self._models: list[ShardedModel] = []

    @override
    def setup_environment(self) -> None:
        if self._data_parallel_size == "auto" and self._tensor_parallel_size != "auto":
            self._data_parallel_size = self.num_nodes * self.num_processes // self._tensor_parallel_size
        super().setup_environment()

    @override
    def module_to_device(self, module: torch.nn.Module) -> None:
        """`setup_module` does that, one unit at a time."""

    @override
    def setup_module(self, module: torch.nn.Module) -> torch.nn.Module:
        self._start()
        mesh = self.device_mesh["data_parallel"]
        with private.keeping_hooks(module):
            if self.world_size > 1 and not is_sharded(module):
                automatic.shard(module, mesh)
            module = super().setup_module(module).to(self.root_device)
        if self.world_size > 1:
            self._models.append(ShardedModel(module, mesh))
        return module

    @override
    def setup_optimizer(self, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
        automatic.follow_replacements(optimizer)
        return optimizer

    @override
    def backward(self, *args: Any, **kwargs: Any) -> None:
        with ExitStack() as stack:
            for model in self._models:
                stack.enter_context(model.backward())
            super().backward(*args, **kwargs)


class TeraIOFabricFSDPStrategy(Sharding, ModelParallelStrategy):
    """Shards each model in `setup`, unless that is done already. It takes the options of `TeraIOStrategy`."""


def _unchanged(module: torch.nn.Module, _: object) -> torch.nn.Module:
    return module

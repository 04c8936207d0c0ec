"""The strategies behind `Fabric(strategy="teraio")` and `Fabric(strategy="teraio_fsdp")`."""

from __future__ import annotations

from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from lightning.fabric.plugins.io import CheckpointIO
from lightning.fabric.strategies.ddp import DDPStrategy
from lightning.fabric.strategies.model_parallel import ModelParallelStrategy
from lightning.fabric.strategies.single_device import SingleDeviceStrategy
from lightning.fabric.strategies.strategy import Strategy, _BackwardSyncControl
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import override

from teraio_lightning.config import TeraIOConfig
from teraio_lightning.frontends.checkpoints import StreamingCheckpointIO
from teraio_lightning.frontends.offloading import Offloading
from teraio_lightning.frontends.sharding import automatic, private
from teraio_lightning.frontends.sharding.model import ShardedModel, is_sharded
from teraio_lightning.session import Rank, Session


class _OffloadingStrategy(Strategy):
    """Offloads from its first use. Fabric has no end, so that lasts until other code wants to offload."""

    _config: TeraIOConfig
    _offloading: Offloading | None = None

    def _start(self) -> None:
        if self._offloading is None or self._offloading._session is not Session.current:
            ours: Any = self
            local_count = len(getattr(self, "parallel_devices", [None]))
            rank = Rank(ours.global_rank, ours.world_size, ours.local_rank, local_count)
            self._offloading = Offloading(self._config, None, self.root_device, rank)
            self._offloading._session.gives_way = lambda: True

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


class _OneDevice(_OffloadingStrategy, SingleDeviceStrategy):
    """Fabric lets only this base class go without `launch` and a distributed sampler."""


class FabricStrategy(_OffloadingStrategy, DDPStrategy):
    """Takes its options from the `TERAIO_*` variables."""

    def __init__(self) -> None:
        super().__init__()
        self._config = TeraIOConfig.from_options()

    @override
    def _configure_launcher(self) -> None:
        """The first call after the devices are known."""
        if self.num_nodes * self.num_processes > 1:
            super()._configure_launcher()
            return
        settings = self.root_device, self.accelerator, self._checkpoint_io, self.precision
        self.__class__ = _OneDevice  # type: ignore[assignment]
        SingleDeviceStrategy.__init__(self, *settings)  # type: ignore[arg-type]

    @override
    def setup_module(self, module: torch.nn.Module) -> DistributedDataParallel:
        """On the main stream, as in `TeraIOStrategy`."""
        self._start()
        return DistributedDataParallel(module, self._determine_ddp_device_ids())


class _AlwaysReducing(_BackwardSyncControl):
    """Whole gradients would take as much room as the unsharded model."""

    @override
    def no_backward_sync(self, module: torch.nn.Module, enabled: bool) -> AbstractContextManager[None]:
        return nullcontext()


class FabricFSDPStrategy(_OffloadingStrategy, ModelParallelStrategy):
    """Shards each model in `setup`, unless that is done already. Reads the `TERAIO_*` variables."""

    def __init__(self) -> None:
        super().__init__(lambda module, _: module, tensor_parallel_size=1)
        self._config, self._backward_sync_control = TeraIOConfig.from_options(), _AlwaysReducing()
        self._models: list[ShardedModel] = []

    @override
    def setup_environment(self) -> None:
        self._data_parallel_size = self.num_nodes * self.num_processes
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

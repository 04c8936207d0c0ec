"""The strategy behind `strategy="teraio_fsdp"`: a sharded model, with each rank's tensors offloaded."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import ModelParallelStrategy, Strategy, StrategyRegistry
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from typing_extensions import override

from teraio_lightning.frontends.checkpoints import StreamingCheckpointIO, local_path
from teraio_lightning.frontends.lightning_private import let_strategy_take_any_precision, materialize
from teraio_lightning.frontends.sharding import loading, modules, optimizers, saving
from teraio_lightning.frontends.sharding.collectives import Collectives
from teraio_lightning.frontends.sharding.coordinator import Barrier, Reason
from teraio_lightning.frontends.sharding.tensor import open_collectives, warn_of_broken_links
from teraio_lightning.frontends.strategy import OffloadingStrategy
from teraio_lightning.patching import replaced


class TeraIOFSDPStrategy(OffloadingStrategy, ModelParallelStrategy):
    """`TeraIOStrategy` with the model sharded: by FSDP2 if `configure_model` does so, or else automatically.

    Args:
        data_parallel_size: Ranks that share each shard. Default: all that tensor parallelism leaves.
        tensor_parallel_size: Ranks in each tensor-parallel group, for `configure_model` to use.
        **kwargs: teraio's options, and others of Lightning's `ModelParallelStrategy`.
    """

    strategy_name = "teraio_fsdp"
    _base_options = tuple(inspect.signature(ModelParallelStrategy).parameters)

    def __init__(
        self,
        *,
        data_parallel_size: int | Literal["auto"] = "auto",
        tensor_parallel_size: int | Literal["auto"] = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            data_parallel_size=data_parallel_size, tensor_parallel_size=tensor_parallel_size, **kwargs
        )
        self._collectives: Collectives | None = None  # unless the model shards itself, or has one rank
        self._buffers_are_stale = self._accumulating = self._may_number_by_model = False

    @override
    def setup_environment(self) -> None:
        if self._data_parallel_size == "auto" and self._tensor_parallel_size != "auto":
            self._data_parallel_size = self.num_nodes * self.num_processes // self._tensor_parallel_size
        super().setup_environment()

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @property
    def _scratch(self) -> Path:
        return self.config.directories(self.local_rank)[0]

    @override
    def _setup_model_and_more(self, trainer: Trainer) -> None:
        self._collectives = None
        if self.world_size > 1 and not modules.shards_itself(self._module):
            self._collectives = open_collectives(self.root_device, self._timeout)
        if self._layer_sync and self._collectives and trainer.state.fn == "fit":
            self._layer_sync.apply(self._module)  # the base class ignores `sync_batchnorm`
        # The base class insists on this hook, because it would not shard by itself.
        has_hook = is_overridden("configure_model", self._module)
        with nullcontext() if has_hook else replaced(self._module, "configure_model", lambda: None):
            super()._setup_model_and_more(trainer)

    @override
    def model_to_device(self) -> None:
        """Shards the model on the way, once its precision is set and before there are optimizers."""
        module = self._module
        if self._collectives:
            modules.shard(module, self._collectives)
        else:
            self._warn_of_unreduced_parameters()
        with modules.moving_to(module, self.root_device):
            super().model_to_device()
        self._broadcast_buffers()
        self._buffers_are_stale = True

    def _broadcast_buffers(self) -> None:
        mesh = self._collectives.mesh if self._collectives else self.device_mesh["data_parallel"]
        modules.broadcast_buffers(self._module, mesh.get_group())

    def _warn_of_unreduced_parameters(self) -> None:
        named = self._module.named_parameters()
        name = next((name for name, p in named if p.requires_grad and not isinstance(p, DTensor)), None)
        if name and self.device_mesh["data_parallel"].size() > 1:
            rank_zero_warn(
                f"configure_model leaves {name} unsharded, so its gradient is not averaged and each rank "
                "trains its own. Pass its module to fully_shard too, or leave sharding to teraio_fsdp."
            )

    @override
    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        if self._collectives:
            for optimizer in self.optimizers:
                optimizers.prepare(optimizer, self._collectives)

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        result = self._step(super().training_step, args, kwargs)
        self._buffers_are_stale = self._module.automatic_optimization and not self._accumulating
        return result

    @override
    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step(super().validation_step, args, kwargs)

    @override
    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step(super().test_step, args, kwargs)

    @override
    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step(super().predict_step, args, kwargs)

    def _step(self, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Buffers follow rank 0's whenever they would in DDP."""
        if self._collectives and self._buffers_are_stale and self._module.trainer.state.fn == "fit":
            self._broadcast_buffers()
        self._buffers_are_stale = False
        with modules.ending_forwards():
            return step(*args, **kwargs)

    @contextmanager
    @override
    def block_backward_sync(self) -> Iterator[None]:
        """Gradients are reduced all the same: whole ones would take as much room as the unsharded model."""
        with replaced(self, "_accumulating", True):
            yield

    @override
    def backward(
        self, closure_loss: torch.Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        run_backward = self.precision_plugin.backward

        def run_and_reduce(*args: Any, **kwargs: Any) -> None:
            with modules.ending_forwards():
                run_backward(*args, **kwargs)
            if self._collectives:
                self._collectives.wait_for_all(Barrier(Reason.END_OF_BACKWARD))
                warn_of_broken_links()

        # `post_backward` would be too late for `on_after_backward`.
        with replaced(self.precision_plugin, "backward", run_and_reduce):
            return super().backward(closure_loss, optimizer, *args, **kwargs)

    @override
    def on_validation_end(self) -> None:
        """FSDP2 leaves its root gathered until a backward pass, and would drop what hooks do to that copy."""
        for module in self._module.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    on_test_end = on_predict_end = on_validation_end

    @override
    def on_exception(self, exception: BaseException) -> None:
        if self._collectives:
            self._collectives.failed = True

    @override
    def teardown(self) -> None:
        try:
            if self._collectives and not self._collectives.failed:  # others may have batches left
                self._collectives.wait_for_all(Barrier(Reason.END_OF_RUN))
        finally:
            super().teardown()
        if self._layer_sync and self._collectives and self._module.trainer.state.fn == "fit":
            self._layer_sync.revert(self._module)

    @property
    @override
    def restore_checkpoint_after_setup(self) -> bool:
        """Hooks come in DDP's order, unless the model is written for the base class."""
        return modules.shards_itself(self._module)

    @property
    @override
    def lightning_restore_optimizer(self) -> bool:
        return True

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        return Strategy.lightning_module_state_dict(self)

    @override
    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return Strategy.optimizer_state(self, optimizer)

    @override
    def _write_checkpoint(
        self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any
    ) -> None:
        filepath = self.broadcast(filepath)
        path = local_path(filepath)
        # Only a local directory can be replaced in one step, and a plugin expects one dictionary.
        is_default = type(self.checkpoint_io) is StreamingCheckpointIO and storage_options is None
        if path and is_default and self._save_distributed_checkpoint:
            saving.save_directory(checkpoint, path, self._module, self.optimizers)
        else:
            saving.save_file(checkpoint, filepath, self.checkpoint_io, storage_options, self._scratch)

    @override
    def load_checkpoint(
        self, checkpoint_path: str | Path, weights_only: bool | None = None
    ) -> dict[str, Any]:
        self._forget_loss()
        self._open()
        materialize(self._module, self.root_device)
        self._register()
        path = self.broadcast(checkpoint_path)
        self._may_number_by_model = False
        if loading.is_directory(path):
            fitting = self._module.trainer.state.fn == "fit"
            return loading.load_shards(
                path, self._module, self.root_device, self._scratch, weights_only, optimizers=fitting
            )
        checkpoint = self.checkpoint_io.load_checkpoint(path, weights_only=weights_only)
        # The base class writes a plain dictionary, where others write the module's ordered one.
        self._may_number_by_model = type(checkpoint.get("state_dict")) is dict
        return checkpoint

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        self._module.load_state_dict(loading.model_state(checkpoint["state_dict"], self._module), strict)
        self._register()

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        states = []
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            if self._may_number_by_model:
                state = loading.in_optimizer_order(state, optimizer, self._module)
            states.append(optimizers.laid_out_for(optimizer, state))
        Strategy.load_optimizer_state_dict(self, {"optimizer_states": states})
        self._register()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_collectives": None}


let_strategy_take_any_precision(TeraIOFSDPStrategy)
TeraIOFSDPStrategy.register_strategies(StrategyRegistry)

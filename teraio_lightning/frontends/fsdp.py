"""The strategy behind `strategy="teraio_fsdp"`: a sharded model, with each rank's tensors offloaded."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import ModelParallelStrategy, Strategy
from torch.optim import Optimizer
from typing_extensions import override

from teraio_lightning.callbacks.base import TeraIOCallback
from teraio_lightning.frontends.checkpoints import StreamingCheckpointIO, local_path
from teraio_lightning.frontends.lightning_private import let_strategy_take_any_precision, materialize
from teraio_lightning.frontends.sharding import automatic, loading, private, saving
from teraio_lightning.frontends.sharding.model import ShardedModel, is_sharded
from teraio_lightning.frontends.sharding.order import order
from teraio_lightning.frontends.strategy import OffloadingStrategy
from teraio_lightning.patching import replaced

if TYPE_CHECKING:
    _Base = ModelParallelStrategy
else:
    _Base = object


class Sharding(OffloadingStrategy, _Base):
    """All of `TeraIOFSDPStrategy` that is the same under both of Lightning's names.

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
        self.sharded: ShardedModel | None = None  # from setup on, unless there is only one rank
        self._moving = ExitStack()  # undone once the model is on its device
        self._buffers_are_stale = self._accumulating = self._may_number_by_model = False

    @override
    def connect(self, model: LightningModule) -> None:
        super().connect(model)
        callbacks = model.trainer.callbacks  # type: ignore[attr-defined]
        if not any(isinstance(callback, _UnevenBatches) for callback in callbacks):
            callbacks.insert(0, _UnevenBatches())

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

    @property
    def _shards_itself(self) -> bool:
        return is_sharded(self._module) and not hasattr(self._module, automatic.RUN_AS_FORWARD)

    def _shard(self) -> None:
        """Comes before a model on the meta device gets memory, and before a checkpoint is read."""
        if self.world_size > 1 and not is_sharded(self._module):
            with private.keeping_hooks(self._module):
                automatic.shard(self._module, self.device_mesh["data_parallel"])

    @override
    def _prepare_model(self) -> None:
        self.sharded = None
        self._shard()

    @override
    def _setup_model_and_more(self, trainer: Trainer) -> None:
        if self._layer_sync and not self._shards_itself and trainer.state.fn == "fit":
            self._layer_sync.apply(self._module)  # the base class ignores `sync_batchnorm`
        with self._moving:
            self._moving.enter_context(private.keeping_hooks(self._module))
            if self._module.configure_model.__qualname__.startswith(
                "ModelHooks."
            ):  # the base class wants its own
                self._moving.enter_context(replaced(self._module, "configure_model", lambda: None))
            super()._setup_model_and_more(trainer)

    @override
    def model_to_device(self) -> None:
        super().model_to_device()
        self._moving.close()
        if self.world_size > 1:
            self.sharded = ShardedModel(self._module, self.device_mesh["data_parallel"])
        self._buffers_are_stale = True

    @override
    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        for optimizer in self.optimizers:
            automatic.follow_replacements(optimizer)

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
        if not self.sharded:
            return step(*args, **kwargs)
        if self._buffers_are_stale and self._module.trainer.state.fn == "fit" and not self._shards_itself:
            self.sharded.broadcast_buffers()
        self._buffers_are_stale = False
        return self.sharded.run(partial(step, *args, **kwargs))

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
            with self.sharded.backward() if self.sharded else nullcontext():
                run_backward(*args, **kwargs)

        # `post_backward` would be too late for `on_after_backward`.
        with replaced(self.precision_plugin, "backward", run_and_reduce):
            return super().backward(closure_loss, optimizer, *args, **kwargs)

    @override
    def on_validation_end(self) -> None:
        if self.sharded:
            self.sharded.reshard()

    on_test_end = on_predict_end = on_validation_end

    @override
    def on_exception(self, exception: BaseException) -> None:
        self.on_validation_end()

    @override
    def barrier(self, name: str | None = None) -> None:
        self._check_order("a barrier")
        super().barrier(name)

    @override
    def broadcast(self, obj: Any, src: int = 0) -> Any:
        self._check_order("a broadcast")
        return super().broadcast(obj, src)

    @override
    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if group is None and isinstance(tensor, torch.Tensor):
            self._check_order("the reduction of a metric")
        return super().reduce(tensor, group, reduce_op)

    def _check_order(self, what: str) -> None:
        """A rank that uses the model alone in a hook then gets an error, where it would wait for ever."""
        if self.sharded:
            order().check(what)

    @override
    def teardown(self) -> None:
        self.on_validation_end()
        super().teardown()
        if self._layer_sync and not self._shards_itself and self._module.trainer.state.fn == "fit":
            self._layer_sync.revert(self._module)

    @property
    @override
    def restore_checkpoint_after_setup(self) -> bool:
        """Hooks come in DDP's order, unless the model is written for the base class."""
        return self._shards_itself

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
        self._shard()
        with private.keeping_hooks(self._module):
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
            states.append(loading.optimizer_state(state, optimizer))
        Strategy.load_optimizer_state_dict(self, {"optimizer_states": states})
        self._register()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"sharded": None}


class TeraIOFSDPStrategy(Sharding, ModelParallelStrategy):
    """`TeraIOStrategy` with the model sharded by FSDP2: automatically, unless `configure_model` does it."""


class _UnevenBatches(TeraIOCallback):
    """`predict` does not pad the data, so some ranks have fewer batches. This comes before users' hooks."""

    @override
    def on_predict_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if sharded := getattr(trainer.strategy, "sharded", None):
            sharded.lend_shards()


let_strategy_take_any_precision(TeraIOFSDPStrategy)

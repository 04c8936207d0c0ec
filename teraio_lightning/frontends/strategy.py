"""What both of the Trainer's strategies add to their Lightning base class.

The strategy starts each batch, which then follows the plan. `LifetimeProfiler` ends training batches, and
says when enough has been profiled for the plan to be frozen.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins.io import CheckpointIO
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from typing_extensions import override

from teraio_lightning.backends import integrity
from teraio_lightning.callbacks.profiler import LifetimeProfiler
from teraio_lightning.config import OPTIONS, Directories, Size, TeraIOConfig, reject_unknown
from teraio_lightning.errors import ConfigError, OffloadError
from teraio_lightning.frontends.checkpoints import StreamingCheckpointIO
from teraio_lightning.frontends.offloading import Offloading
from teraio_lightning.memory.adoption import named_state
from teraio_lightning.memory.registry import storages_in
from teraio_lightning.registration import STRATEGIES
from teraio_lightning.resources import Rank
from teraio_lightning.session import Session
from teraio_lightning.torch_private import parts_of

if TYPE_CHECKING:
    _Base = ParallelStrategy
else:
    _Base = object


class OffloadingStrategy(_Base):
    """A mixin. Owns the session, from the model's construction to teardown."""

    strategy_name: str  # in Lightning's registry
    _base_options: Sequence[str]  # what `kwargs` may hold
    session: Session | None = None  # None also while working inside another trainer's
    # Why the model in memory is not to be trusted, since an earlier run: it may be half updated.
    _loss: OffloadError | None = None

    def __init__(
        self,
        *,
        memory_budget: Size | None = None,
        offload_dirs: Directories | Mapping[int, Directories] | None = None,
        host_memory: Size | None = None,
        ssd_bandwidth: Size | None = None,
        max_ssd_writes: Size | None = None,
        min_tensor_size: Size | None = None,
        profile_steps: int | None = None,
        profile_epochs: int | None = None,
        backend: str | None = None,
        checksums: bool | None = None,
        plan_file: str | Path | None = None,
        recompute: bool | None = None,
        override_checkpointing: bool | None = None,
        **kwargs: Any,
    ) -> None:
        """An option left at None comes from its `TERAIO_*` variable, or else has its default.

        Args:
            memory_budget: Device memory that training may use, per rank: bytes, "20GiB", or a share of
                what is free, such as "80%". Default: 90%.
            offload_dirs: A directory, several, or a mapping from local rank to either. "none" offloads to
                host RAM alone. Default: /var/tmp, or the user's cache if that is in RAM.
            host_memory: Size of the host RAM tier, per rank. Default: 80% of the free RAM, divided among
                local ranks, on CUDA; none on CPU.
            ssd_bandwidth: Cap in bytes a second, in each direction, per rank. Default: none.
            max_ssd_writes: Cap on what is written to SSD in a day, per rank: "10TB/day" or "unlimited".
                Default: 10 TB and then 3 TB a day on the system's drive, and none on others.
            min_tensor_size: Smaller storages stay resident. Default: 1 MiB.
            profile_steps: Profile at least this many optimizer steps. Default: the fewest that do.
            profile_epochs: Profile this many epochs instead.
            backend: "auto" uses GPUDirect Storage where it works, "gds" insists, "posix" never tries.
            checksums: Verify everything that is read back from the SSD. Default: true.
            plan_file: A JSON file that the plan is saved to, and reused from to skip profiling. Default:
                one in the user's cache.
            recompute: Whether the plan may drop activations and compute them again. Default: true.
            override_checkpointing: Whether a function under gradient checkpointing may run only once, where
                that is faster and changes no bit. Default: true.
        """
        given = locals()
        reject_unknown(kwargs, [*OPTIONS, *self._base_options])
        self.config = TeraIOConfig.from_options(**{name: given[name] for name in OPTIONS})
        super().__init__(**kwargs)

    @classmethod
    @override
    def register_strategies(cls, strategy_registry: Any) -> None:
        description = STRATEGIES[cls.strategy_name].description
        strategy_registry.register(cls.strategy_name, cls, description, override=True)

    @property
    @override
    def checkpoint_io(self) -> CheckpointIO:
        if self._checkpoint_io is None:
            self._checkpoint_io = StreamingCheckpointIO()
        return super().checkpoint_io

    @checkpoint_io.setter
    def checkpoint_io(self, io: CheckpointIO) -> None:
        if _is_a(io, "AsyncCheckpointIO"):
            raise ConfigError(
                "AsyncCheckpointIO reads a copy of the whole model on another thread, where offloading "
                "cannot follow. Remove the plugin: teraio streams checkpoints to disk."
            )
        self._checkpoint_io = io

    @override
    def connect(self, model: LightningModule) -> None:
        if model is not self.lightning_module:
            self._loss = None
        super().connect(model)
        callbacks = model.trainer.callbacks  # type: ignore[attr-defined]
        if not any(isinstance(callback, LifetimeProfiler) for callback in callbacks):
            savers = (index for index, callback in enumerate(callbacks) if _is_a(callback, "Checkpoint"))
            callbacks.insert(next(savers, len(callbacks)), LifetimeProfiler())

    @contextmanager
    @override
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """Covers `configure_model` and `init_module`, so that a model spills as it is built."""
        running = (
            self.lightning_module is not None and self.lightning_module.trainer.state.status == "running"
        )
        opened = self._open() and not running
        try:
            with super().tensor_init_context(empty_init):
                yield
        finally:
            # A GPU tensor has no form that is usable without the session, so there it stays open for `fit`.
            if opened and self.session:
                offloading = self.session.memory.residency.offloading
                if self.root_device.type == "cpu" or not offloading:
                    self._close()

    @override
    def setup(self, trainer: Trainer) -> None:
        self._open()
        assert self.lightning_module is not None
        for storage in set(storages_in(list(self.lightning_module.parameters()))):
            integrity.verify_guarded(storage)
        self._prepare_model()
        if self.session:
            lasting = _state_bytes(self.lightning_module, training=trainer.state.fn == "fit")
            self.session.store.check_space(lasting - self.session.stats.budget)
        self._register()
        self._setup_model_and_more(trainer)
        self._register()

    def _prepare_model(self) -> None:
        """Leaves this rank with its own share of the model, before any of that is offloaded."""

    def _setup_model_and_more(self, trainer: Trainer) -> None:
        super().setup(trainer)

    @override
    def load_checkpoint(
        self, checkpoint_path: str | Path, weights_only: bool | None = None
    ) -> dict[str, Any]:
        self._forget_loss()
        self._open()
        self._register()
        checkpoint = super().load_checkpoint(checkpoint_path, weights_only)
        self._register()
        return checkpoint

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        super().load_optimizer_state_dict(checkpoint)
        self._register()

    @override
    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None
    ) -> None:
        if loss := self._loss or (self.session and self.session.memory.loss):
            message = f"{filepath} was not saved, since the model may be damaged or half updated. {loss}"
            if not isinstance(sys.exception(), OffloadError):
                raise OffloadError(message)
            rank_zero_warn(message)  # a second error would keep Lightning from tearing down
            return
        if self.session and self.world_size > 1:  # another rank's damage may have reached this one's weights
            self.session.memory.exclusively(partial(self.session.memory.verify, wait=True))
            self.barrier()
        self._write_checkpoint(checkpoint, filepath, storage_options)

    def _write_checkpoint(
        self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any
    ) -> None:
        super().save_checkpoint(checkpoint, filepath, storage_options)

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        """From here, `training_step`, `backward` and `optimizer_step` run under the plan."""
        super().on_train_batch_start(batch, batch_idx)
        if self.session and self.lightning_module and (profiler := self._profiler()):
            self.session.start_batch(
                batch, **profiler.describe_batch(self.lightning_module.trainer, batch_idx)
            )

    @override
    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(super().validation_step, args, kwargs)

    @override
    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(super().test_step, args, kwargs)

    @override
    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(super().predict_step, args, kwargs)

    def _evaluate(self, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Each stage and data loader has its own plan. `args` are a batch, its index, and its loader's."""
        if not (self.session and (module := self.lightning_module)):
            return step(*args, **kwargs)
        self.session.start_evaluation(args[:1], (module.trainer.state.stage, args[2:]), type(module).__name__)
        result = step(*args, **kwargs)
        self.session.end_evaluation()
        return result

    def _profiler(self) -> LifetimeProfiler | None:
        """The batch size finder removes all callbacks, and then nothing would end a batch."""
        assert self.lightning_module is not None
        callbacks = self.lightning_module.trainer.callbacks  # type: ignore[attr-defined]
        return next((callback for callback in callbacks if isinstance(callback, LifetimeProfiler)), None)

    @override
    def batch_to_device(self, *args: Any, **kwargs: Any) -> Any:
        self._check_budget()
        return super().batch_to_device(*args, **kwargs)

    @override
    def post_backward(self, closure_loss: torch.Tensor) -> None:
        super().post_backward(closure_loss)
        self._check_budget()

    def _check_budget(self) -> None:
        """For the batch size finder's batches, which are not marked."""
        if self.session:
            self.session.check_budget()

    @override
    def teardown(self) -> None:
        session, failing = self.session, sys.exception() is not None
        self._close()
        # Tensors that were lost raise when they are moved, which must not hide why they were.
        with suppress(RuntimeError) if self._loss else nullcontext():
            super().teardown()
        if session and session.memory.loss:
            session.refuse_saving()
            if not failing:
                raise session.memory.loss

    def _open(self) -> bool:
        """Returns whether this call opened a session."""
        Offloading.hand_over_to_a_trainer()
        if Session.current:
            if Session.current.thread != threading.get_ident():
                raise ConfigError(
                    "Another thread is already training with teraio. Use one process for each job."
                )
            return False
        module = self.lightning_module
        self.session = Session(
            self.config,
            self.root_device,
            Rank(
                self.global_rank,
                self.world_size,
                self.local_rank,
                len(vars(self)["_parallel_devices"] or [None]),
            ),
            occupied=_state_bytes(module, training=False) if module and self.root_device.type == "cpu" else 0,
            log=lambda text: rank_zero_info(f"teraio: {text}"),
            warn=rank_zero_warn,
        )
        self.session.gives_way = self._was_interrupted  # Lightning skips teardown if an `on_exception` raises
        self.session.signals.between_batches = getattr(self.cluster_environment, "requeue_signal", None)
        Offloading.watch_for_the_run(self.session)
        return True

    def _was_interrupted(self) -> bool:
        return self.lightning_module is not None and self.lightning_module.trainer.interrupted

    def _forget_loss(self) -> None:
        """A checkpoint is about to replace the tensors that could not be trusted."""
        if self._loss and self.lightning_module:
            for storage in storages_in(
                [t for *_, t in named_state([self.lightning_module], self.optimizers)]
            ):
                integrity.unguard(storage)
        self._loss = None

    def _close(self) -> None:
        """Lightning tears down again after an error, so the session is kept until this has succeeded."""
        if session := self.session:
            session.close()
            self.session, self._loss = None, self._loss or session.memory.loss

    def _register(self) -> None:
        if Session.current and self.lightning_module:
            Session.current.register(self.lightning_module, self.optimizers)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"session": None}


def _is_a(value: object, name: str) -> bool:
    """Whether it is an instance of that class of Lightning's, under either of the package's names."""
    return any(kind.__name__ == name and "lightning" in kind.__module__ for kind in type(value).__mro__)


def _state_bytes(module: torch.nn.Module, *, training: bool) -> int:
    """Weights and gradients. The optimizer's state is not known before its first step."""
    return sum(
        part.nbytes * (1 + (training and parameter.requires_grad))
        for parameter in module.parameters()
        for part in parts_of(parameter)
    )

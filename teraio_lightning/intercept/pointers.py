"""Decides how long a tensor stays in place after its address has been taken.

Nothing shows when a kernel that was given an address has been launched, so the pin lasts for the next few
operators, and for as long as the caller holds the address. A loop over a whole model may take addresses with
no operator in between, as Triton optimizers and parameter counters do. So on a GPU, where the budget cannot
be exceeded, the oldest addresses that nobody holds any more give way when nothing else can.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from teraio_lightning.errors import ConfigError
from teraio_lightning.frames import package_of, while_running
from teraio_lightning.gate.library import native
from teraio_lightning.intercept.addresses import Address
from teraio_lightning.intercept.second_pass import UnseenWrites
from teraio_lightning.memory.names import Holder, Name
from teraio_lightning.memory.pins import Condition
from teraio_lightning.memory.record import StorageRecord
from teraio_lightning.runtime.executor import Executor
from teraio_lightning.torch_private import Storage, address_of, impl_of, in_backward

_OPERATORS = 16  # a kernel is launched within this many operators of taking its pointers
_POINTERS = 16  # and has at most this many large tensors, if they barely fit in the budget together
# These ask every storage of a model for its address only to find the tied ones, so nothing is fetched.
_ONLY_NAMES = (
    *("torch.serialization", "torch._tensor", "safetensors", "transformers", "accelerate", "huggingface_hub"),
    *("diffusers", "peft"),
)
# This one also asks each tensor, to tell which views cover their storage.
_ONLY_NAMES_TENSORS = "torch.export.pt2_archive._package_weights"
# apex's and DeepSpeed's modules of this name launch kernels as they go through their lists of tensors.
_MULTI_TENSOR_APPLY = "multi_tensor_apply"
# Their optimizers hand tensors to C++, which takes pointers there.
_FUSED_OPTIMIZERS = ("apex", "deepspeed", "transformer_engine", "colossalai", "fairscale")


class Pointers:
    """Pins storages for raw pointers. Its callers hold the gate's lock."""

    def __init__(self, executor: Executor, writes: UnseenWrites) -> None:
        self._executor, self._memory, self._writes = executor, executor.memory, writes
        self._can_yield = not executor.memory.device.reads_host
        self._count = 0  # of the pointers so far
        self.returns = 0  # how often the main thread has come back from C++ to Python, when that was watched

    def for_python(
        self, owner: Any, storage: Storage, take: Callable[[], int], caller: FrameType
    ) -> int | None:
        """Answers `data_ptr` of a tensor or a storage. None if a plain integer will do."""
        # torch.storage only passes the address on, so the real caller is further up.
        while caller.f_back and caller.f_globals.get("__name__") == "torch.storage":
            caller = caller.f_back
        asking = str(caller.f_globals.get("__name__"))
        only_names = asking == _ONLY_NAMES_TENSORS or (owner is storage and asking.startswith(_ONLY_NAMES))
        if not only_names:
            self._writes.note_pointer(impl_of(storage))
        record = self._memory.registry.find(storage)
        if not (record and record.offloadable):
            if record and record.relied_on:
                self._lend(record, caller)
            return self._of_unmoving(storage, take, is_tracked=record is not None, only_names=only_names)
        name = record.name = record.name or Name(native.unmapped_address(record.size), moves=True)
        holder = Holder(name)
        if only_names:
            return _named(take(), storage, holder)
        held, use = weakref.ref(holder), holder.use
        over, is_old = self._lend(record, caller)
        self._memory.pins.add(
            [record],
            lambda: (use.hashed or not held()) and over(),
            yields=lambda: use.hashed or (not held() and (use.compared or is_old())),
        )
        return _named(take(), storage, holder)

    def _of_unmoving(
        self, storage: Storage, take: Callable[[], int], *, is_tracked: bool, only_names: bool
    ) -> int | None:
        """An untracked storage may be adopted later. Its name then stays, and so does it, if it is in use."""
        registry = self._memory.registry
        if storage.device != registry.device or not address_of(storage):
            return None
        may_move = not is_tracked and storage.nbytes() >= self._memory.budget.min_size
        if not (may_move or registry.names.is_taken(storage)):
            return None
        name = registry.names.where_it_is(storage)
        holder = Holder(name)
        if not only_names:
            name.holders.add(holder)
        return _named(take(), storage, holder)

    def for_cpp(self, record: StorageRecord) -> None:
        """The gate's hook has seen C++ take a pointer, which may be in use until that call returns."""
        caller = sys._getframe()
        while caller.f_back and package_of(caller) == "teraio_lightning":
            caller = caller.f_back
        self._writes.note_pointer(record.storage)
        over, is_old = self._lend(record, caller)
        returns = self.returns
        native.call_when_idle()
        streams = _MULTI_TENSOR_APPLY in str(caller.f_globals.get("__name__"))
        unknowable = in_backward() or threading.current_thread() is not threading.main_thread()

        def has_returned() -> bool:
            return self.returns > returns

        self._memory.pins.add(
            [record],
            lambda: (unknowable or has_returned()) and over(),
            yields=lambda: (streams or has_returned()) and is_old(),
        )

    def _lend(self, record: StorageRecord, caller: FrameType) -> tuple[Condition, Condition]:
        """Returns when the pointer's time is over, and when enough others have followed it."""
        is_relied_on = record.relied_on or ((record.watched or record.host_end) and not record.exposed)
        if record.state or not record.is_pinned or is_relied_on:
            self._executor.access([record], writes=True)
        else:  # it stays in memory anyway, and has nothing that a write would outdate
            native.count_write(record)
            record.exposures += 1
            for recorder in () if record.is_weight else self._executor.batch.recorders:
                recorder.note_write(record)
        self._count += 1
        count, until = self._count + _POINTERS, self._executor.operators + _OPERATORS

        def is_old() -> bool:
            return self._can_yield and self._count > count

        if native.trains():
            return lambda: self._executor.operators > until, is_old
        # Training's operators say nothing about another thread, so there it lasts for the library's call.
        while caller.f_back and package_of(caller.f_back) == package_of(caller):
            caller = caller.f_back
        is_running = while_running(caller)
        return lambda: not is_running(), is_old


def _named(address: int, storage: Storage, holder: Holder) -> int:
    return address and Address(address, holder.name.start + address - address_of(storage), holder)


def refuse_unseen_optimizer(optimizer: object) -> None:
    """Before PyTorch 2.13, nothing shows a pointer that C++ takes, and such an update would be lost."""
    kind = next(
        (k for k in type(optimizer).__mro__ if k.__module__.partition(".")[0] in _FUSED_OPTIMIZERS), None
    )
    if kind and not native.has_hook():
        raise ConfigError(
            f"{kind.__module__}.{kind.__name__} updates tensors from C++, which teraio can follow only on "
            "PyTorch 2.13 or later. Upgrade PyTorch, or use torch.optim.AdamW(fused=True)."
        )

"""Reuses the 16-bit copy that autocast makes of a weight, so that the weight itself can stay away."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from teraio_lightning.gate.shared import shared
from teraio_lightning.memory.manager import MemoryManager
from teraio_lightning.memory.record import StorageRecord
from teraio_lightning.runtime.call import Call
from teraio_lightning.torch_private import storage_of, tensor_count, tensor_on

_alias = torch.ops.aten.alias.default
_HALF_TYPES = (5, 15)  # float16 and bfloat16, as the dispatcher numbers them


class _Cast(NamedTuple):
    """A copy, and what must still be true of it and its weight."""

    tensor: Tensor
    record: StorageRecord
    version: int
    source: tuple[object, ...]


class CastCache:
    """Owns one cast of each weight: until the step's last batch, or for good if the weight is frozen.

    A cast is handed out again only while nobody else holds it, and neither it nor its weight has changed.
    """

    def __init__(self, memory: MemoryManager) -> None:
        self._registry, self._device = memory.registry, memory.device
        self._casts: dict[StorageRecord, _Cast] = {}
        self._frozen: set[StorageRecord] = set()
        self._more_batches = False
        memory.residency.on_death.append(self._forget)

    def start_batch(self, *, active: bool, more_batches: bool) -> None:
        shared.casting, self._more_batches = active, more_batches

    def end_batch(self, *, ends_step: bool) -> None:
        self._more_batches = False
        if ends_step:
            self._casts = {weight: cast for weight, cast in self._casts.items() if weight in self._frozen}

    def clear(self) -> None:
        shared.casting = False
        self._casts.clear()

    def cast(self, call: Call, run: Callable[[], Tensor]) -> Tensor | None:
        """Answers a call of `_to_copy` on a weight, which `run` carries out. None if that gains nothing."""
        ((tensor,), options), (weight,) = call.arguments, call.inputs
        if not self._may_reuse(weight, tensor, options):
            return None
        view = tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.is_neg()
        source = weight.version, options["dtype"], *view
        keep = self._more_batches or not tensor.requires_grad
        cast = self._casts.pop(weight, None)
        if (
            cast
            and (cast.source, cast.version) == (source, cast.record.version)
            and _is_followed(cast.record)
        ):
            if keep:
                self._casts[weight] = cast
            storage = storage_of(cast.tensor)
            # A new tensor, since an alias would be an inference tensor whenever the first cast was one.
            return tensor_on(storage, cast.tensor) if tensor_count(storage) == 1 else None
        del cast
        result = run()
        record = self._registry.find(storage_of(result))
        if keep and record and _is_followed(record):
            assert weight.label is not None
            record.set_label(("weights", f"{weight.label[1]} in 16 bits"))
            self._casts[weight] = _Cast(_alias(result), record, record.version, source)
            (self._frozen.discard if tensor.requires_grad else self._frozen.add)(weight)
        return result

    def _may_reuse(self, weight: StorageRecord, tensor: Tensor, options: dict[str, Any]) -> bool:
        """Whether these arguments narrow a whole weight, whose cast is or will be worth keeping."""
        only_type = options.keys() == {"dtype", "non_blocking"} and options["dtype"] in _HALF_TYPES
        if not only_type or tensor.dtype != torch.float32 or tensor.nbytes != weight.size:
            return False
        if tensor.requires_grad and not self._more_batches and weight not in self._casts:
            return False
        # A side stream has waited for the weight, but not for its cast.
        return _is_followed(weight) and not self._device.is_on_side_stream()

    def _forget(self, record: StorageRecord) -> None:
        self._casts.pop(record, None)
        self._frozen.discard(record)


def _is_followed(record: StorageRecord) -> bool:
    """Whether every change to it shows in its version."""
    return record.offloadable and not record.pins

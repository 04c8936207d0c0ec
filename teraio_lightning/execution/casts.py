"""Reuses the 16-bit copy that autocast makes of a weight, so that the weight itself can stay away."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from teraio_lightning.memory.manager import MemoryManager
from teraio_lightning.torch_private import has_storage, storage_of, tensor_count
from teraio_lightning.tracking.record import StorageRecord

_alias = torch.ops.aten.alias.default


class _Cast(NamedTuple):
    """A copy, and what must still be true of it and its weight."""

    tensor: Tensor
    record: StorageRecord
    version: float
    source: tuple[object, ...]


class CastCache:
    """Owns one cast of each weight: until the step's last batch, or for good if the weight is frozen.

    A cast is handed out again only while nobody else holds it, and neither it nor its weight has changed.
    """

    def __init__(self, memory: MemoryManager) -> None:
        self._registry, self._pins, self._device = memory.registry, memory.pins, memory.device
        self._casts: dict[StorageRecord, _Cast] = {}
        self._frozen: set[StorageRecord] = set()
        self.active = False  # whether casts are looked at
        self._more_batches = False
        memory.residency.on_death.append(self._forget)

    def start_batch(self, *, active: bool, more_batches: bool) -> None:
        self.active, self._more_batches = active, more_batches

    def end_batch(self, *, ends_step: bool) -> None:
        self._more_batches = False
        if ends_step:
            self._casts = {weight: cast for weight, cast in self._casts.items() if weight in self._frozen}

    def clear(self) -> None:
        self.active = False
        self._casts.clear()

    def cast(
        self, weight: StorageRecord, tensor: Tensor, options: dict[str, Any], run: Callable[[], Any]
    ) -> Any:
        """Stands for `_to_copy`, which `run` carries out."""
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
            return _alias(cast.tensor) if tensor_count(storage_of(cast.tensor)) == 1 else run()
        del cast
        result = run()
        record = self._registry.find(storage_of(result))
        if keep and record and _is_followed(record):
            assert weight.label is not None
            record.label = "weights", f"{weight.label[1]} in 16 bits"
            self._casts[weight] = _Cast(_alias(result), record, record.version, source)
            (self._frozen.discard if tensor.requires_grad else self._frozen.add)(weight)
        return result

    def weight_under(self, tensor: Tensor, options: dict[str, Any]) -> StorageRecord | None:
        """None unless these arguments of `_to_copy` narrow a whole weight, and that may be reused."""
        if len(options) != 1 or options.get("dtype") not in (torch.bfloat16, torch.float16):
            return None
        if tensor.dtype != torch.float32 or not has_storage(tensor) or self._pins.scope:
            return None
        record = self._registry.find(storage_of(tensor))
        if not (record and record.is_weight and _is_followed(record)):
            return None
        if tensor.requires_grad and not self._more_batches and record not in self._casts:
            return None
        # A side stream has waited for the weight, but not for its cast.
        whole = tensor.nbytes == record.size
        return record if whole and not self._device.is_on_side_stream() else None

    def _forget(self, record: StorageRecord) -> None:
        self._casts.pop(record, None)
        self._frozen.discard(record)


def _is_followed(record: StorageRecord) -> bool:
    """Whether every change to it shows in its version."""
    return record.offloadable and not record.pins

"""Compares the two passes of a checkpointed function, while steps are recorded.

The gate cannot see what Python does between operators. A function may read a counter, a random generator or a
switch of its own, and so compute something else the second time. Each storage therefore gets a hash of how it
was made: the operator, its scalars, and the hashes of its inputs. Equal hashes mean equal passes.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

from teraio_lightning.memory.record import StorageRecord
from teraio_lightning.runtime.call import Call

_CAST = "aten._to_copy.default"


@dataclass
class Site:
    """All calls of one function on one kind of module."""

    # The default dtypes in each audited call's two passes. Lightning's "bf16-true" sets it for the first.
    audited: set[tuple[torch.dtype, torch.dtype]] = field(default_factory=set)
    differs: bool = False  # some call's second pass was not like its first


@dataclass
class SecondPass:
    """What a recorder is told of one. Its `twins` are added as backward takes them."""

    number: int
    site: Site
    twins: list[tuple[StorageRecord, StorageRecord]] = field(default_factory=list)


class Audit:
    """Owns the hashes of one batch's storages."""

    def __init__(self) -> None:
        self._hashes: dict[StorageRecord, int] = {}

    def hash_of(self, record: StorageRecord) -> int:
        """A weight's cast counts as the weight, since one pass may reuse a cast that the other has made."""
        return record.cast_of or self._hashes.get(record, record.key)

    def note(self, call: Call) -> None:
        inputs = tuple(map(self.hash_of, call.inputs))
        if call.op.name == _CAST and inputs and call.outputs and call.inputs[0].is_weight:
            self._hashes[call.outputs[0]] = inputs[0]
            return
        args, kwargs = call.arguments
        made = call.op.name, inputs, _outline((*args, *kwargs.values()))
        for index, record in enumerate(call.outputs if call.exposes else call.outputs + call.written):
            self._hashes[record] = hash((made, index))


def _outline(value: Any) -> object:
    if isinstance(value, (list, tuple)):
        return tuple(map(_outline, value))
    if isinstance(value, torch.Tensor):
        is_strided = value.layout == torch.strided and not value.is_nested
        return value.dtype, is_strided and (value.shape, value.stride(), value.storage_offset())
    return repr(value) if isinstance(value, (int, float, complex, str, torch.dtype)) else None

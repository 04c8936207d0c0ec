"""Leaves every tensor whole and ordinary when training ends, without pulling a large model into RAM.

What does not fit becomes a private mapping of the offload file, like a checkpoint loaded with `mmap=True`.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

import torch

from teraio_lightning.errors import OffloadError
from teraio_lightning.runtime.blocks import ARRIVING, AWAY, DROPPED, RESIDENT, Block
from teraio_lightning.runtime.engine import Engine
from teraio_lightning.storage import integrity
from teraio_lightning.torch_private import (
    OperatorMode,
    Storage,
    any_dispatches_itself,
    forbid_access,
    storage_of,
    swap_memory,
    unobserved,
)


def park(engine: Engine, move_to_cpu: Callable[[bool], None]) -> None:
    """`move_to_cpu` is Lightning's teardown, and is told whether the tensors fit on the device.

    A tensor that cannot be read back does not stop this. `room.loss` tells of it afterwards.
    """
    table, room, residency = engine.table, engine.room, engine.residency
    room.foresight = engine.replay = None
    engine.recorders = []
    residency.write_failure = engine.interruption = None
    with engine.between_operators():
        residency.spares.wanted = False
        residency.spares.shrink_to(0)
        with suppress(OffloadError):  # `room.loss` has it
            engine.deferred.run_all(None)
            engine.recomputer.restore_all()
        room.holds.release_finished()
        residency.reap()
        fits = table.live <= room.limit or not residency.offloading
        mapped = {} if fits else _map_everything(engine)
        try:
            integrity.verify(mapped.values())
        except OffloadError as error:
            room.loss = room.loss or error
        if table.device.type == "cpu":
            for block in list(mapped):
                if (storage := block()) is not None:
                    swap_memory(storage, mapped.pop(block))
                    block.state, block.movable = RESIDENT, False
    if mapped:
        with _CopiesAreMappings(engine, mapped), suppress(OffloadError):
            move_to_cpu(fits)
    engine.device.stop()
    room.lift_budget()
    with engine.between_operators():
        for block in list(table.blocks.values()):
            _load(engine, block)
    if not mapped:
        with suppress(RuntimeError) if room.loss else nullcontext():  # from the tensors that were lost
            move_to_cpu(fits)


def isolate_from_parent(engine: Engine) -> None:
    """In a forked child: evicted tensors stay readable, and what the child writes stays its own."""
    engine.passive = True
    for block in list(engine.table.blocks.values()) if engine.device.reads_host else ():
        if block.state in (AWAY, ARRIVING) and block.saved and (storage := block()) is not None:
            swap_memory(storage, engine.residency.store.map(block.saved, shared=False))


def _map_everything(engine: Engine) -> dict[Block, Storage]:
    room, residency, store = engine.room, engine.residency, engine.residency.store
    blocks = [block for block in engine.table.blocks.values() if block.movable and not block.holds]
    for block in blocks:
        if block.stash and not block.saved:
            _load(engine, block)
        elif block.state == ARRIVING:
            residency.cancel_fetch(block)
        if block.state == RESIDENT and block.movable:
            residency.leave(block, to_host=False)
    while residency.in_flight:
        room.stall()
    residency.write_failure = None  # what could not be written simply stays in memory
    while residency.free_one():
        pass
    mapped = {}
    for block in blocks:
        if block.state == AWAY and block.saved and block() is not None:
            mapped[block] = store.map_for_good(block.saved)
    return mapped


def _load(engine: Engine, block: Block) -> None:
    if (storage := block()) is None or block.state == RESIDENT:
        return
    engine.table.tick = block.tick = engine.table.tick + 1
    with suppress(OffloadError):
        if block.state != DROPPED:
            engine.room.prepare([block], 0)
        elif block.origin:
            engine.recomputer.restore(block)
    if block.state != RESIDENT and storage.device.type == "cuda":  # on the CPU it stays a mapping
        forbid_access(storage)


class _CopiesAreMappings(OperatorMode):
    """Answers `.cpu()` of an evicted GPU tensor with its bytes in the file."""

    def __init__(self, engine: Engine, mapped: dict[Block, Storage]) -> None:
        super().__init__()
        self._table, self._mapped = engine.table, mapped

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if any_dispatches_itself(types):
            return NotImplemented
        if func is torch.ops.aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
            source = args[0]
            plain = source.layout == torch.strided and kwargs.get("dtype") in (None, source.dtype)
            block = self._table.find(storage_of(source)) if plain else None
            if block in self._mapped and block.state == AWAY:
                with unobserved():
                    result = torch.empty(0, dtype=source.dtype, device="cpu")
                    return result.set_(
                        self._mapped[block], source.storage_offset(), source.shape, source.stride()
                    )
        return func(*args, **kwargs)

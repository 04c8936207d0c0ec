"""The engine's work cut down to its commonest case, since every line here is paid for on every operator."""

from __future__ import annotations

from typing import Any

import torch

from teraio_lightning.runtime.launcher import Launch
from teraio_lightning.runtime.operators import PLAIN_TENSORS, Operator
from teraio_lightning.runtime.replay import Replay
from teraio_lightning.runtime.room import Room
from teraio_lightning.torch_private import in_function_mode, storage_of

DECLINED = object()

# An ordinary operator's lists hold no tensors.
_NOT_TENSORS = frozenset({float, int, bool, str, list, type(None), torch.dtype})


class Shortcut:
    def __init__(self, room: Room, launch: Launch) -> None:
        self._room, self._residency, self._table, self._holds = room, room.residency, room.table, room.holds
        self._launch, self._runs_ahead = launch, room.residency.device.runs_ahead

    def run(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], replay: Replay | None) -> Any:
        """Runs an ordinary operator that is expected, has its inputs and has room. Declines any other."""
        table, room, residency = self._table, self._room, self._residency
        if self._holds.active or residency.write_failure or in_function_mode():
            return DECLINED
        if self._runs_ahead and residency.device.is_on_side_stream():
            return DECLINED
        if table.dead:
            residency.reap()
        table.tick = tick = table.tick + 1
        slots, given = [], 0
        for value in args:
            if type(value) in PLAIN_TENSORS:
                try:
                    block = table.blocks[id(storage_of(value))]
                except (KeyError, RuntimeError):  # untracked, or sparse
                    return DECLINED
                if block.state:
                    return DECLINED
                block.tick = tick
                slots.append(block.slot)
                given += block.size
            elif type(value) not in _NOT_TENSORS:
                return DECLINED
        if op.written:
            block = table.blocks[id(storage_of(args[0]))]
            if block.saved or block.feeds:
                return DECLINED

        if replay is None:
            growth = 0
            if room.is_tight():
                return DECLINED
        else:
            position = replay.cursor
            name, expected_slots, expected_bytes, made, growth, departures = replay.cues[position]
            if name != op.name or slots != expected_slots or given != expected_bytes:
                return DECLINED
            if table.resident + growth > room.limit:
                return DECLINED
            replay.position = position
            replay.cursor = position + 1
            replay.now = now = replay.base + position
            if now >= replay.wake_at:
                replay.prefetch(growth)

        if op.written:
            block.version += 1
            result = self._launch(op.quick, args, kwargs, given, 0)
        else:
            result = self._launch(op.quick, args, kwargs, given, growth)
            if table.dead:  # a new storage may have the id of one that just died
                residency.reap()
            if outputs := table.register(result):
                room.account(outputs)
                if replay is not None:
                    replay.bind(made, outputs)
        if replay is not None and (departures or replay.postponed):
            replay.finish([])
        return result

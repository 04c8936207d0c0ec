"""The table of tracked storages. Tracking storages, not tensors, makes views and ties no special case."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Container, Iterable
from math import inf
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from teraio_lightning.planning.trace import Kind
from teraio_lightning.torch_private import Storage, address_of, is_wrapper, is_zeros, parts_of, storage_of

if TYPE_CHECKING:
    from teraio_lightning.runtime.recompute import Origin
    from teraio_lightning.storage.executor import Transfer
    from teraio_lightning.storage.store import Copy

# Plain integers, with RESIDENT false, because every input of every operator is tested.
RESIDENT = 0
LEAVING = 1  # still in memory, which is freed once its copy is complete and the room is wanted
AWAY = 2
ARRIVING = 3  # being read into `buffer`, which replaces the placeholder when it is complete
DROPPED = 4  # nowhere: `origin` can make it again, or the deferred update has yet to


class Block(weakref.ref[Storage]):
    """A weak reference to one storage, and everything known about it."""

    __slots__ = (
        "address", "buffer", "due", "feeds", "holds", "key", "label", "movable", "on_side_stream", "origin",
        "queued_until", "saved", "size", "skew", "slot", "stash", "state", "tick", "transfer", "version",
    )  # fmt: skip
    __hash__ = object.__hash__
    __eq__ = object.__eq__
    __ne__ = object.__ne__

    key: int
    size: int
    movable: bool
    address: int  # of its device memory, once compaction needs to know
    on_side_stream: bool  # it has been used on one
    skew: int  # of the original address from PyTorch's alignment, since kernels may round by it
    state: int
    tick: int  # of the last operator that used it
    version: float  # counts its changes; infinite if they cannot be seen
    queued_until: int  # how far the deferred update must run before it may be used
    holds: int  # while above zero, something unseen may use its memory
    saved: Copy | None  # on the SSD; kept until the storage changes
    stash: Copy | None  # in host RAM; kept while the storage is away
    transfer: Transfer | None
    buffer: Storage | None  # what a read fills or, after its death, the memory that it had
    slot: int | None  # which of the replayed trace's tensors it is
    due: float  # when the replay expects its next use
    origin: Origin | None
    feeds: int  # equals the recomputer's epoch while a recipe relies on its contents
    label: tuple[Kind, str] | None


class Table:
    def __init__(self, device: torch.device, min_size: int) -> None:
        self.device, self.min_size = device, max(min_size, 1)
        self._on_cpu = device.type == "cpu"
        self.blocks: dict[int, Block] = {}
        # Storages die on any thread and in the middle of anything, so deaths queue up here.
        self.dead: deque[Block] = deque()
        self._on_death = self.dead.append
        self.tick = 0
        self.resident = 0
        self.live = 0

    def track(self, storage: Storage) -> Block:
        block = Block(storage, self._on_death)
        block.key = id(storage)
        block.size = size = storage.nbytes()
        block.movable = size >= self.min_size and self.is_own_memory(storage)
        block.state = block.version = block.queued_until = block.holds = block.feeds = block.skew = 0
        block.saved = block.stash = block.transfer = block.buffer = None
        block.slot = block.origin = block.label = None
        block.tick, block.due, block.address, block.on_side_stream = self.tick, inf, 0, False
        self.blocks[block.key] = block
        self.resident += size
        self.live += size
        return block

    def find(self, storage: Storage) -> Block | None:
        """Safe on any thread, and while deaths are still queued."""
        block = self.blocks.get(id(storage))
        return block if block is not None and block() is storage else None

    def is_own_memory(self, storage: Storage) -> bool:
        shared = self._on_cpu and storage.is_shared()
        return storage.resizable() and not shared and address_of(storage) != 0

    def gather(self, values: Iterable[Any], untracked: list[int] | None = None) -> list[Block]:
        """The blocks under some tensors or nested lists of them, in order and with repeats.

        `untracked` receives the ids of the storages that have no block.
        """
        found = []
        for value in values:
            if isinstance(value, Tensor):
                try:
                    key = id(storage_of(value))
                except RuntimeError:
                    found += self.gather(parts_of(value), untracked)
                    continue
                block = self.blocks.get(key)
                if block is not None:
                    found.append(block)
                elif untracked is not None:
                    untracked.append(key)
            elif isinstance(value, (list, tuple)):
                found += self.gather(value, untracked)
        return found

    def register(self, result: Any, untracked: Container[int] = ()) -> list[Block]:
        """Tracks what an operator allocated. Storages from before training stay their owner's business."""
        if isinstance(result, Tensor):
            if type(result) is not Tensor and is_wrapper(result):
                return self.register([part for part in parts_of(result) if part is not result], untracked)
            try:
                storage = storage_of(result)
            except RuntimeError:
                return self.register(parts_of(result), untracked)
            key = id(storage)
            if key in self.blocks or key in untracked or storage.device != self.device:
                return []
            return [self.track(storage)] if storage.resizable() and not is_zeros(result) else []
        if isinstance(result, (list, tuple)):
            return [block for item in result for block in self.register(item, untracked)]
        return []

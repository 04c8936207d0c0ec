"""The moves between a block's states. Memory is never freed before its copy is complete.

An evicted storage keeps its size but points elsewhere. On the CPU that is a mapping of its copy, so even
code that we cannot see reads the right bytes. On a GPU it is an address that faults.
"""

from __future__ import annotations

import heapq
import itertools
import weakref
from collections.abc import Callable

from teraio_lightning.errors import OffloadError
from teraio_lightning.runtime.blocks import ARRIVING, AWAY, DROPPED, LEAVING, RESIDENT, Block, Table
from teraio_lightning.runtime.layout import Layout
from teraio_lightning.runtime.spares import Spares
from teraio_lightning.storage.executor import Transfer
from teraio_lightning.storage.store import Store
from teraio_lightning.torch_private import Storage, address_of, swap_memory, tensor_count
from teraio_lightning.units import format_size

_ALIGNMENT = 64


class Residency:
    def __init__(self, table: Table, store: Store) -> None:
        self.table, self.store, self.device = table, store, store.device
        self.in_flight: set[Block] = set()
        self.leaving = 0  # bytes
        self.offloading = False
        self.spares = Spares()
        self.layout = Layout()
        self.writable = True
        self.write_failure: OffloadError | None = None  # until the engine has raised it
        self.read_failure: OffloadError | None = None
        self.on_death: list[Callable[[Block], None]] = []
        self.on_offloading: Callable[[], object] = tuple
        self._spare: list[tuple[float, int, Block]] = []
        self._order = itertools.count()

    def leave(self, block: Block, *, to_host: bool) -> bool:
        """Starts to evict a resident block. False if it cannot be written."""
        self._start_offloading()
        if to_host and self.writable:
            block.stash = self.store.reserve_host(block.size)
        copy = block.stash
        if copy is None and block.saved is None:
            if not self.writable:
                return False
            try:
                copy = block.saved = self.store.reserve_ssd(block.size)
            except OSError as error:
                self._write_failed(block, error)
                return False
        block.state = LEAVING
        self.leaving += block.size
        if copy is None:
            self._mark_spare(block)
        else:
            block.transfer = self.store.write(block, copy, 0, block)
            self.in_flight.add(block)
        return True

    def keep(self, block: Block) -> None:
        """Calls off an eviction."""
        unfinished = block.transfer is not None and not self._cancel(block)
        block.state = RESIDENT
        self.leaving -= block.size
        if block.stash:
            self._release_stash(block)
        elif unfinished:
            self.changed(block)

    def stop_moving(self, block: Block) -> None:
        """Leaves a block either resident, with no copy, or away."""
        if block.state == LEAVING:
            self.keep(block)
        elif block.state == ARRIVING:
            self.cancel_fetch(block)
        if block.state == RESIDENT:
            self.changed(block)

    def free_one(self) -> bool:
        """Frees the leaving block with a complete copy that is needed last. False if there is none."""
        while self._spare:
            if self.free(heapq.heappop(self._spare)[2]):
                return True
        return False

    def free(self, block: Block) -> bool:
        """Frees a block if it is leaving and its copy is complete."""
        storage = block()
        if block.state != LEAVING or block.transfer or storage is None:
            return False
        copy = block.stash or block.saved
        assert copy is not None
        mapped = self.device.reads_host
        stand_in = self.store.map(copy, shared=True) if mapped else self.device.placeholder(block.size)
        self._vacate(block, storage, stand_in, AWAY)
        self.leaving -= block.size
        return True

    def discard(self, block: Block) -> None:
        """Frees a resident block whose origin can make it again."""
        self._start_offloading()
        if (storage := block()) is not None:
            self._vacate(block, storage, self.device.placeholder(block.size), DROPPED)

    def fetch(self, block: Block, priority: float, spare: Storage | None) -> None:
        """Starts to read a block that is away; the caller has made room."""
        copy = block.stash or block.saved
        assert copy is not None
        buffer = self.allocate(block.size, block.skew) if spare is None else spare
        block.transfer = self.store.read(weakref.ref(buffer), copy, priority, block)
        block.buffer, block.state = buffer, ARRIVING
        self.note_memory(block, buffer)
        if block.on_side_stream:
            self.device.record_streams(buffer)
        self.table.resident += block.size
        self.in_flight.add(block)

    def allocate(self, size: int, skew: int) -> Storage:
        memory = self.device.allocate(size + skew)
        return memory[skew:] if skew else memory

    def copy_of(self, storage: Storage) -> tuple[Storage, int]:
        """A copy with the same skew, and that skew."""
        skew = address_of(storage) % _ALIGNMENT
        memory = self.allocate(storage.nbytes(), skew)
        memory.copy_(storage)
        return memory, skew

    def cancel_fetch(self, block: Block) -> None:
        self._cancel(block)
        self._note_freed(block)
        block.buffer, block.state = None, AWAY
        self.table.resident -= block.size

    def relocate(self, block: Block, memory: Storage) -> None:
        """Moves a resident block to other memory on the device, in stream order."""
        if block.state == RESIDENT and (storage := block()) is not None:
            with self.device.as_if_earlier_on(self.device.current_stream()):
                memory.copy_(storage)
            self._note_freed(block)
            block.address = address_of(memory)
            self.layout.assign(block, in_pool=True)
            swap_memory(storage, memory)

    def note_memory(self, block: Block, memory: Storage | None) -> None:
        """Called with what has just been allocated for a block."""
        if self.device.allocator and memory is not None:
            block.address = address_of(memory)
            self.layout.assign(block)

    def _note_freed(self, block: Block) -> None:
        if block.address:
            # The allocator holds memory back for the streams that it was recorded on.
            self.layout.freed(block, reusable=not block.on_side_stream)
            block.address = 0

    def occupy(self, block: Block, contents: Storage) -> None:
        """Gives a block without memory its contents, which are already counted as resident."""
        if (storage := block()) is not None:
            swap_memory(storage, contents)
        block.buffer, block.state = None, RESIDENT

    def hand_over(self, made: Block, block: Block) -> None:
        """Gives a block without memory that of a new one, which is left counting for nothing."""
        contents = made()
        assert contents is not None and made.state == RESIDENT
        self.occupy(block, contents)
        self.table.live -= made.size
        block.address, made.address = made.address, 0
        self.layout.assign(block)
        block.on_side_stream |= made.on_side_stream
        made.size, made.movable, block.tick = 0, False, self.table.tick

    def track_hollow(self, size: int) -> Storage:
        """A storage that `hand_over` will give memory."""
        self._start_offloading()
        storage = self.device.placeholder(size)
        block = self.table.track(storage)
        block.state, block.movable = DROPPED, size >= self.table.min_size
        self.table.resident -= size
        return storage

    def exchange(self, first: Block, second: Block) -> None:
        """Swaps the contents of two live blocks of one size, wherever those are."""
        for block in (first, second):
            if block.state == LEAVING:
                self.keep(block)
            elif block.state == ARRIVING:
                self.cancel_fetch(block)
        ours, theirs = first(), second()
        assert ours is not None and theirs is not None
        if first.on_side_stream or second.on_side_stream:
            first.on_side_stream = second.on_side_stream = True
            if first.state == RESIDENT:
                self.device.record_streams(ours)
        swap_memory(ours, theirs)
        first.address, second.address = second.address, first.address
        self.layout.assign(first)
        self.layout.assign(second)
        first.state, second.state = second.state, first.state
        first.saved, second.saved = second.saved, first.saved
        first.stash, second.stash = second.stash, first.stash

    def changed(self, block: Block) -> None:
        if block.saved:
            copy, block.saved = block.saved, None
            self.store.release(copy)

    def resized(self, block: Block, size: int) -> None:
        self.table.resident += size - block.size
        self.table.live += size - block.size
        self._note_freed(block)
        block.size = size
        self.note_memory(block, block())

    def settle(self, *, wait: bool = False) -> None:
        """Takes note of finished transfers; with `wait`, of at least one."""
        try:
            while transfer := self.store.executor.finished(wait=wait):
                if transfer.owner.transfer is transfer:
                    self._finish(transfer.owner, transfer)
                    wait = False
        except OffloadError as hang:
            self.writable, self.write_failure, self.read_failure = False, hang, hang
            for block in list(self.in_flight):
                self.keep(block) if block.state == LEAVING else self.cancel_fetch(block)

    def salvage(self, storage: Storage) -> None:
        """Takes the memory out of a storage as it dies. `reap` makes a spare of it."""
        block = self.table.find(storage)
        if block is None or not block.movable or block.state != RESIDENT:
            return
        if not tensor_count(storage) and storage.nbytes() == block.size:
            block.movable, block.buffer = False, self.device.placeholder(block.size)
            swap_memory(storage, block.buffer)

    def reap(self) -> None:
        table = self.table
        while table.dead:
            block = table.dead.popleft()
            if table.blocks.get(block.key) is not block:  # forgotten before its storage died
                continue
            del table.blocks[block.key]
            table.live -= block.size
            if block.state or block.saved:
                self._forget(block)
            else:
                table.resident -= block.size
            self._note_freed(block)
            if block.buffer is not None:
                self.spares.add(block.buffer, block.size)
            block.origin, block.buffer, block.movable = None, None, False
            for listener in self.on_death:
                listener(block)

    def _start_offloading(self) -> None:
        if not self.offloading:
            self.offloading = True
            self.on_offloading()

    def _forget(self, block: Block) -> None:
        self.stop_moving(block)
        if block.state == RESIDENT:
            self.table.resident -= block.size
        block.state = RESIDENT
        self._release_stash(block)
        self.changed(block)

    def _mark_spare(self, block: Block) -> None:
        if len(self._spare) > 2 * len(self.table.blocks):  # entries go stale when a block is kept
            waiting = {entry[2]: entry for entry in self._spare if entry[2].state == LEAVING}
            self._spare = sorted(waiting.values())
        heapq.heappush(self._spare, (-block.due, next(self._order), block))

    def _vacate(self, block: Block, storage: Storage, stand_in: Storage, state: int) -> None:
        if block.on_side_stream:
            self.device.record_streams(storage)
        self._note_freed(block)
        block.state = state  # first: after an interrupt, a needless fetch is the harmless mistake
        swap_memory(storage, stand_in)
        self.table.resident -= block.size
        self.spares.add(stand_in, block.size)  # which now has the memory

    def _cancel(self, block: Block) -> bool:
        """Returns whether the transfer had already succeeded."""
        transfer = block.transfer
        assert transfer is not None
        succeeded = self.store.executor.cancel(transfer)
        block.transfer = None
        self.in_flight.discard(block)
        if self.store.executor.hung:  # a late write must not land on space that was handed out again
            self._write_failed(block, TimeoutError("the drive stopped responding"))
        elif transfer.error and block.state == LEAVING:
            self._write_failed(block, transfer.error)
        return succeeded

    def _finish(self, block: Block, transfer: Transfer) -> None:
        if transfer.error and block.state == LEAVING:
            self.keep(block)
        elif transfer.error:
            self.cancel_fetch(block)
            self.read_failure = OffloadError(
                f"Reading {format_size(block.size)} back from {self.store.describe()} failed: "
                f"{transfer.error}. Check the drive, and resume from the last checkpoint."
            )
        else:
            if block.state == LEAVING:
                self._mark_spare(block)
            else:
                assert block.buffer is not None
                self.occupy(block, block.buffer)
                self._release_stash(block)
            block.transfer = None
            self.in_flight.discard(block)

    def _release_stash(self, block: Block) -> None:
        if block.stash:
            copy, block.stash = block.stash, None
            self.store.release(copy)

    def _write_failed(self, block: Block, error: BaseException) -> None:
        if self.writable:
            self.writable = False
            self.write_failure = OffloadError(
                f"Writing {format_size(block.size)} to {self.store.describe()} failed: {error}. "
                "No tensor was lost, so a checkpoint can still be saved. "
                "Free space there, or choose another drive with offload_dirs."
            )

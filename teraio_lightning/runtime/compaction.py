"""Keeps the CUDA allocator from failing on fragmentation.

Offloading frees blocks all over the pool, so enough free bytes need not include a free block that is large
enough. Before such a request, the range that is cheapest to clear is cleared. Its storages move to free
blocks elsewhere, by copies on the compute stream that nothing waits for, or else are evicted.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Callable, Iterable
from math import inf
from typing import NamedTuple

from teraio_lightning.devices.cuda_allocator import ALIGNMENT, LARGEST_SMALL_BLOCK, CachingAllocator
from teraio_lightning.runtime.blocks import LEAVING, RESIDENT, Block
from teraio_lightning.runtime.layout import Layout, Range
from teraio_lightning.runtime.residency import Residency
from teraio_lightning.torch_private import Storage, address_of, profiler_label
from teraio_lightning.units import round_up

_TRANSFER_COST = 30.0  # of a byte that is waited for on the link, against one copied within the device
_FEWEST_CANDIDATES = 6  # of the largest free ranges; more are tried until one needs no transfer


class _Window(NamedTuple):
    start: int
    stop: int
    blocks: list[Block]  # the largest first

    def overlaps(self, address: int, size: int) -> bool:
        return address < self.stop and address + size > self.start


class Compactor:
    """Owns the decision which resident storages make way for an allocation."""

    def __init__(
        self,
        residency: Residency,
        allocator: CachingAllocator,
        evict: Callable[[Block], bool],
        stall: Callable[[], None],
    ) -> None:
        self._residency, self._table, self._allocator = residency, residency.table, allocator
        self._evict, self._stall = evict, stall
        self._free_elsewhere = -1  # in the large blocks of other streams, at the last snapshot

    def make_contiguous(self, size: int) -> None:
        """Where no range can be cleared, the allocator is left to flush."""
        residency = self._residency
        if self._table.dead:
            residency.reap()
        if size <= max(LARGEST_SMALL_BLOCK, residency.layout.largest_free):
            return
        with profiler_label("teraio: compaction"):
            residency.settle()
            if self._unexplained_bytes():
                self._take_snapshot()
            if size > residency.layout.largest_free and (window := self._choose(round_up(size, ALIGNMENT))):
                self._clear(window)

    def check(self) -> None:
        """Forgets the layout if unseen code has allocated in it, or emptied the cache."""
        if self._unexplained_bytes() < 0:
            self._residency.layout, self._free_elsewhere = Layout(), -1

    def is_scattered(self) -> bool:
        """Whether tensors from before training, or flushes, keep the pool from being one range."""
        return len(self._allocator.segments()) > 1

    def _unexplained_bytes(self) -> int:
        return self._allocator.stats().large_free - self._free_elsewhere - self._residency.layout.free_bytes

    def _take_snapshot(self) -> None:
        segments = self._allocator.segments()
        if self._allocator.grow(segments):
            segments = self._allocator.segments()
        blocks = []
        for block in list(self._table.blocks.values()):
            memory = block() if block.state in (RESIDENT, LEAVING) else block.buffer
            if memory is not None and block.size > LARGEST_SMALL_BLOCK:
                block.address = address_of(memory)
                blocks.append(block)
        self._residency.layout = layout = Layout(segments, blocks)
        self._free_elsewhere = self._allocator.stats().large_free - layout.free_bytes

    def _choose(self, size: int) -> _Window | None:
        layout = self._residency.layout
        around_free = ((start, start + length) for length, start in reversed(layout.free))
        return self._cheapest(around_free, size) or self._cheapest(layout.edges(), size)

    def _cheapest(self, seeds: Iterable[tuple[int, int]], size: int) -> _Window | None:
        best, least = None, inf
        for tried, (start, stop) in enumerate(seeds):
            if tried >= _FEWEST_CANDIDATES and least <= size:
                break
            for upwards in (True, False):
                window = self._widen(start, stop, size, upwards, least)
                if window and (cost := self._cost(window)) < least:
                    best, least = window, cost
        return best

    def _widen(self, start: int, stop: int, size: int, upwards: bool, most: float) -> _Window | None:
        """Extends a free range to `size` in one direction, and in the other once something is in the way."""
        layout, blocks, cost, turned = self._residency.layout, [], 0.0, False
        while stop - start < size:
            neighbour = layout.after(stop) if upwards else layout.before(start)
            if neighbour is None or (extra := self._least_cost(neighbour)) == inf:
                if turned:
                    return None
                upwards, turned = not upwards, True
                continue
            if (cost := cost + extra) >= most:
                return None
            start, stop = min(start, neighbour[0]), max(stop, neighbour[1])
            if neighbour[2] is not None:
                blocks.append(neighbour[2])
        blocks.sort(key=lambda block: -block.size)
        # What is over lies at the start, where the allocator would put a block that moves.
        return _Window(stop - size, stop, blocks)

    def _least_cost(self, entry: Range) -> float:
        if (block := entry[2]) is None:
            return 0.0
        if not block.movable or block.holds or block.on_side_stream:
            return inf
        return self._cost_of(block, moves=block.size <= self._residency.layout.largest_free)

    def _cost_of(self, block: Block, *, moves: bool) -> float:
        waiting = block.size * _TRANSFER_COST if block.transfer else 0.0
        if block.state == LEAVING:
            return waiting
        if moves:
            return waiting + block.size
        return inf if block.tick == self._table.tick else waiting + block.size * _TRANSFER_COST

    def _cost(self, window: _Window) -> float:
        """Goes through what `_clear` would ask of the allocator."""
        free, cost = list(self._residency.layout.free), 0.0
        for block in window.blocks:
            size, moves = round_up(block.size, ALIGNMENT), False
            while block.state != LEAVING and not moves and (at := bisect_left(free, (size, 0))) < len(free):
                length, address = free.pop(at)
                insort(free, (length - size, address + size))
                moves = not window.overlaps(address, size)
            cost += self._cost_of(block, moves=moves)
        return cost

    def _clear(self, window: _Window) -> None:
        residency = self._residency
        inside: list[Storage] = []  # held, so that the allocator turns to other free blocks
        targets = {
            block: self._allocate_outside(window, block.size, inside)
            for block in window.blocks
            if block.state != LEAVING
        }
        while inside:
            start = address_of(inside[-1])
            residency.layout.add_free(start, start + round_up(inside.pop().nbytes(), ALIGNMENT))
        for block, target in targets.items():
            self._await_transfer(block)
            if target is not None:
                residency.relocate(block, target)
            elif block.state == RESIDENT and block.tick != self._table.tick and block() is not None:
                self._evict(block)
        for block in window.blocks:
            self._await_transfer(block)
            residency.free(block)

    def _allocate_outside(self, window: _Window, size: int, inside: list[Storage]) -> Storage | None:
        layout = self._residency.layout
        while layout.largest_free >= size:
            memory = self._residency.device.allocate(size)
            layout.allocated(address_of(memory), size)
            if not window.overlaps(address_of(memory), size):
                return memory
            inside.append(memory)
        return None

    def _await_transfer(self, block: Block) -> None:
        if block.transfer:
            self._residency.store.executor.submit(block.transfer, -inf)
        while block.transfer:
            self._stall()

"""PyTorch's CUDA caching allocator, as teraio sets it up and reads it.

It keeps one pool for blocks of up to 1 MiB and one for larger blocks, for each stream, and serves a request
from the smallest free block that fits. If there is none and the cap forbids growing, it flushes: it waits
for the device and gives all free memory back. Only if that does not help either does it raise.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch

from teraio_lightning.torch_private import allocator_settings, new_storage, set_allocator_settings
from teraio_lightning.units import MIB, round_up

FRAGMENTATION = 0.04  # of the budget, left free so that compaction has somewhere to move blocks
ALIGNMENT = 512

_PAGE = 20 * MIB  # by which an expandable segment of large blocks grows
# The other pools get this many times the most that they have held, and this share of the budget.
_OTHER_POOLS_GROWTH, _OTHER_POOLS_SHARE = 1.125, 0.0025
# With one of these, a request does not simply take the smallest free block that fits.
_PLACEMENT_SETTINGS = ("max_split_size_mb", "roundup_power2_divisions")


class AllocatorStats(NamedTuple):
    """The allocator's own counters."""

    reserved: int = 0
    ooms: int = 0
    flushes: int = 0


class Segment(NamedTuple):
    """Contiguous memory. Its blocks are (address, size, whether free), in order."""

    blocks: list[tuple[int, int, bool]]
    expandable: bool


class CachingAllocator:
    """Owns the allocator's cap and settings while offloading."""

    def __init__(self, index: int, stream: torch.cuda.Stream, budget: int) -> None:
        """`stream` is the one that training computes on. "The pool" below is its pool of large blocks."""
        self._index, self._stream = index, stream.cuda_stream
        self._native = torch.cuda.get_allocator_backend() == "native"
        self._previous_fraction = torch.cuda.get_per_process_memory_fraction(index)
        self._previous_settings: str | None = None
        self.can_compact = False
        if self._native:
            self._expand_segments()
        _, total = torch.cuda.mem_get_info(index)
        fraction = min(budget / total, self._previous_fraction)
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(fraction, index)
        self._budget, self.cap = budget, int(fraction * total)
        self._reachable = self.cap
        self._most_small = self._most_on_side_streams = 0
        self._old_peak = self._raw_stats()["reserved_bytes"]["small_pool"]["peak"]  # from before training
        self.check_free_memory()
        self.segments()  # which shows what other streams' pools hold already
        self._reachable_at_first = self._reachable

    def _expand_segments(self) -> None:
        """One growing range of addresses lets free blocks merge. The user's own choice stands."""
        settings, expandable = allocator_settings()
        if not expandable and "expandable_segments" not in settings:
            self._previous_settings = settings
            set_allocator_settings(_with_expandable_segments(settings, True))
            if not (expandable := self._can_expand()):
                set_allocator_settings(_with_expandable_segments(settings, False))
        self.can_compact = expandable and not any(name in settings for name in _PLACEMENT_SETTINGS)

    def _can_expand(self) -> bool:
        """They need the driver's virtual memory calls, which fail on some WSL2 set-ups."""
        try:
            # A new stream has no segment yet. A full card says nothing about those calls.
            with torch.cuda.stream(torch.cuda.Stream(self._index, -2)), suppress(torch.OutOfMemoryError):
                new_storage(ALIGNMENT, torch.device("cuda", self._index))
        except RuntimeError as error:
            warnings.warn(
                f"This driver cannot make expandable segments ({str(error).splitlines()[0]}). Training goes "
                "on without them, and more slowly.",
                stacklevel=2,
            )
            return False
        return True

    def restore(self) -> None:
        torch.cuda.set_per_process_memory_fraction(self._previous_fraction, self._index)
        if (settings := self._previous_settings) is not None:
            self._previous_settings = None
            set_allocator_settings(_with_expandable_segments(settings, False))
            set_allocator_settings(settings)
        torch.cuda.empty_cache()  # free expandable blocks serve no request once the setting is off

    @contextmanager
    def uncapped(self) -> Iterator[None]:
        fraction = torch.cuda.get_per_process_memory_fraction(self._index)
        try:
            torch.cuda.set_per_process_memory_fraction(self._previous_fraction, self._index)
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(fraction, self._index)

    def check_free_memory(self) -> None:
        """Other processes and libraries may have taken some of the budget, or given it back."""
        free, _ = torch.cuda.mem_get_info(self._index)
        self._reachable = min(self.cap, free + self.stats().reserved)

    def lost(self) -> int:
        """What other programs have taken since training began, if that is more than a little."""
        lost = self._reachable_at_first - self._reachable
        return lost if lost > self._budget * FRAGMENTATION + 4 * _PAGE else 0

    def stats(self) -> AllocatorStats:
        stats = self._raw_stats()
        return AllocatorStats(
            stats["reserved_bytes"]["all"]["current"], stats["num_ooms"], stats["num_alloc_retries"]
        )

    def overhead(self, tracked: int) -> int:
        """The part of the budget that holds something other than the `tracked` bytes, or cannot be had."""
        stats = self._raw_stats()
        small = stats["reserved_bytes"]["small_pool"]  # a flush may have shrunk it since the last look
        self._most_small = max(
            self._most_small, small["current" if small["peak"] == self._old_peak else "peak"]
        )
        # Tracked bytes include those in the other pools, so only what is left for their growth counts here.
        pool = max(self._reachable - self._other_pools(), 0) // _PAGE * _PAGE
        unusable = self._budget - pool - self._most_small - self._most_on_side_streams
        return max(unusable, 0) + max(stats["active_bytes"]["all"]["current"] - tracked, 0)

    def segments(self) -> list[Segment]:
        """The pool as it is now. This takes a millisecond for every two thousand blocks."""
        ours, elsewhere = [], 0
        for segment in torch.cuda.memory_snapshot():
            if segment["device"] != self._index or segment["segment_type"] != "large":
                continue
            if segment["stream"] == self._stream and not any(segment["segment_pool_id"]):
                blocks = [(b["address"], b["size"], b["state"] == "inactive") for b in segment["blocks"]]
                ours.append(Segment(blocks, segment["is_expandable"]))
            else:
                elsewhere += segment["total_size"]
        self._most_on_side_streams = max(self._most_on_side_streams, elsewhere)
        return sorted(ours)

    def grow(self, segments: list[Segment]) -> bool:
        """Extends the pool to what the other pools leave of the budget. False if it is there already.

        Single pages go to the lowest free addresses, and so close the holes that a flush has left.
        """
        size = _size_of(segments)
        if size + _PAGE > self._reachable - self._other_pools():
            return False
        self.check_free_memory()
        stop = self.stats().reserved - size + self._reachable - self._other_pools()
        pages = []
        while self.stats().reserved + _PAGE <= min(stop, self._reachable):
            try:
                pages.append(new_storage(_PAGE, torch.device("cuda", self._index)))
            except torch.OutOfMemoryError:  # the driver keeps the last of what it reports as free
                self.cap = self._reachable = self._reachable - 4 * _PAGE
                break
        return bool(pages)

    def would_crowd_out_others(self, size: int) -> bool:
        """Whether growing by that much could take the pool into the other pools' share of the budget."""
        pool = self._raw_stats()["reserved_bytes"]["large_pool"]["current"] - self._most_on_side_streams
        return bool(pool + round_up(size, _PAGE) > self._reachable - self._other_pools())

    def is_oversized(self, segments: list[Segment]) -> bool:
        """Whether the pool holds memory that the other pools have come to need since it grew."""
        return _size_of(segments) > self._reachable - self._other_pools()

    def _other_pools(self) -> int:
        most = self._most_small + self._most_on_side_streams
        return int(most * _OTHER_POOLS_GROWTH + max(self._budget * _OTHER_POOLS_SHARE, 4 * MIB))

    def _raw_stats(self) -> dict[str, Any]:
        # A tenth of the time of `memory_stats` and `memory_allocated`, which flatten this.
        return torch.cuda.memory_stats_as_nested_dict(self._index)


def _size_of(segments: list[Segment]) -> int:
    return sum(size for segment in segments for _, size, _ in segment.blocks)


def _with_expandable_segments(settings: str, value: bool) -> str:
    # Setting one option resets others, so the user's are given again.
    return ",".join(filter(None, [settings.strip(", "), f"expandable_segments:{value}"]))

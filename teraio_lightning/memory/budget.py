"""How much of the user's budget tracked tensors may take."""

from __future__ import annotations

from teraio_lightning.devices import Device
from teraio_lightning.errors import BudgetError
from teraio_lightning.tracking.registry import StorageRegistry
from teraio_lightning.units import format_size

UNLIMITED = 1 << 62
SLICE = 1 / 16  # of the budget: the most that one part of a split operator or update touches

_CACHE_HEADROOM = 2 / 3  # for the CPU's caching allocator; the rest is for malloc's free blocks


class Budget:
    """Owns the limit, which is the total less untracked memory and headroom, and the record of breaches."""

    def __init__(self, total: int, registry: StorageRegistry, device: Device) -> None:
        self._registry, self._device = registry, device
        self.total = self.limit = self._limit_with_cache = total
        self.slice_size = int(total * SLICE)
        self.overhead = 0  # the most untracked memory since the last step began
        self._step_overhead = 0  # and since this one did
        self.needed = 0  # by the running operator, if that exceeds the total

    def update(self, incoming: int, *, offloading: bool) -> None:
        """Asks the device what else takes memory. `incoming` bytes are about to be allocated."""
        if self.limit == UNLIMITED:
            return
        device = self._device
        tracked = self._registry.resident + self.shrink_cache(incoming)
        self._step_overhead = max(self._step_overhead, device.overhead(tracked, self.total - incoming))
        self.overhead = max(self.overhead, self._step_overhead)
        headroom = device.headroom(self.total, offloading=offloading)
        self.limit = self.total - self.overhead - headroom
        self._limit_with_cache = self.limit + int(headroom * _CACHE_HEADROOM)

    def shrink_cache(self, incoming: int) -> int:
        """Returns what the CPU's caching allocator still holds."""
        if not (cache := self._device.cache):
            return 0
        cache.shrink_to(self._limit_with_cache - self._registry.resident - incoming)
        return cache.bytes

    def forget_overhead(self, *, of_this_step: bool) -> None:
        self.overhead, self._step_overhead = 0 if of_this_step else self._step_overhead, 0

    def lift(self) -> None:
        self.limit = UNLIMITED

    def out_of_memory(self, what: str) -> BudgetError:
        return self.error(
            f"{what} ran out of memory within memory_budget={format_size(self.total)}, "
            f"with {format_size(self._registry.resident)} of tensors resident. "
            "Raise memory_budget, or use smaller batches and accumulate more of them."
        )

    def error(self, message: str) -> BudgetError:
        """Tools that search for a batch size know running out of memory by PyTorch's words for it."""
        words = (
            "DefaultCPUAllocator: can't allocate memory" if self._device.reads_host else "CUDA out of memory"
        )
        return BudgetError(f"{words}. {message}")

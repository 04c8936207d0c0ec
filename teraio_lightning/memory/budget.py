"""How much of the user's budget tracked tensors may take."""

from __future__ import annotations

from teraio_lightning.backends import Device
from teraio_lightning.errors import BudgetError
from teraio_lightning.gate.library import native
from teraio_lightning.gate.shared import shared
from teraio_lightning.units import format_size

UNLIMITED = 1 << 60
SLICE = 1 / 16  # of the budget: the most that one part of a split operator or update touches

_CACHE_HEADROOM = 2 / 3  # for the CPU's caching allocator; the rest is for malloc's free blocks
# On a GPU, compaction needs room for a few typical tensors, which matters where those are large.
_FREE_BLOCKS, _MOST_HEADROOM = 4, 0.08


class Budget:
    """Owns the limit, which is the total less untracked memory and headroom, and the record of breaches."""

    def __init__(self, total: int, device: Device) -> None:
        self._device = device
        self.total = self.limit = shared.limit = total
        shared.slice_size = int(total * SLICE)
        self.overhead = 0  # the most untracked memory since the last step began
        self._step_overhead = 0  # and since this one did
        self.typical_size = 0  # of the training step's tensors: half of all bytes are in larger ones
        self.needed = 0  # by the running operator, if that exceeds the total
        self.other_cause = ""  # why that is, if a larger budget is not the answer

    def update(self, incoming: int, *, offloading: bool) -> None:
        """Asks the device what else takes memory. `incoming` bytes are about to be allocated."""
        if self.limit == UNLIMITED:
            return
        device = self._device
        overhead = device.overhead(shared.resident + shared.cached, self.total - incoming)
        self._step_overhead = max(self._step_overhead, overhead)
        self.overhead = max(self.overhead, self._step_overhead)
        headroom = device.headroom(self.total, offloading=offloading)
        if device.allocator:
            headroom = max(headroom, min(_FREE_BLOCKS * self.typical_size, int(self.total * _MOST_HEADROOM)))
        self.limit = shared.limit = self.total - self.overhead - headroom
        if offloading and device.reads_host:
            from_before = max(shared.resident - shared.allocated, 0)  # tensors of PyTorch's own allocator
            self.limit_cache(self.limit + int(headroom * _CACHE_HEADROOM) - from_before)

    def limit_cache(self, size: int) -> None:
        """Sets what the CPU's caching allocator may hold, in use or not, until the next `update`."""
        shared.cache_limit = max(size, 0)
        native.shrink_cpu_cache()

    def forget_overhead(self, *, of_this_step: bool) -> None:
        self.overhead, self._step_overhead = 0 if of_this_step else self._step_overhead, 0

    def lift(self) -> None:
        self.limit = shared.limit = UNLIMITED

    def out_of_memory(self, what: str, pinned: int = 0) -> BudgetError:
        advice = "Raise memory_budget."
        if pinned > self.total / 2:
            advice = (
                f"{format_size(pinned)} of them cannot leave, because code outside PyTorch's operators is "
                "using them: a custom function, a DLPack view, or addresses from data_ptr() that are still "
                "held. Let go of those, or raise memory_budget."
            )
        return self.error(
            f"{what} ran out of memory within memory_budget={format_size(self.total)}, "
            f"with {format_size(shared.resident)} of tensors resident. {advice}"
        )

    def error(self, message: str) -> BudgetError:
        """Tools that search for a batch size know running out of memory by PyTorch's words for it."""
        words = (
            "DefaultCPUAllocator: can't allocate memory" if self._device.reads_host else "CUDA out of memory"
        )
        return BudgetError(f"{words}. {self.other_cause or message}")

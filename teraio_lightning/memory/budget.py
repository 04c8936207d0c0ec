"""How much of the user's budget tracked tensors may take."""

from __future__ import annotations

from collections.abc import Callable

import torch

from teraio_lightning.backends import Device
from teraio_lightning.errors import TeraIOError
from teraio_lightning.gate.library import native
from teraio_lightning.gate.shared import CPU, CUDA, orders, status
from teraio_lightning.units import MIB, format_size

UNLIMITED = 1 << 60
SLICE = 1 / 16  # of the budget: the most that one part of a split operator or update touches

_CACHE_HEADROOM = 2 / 3  # for the CPU's caching allocator; the rest is for malloc's free blocks
# On a GPU, compaction needs room for a few typical tensors, which matters where those are large.
_FREE_BLOCKS, _MOST_HEADROOM = 4, 0.08
# Of the limit: below this, memory is plentiful. A capped allocator refuses what is too large for the rest.
_PLENTIFUL, _PLENTIFUL_IF_CAPPED = 1 / 2, 7 / 8
# Of the budget: what is allocated between looks at the device. CUDA's counters are slow to read.
_CHECK, _CHECK_IF_PLANNED = 1 / 64, 4
_LATER_OVERHEAD = 128 * MIB


class BudgetError(TeraIOError, torch.OutOfMemoryError):
    """The memory budget is too small for what must be in memory at once."""


def slice_size() -> int:
    """The most that one part of a split operator or update touches. 0 while no budget is known."""
    return orders.slice_size


def slice_for(budget: int) -> None:
    """A stored trace or an estimate has to split operators as a run with that budget does."""
    orders.slice_size = int(budget * SLICE)


class Budget:
    """Owns the limit, which is the total less untracked memory and headroom, and the record of breaches."""

    def __init__(self, total: int, device: Device, min_size: int) -> None:
        self._device, self.total, self.min_size = device, total, max(min_size, 1)
        self.limit = orders.limit = total
        orders.min_size, orders.device_index = self.min_size, device.torch_device.index or 0
        orders.device_kind = CPU if device.reads_host else CUDA
        slice_for(total)
        self.on_first_error: Callable[[str], object] = str
        self.can_compact = False  # the CUDA allocator's pool
        self.overhead = 0  # the most untracked memory since the last step began
        self._step_overhead = 0  # and since this one did
        self.typical_size = 0  # of the training step's tensors: half of all bytes are in larger ones
        self.needed = 0  # by the running operator, if that exceeds the total
        self.other_cause = ""  # why that is, if a larger budget is not the answer

    @property
    def resident(self) -> int:
        """The tracked bytes in memory. Some may have died; see Note [Deaths] in gate/registry.h."""
        return status.resident

    @property
    def live(self) -> int:
        """The tracked bytes in all."""
        return status.live

    @property
    def peak(self) -> int:
        """Of the resident bytes, in this step."""
        return status.peak

    @property
    def peak_demand(self) -> int:
        """Of the live bytes, in this batch."""
        return status.peak_demand

    @property
    def plentiful(self) -> int:
        """With less than this resident, no plan is needed and no operator is split."""
        share = _PLENTIFUL_IF_CAPPED if self._device.allocator else _PLENTIFUL
        return 0 if orders.offloading else int(self.limit * share)

    @property
    def still_to_come(self) -> int:
        """What a job's overhead may yet grow by: on a GPU, cuBLAS's workspaces and partly used pages."""
        return _LATER_OVERHEAD if self._device.allocator else 0

    def excess(self, size: int) -> int:
        """By how much that many more bytes would pass the limit."""
        return status.resident + size - self.limit

    def split_always(self, always: bool) -> None:
        """Operators are otherwise split only once memory is short, which a plan could not count on."""
        orders.plentiful = 0 if always else self.plentiful

    def start_offloading(self) -> None:
        orders.check_at, orders.plentiful = -1, 0  # the headroom changes
        orders.compacting = self.can_compact

    def note_pools(self, are_in_use: bool) -> None:
        orders.in_pool = are_in_use

    def is_check_due(self) -> bool:
        return status.ever_allocated > orders.check_at

    def update(self, incoming: int, *, is_planned: bool) -> None:
        """Asks the device what else takes memory. `incoming` bytes are about to be allocated."""
        share = _CHECK_IF_PLANNED if is_planned and self._device.allocator else _CHECK
        interval = max(int(self.total * share), 2 * MIB)
        orders.check_at = status.ever_allocated + interval
        if self.limit == UNLIMITED:
            return
        device, offloading = self._device, bool(orders.offloading)
        overhead = device.overhead(status.resident + status.cached, self.total - incoming)
        self._step_overhead = max(self._step_overhead, overhead)
        self.overhead = max(self.overhead, self._step_overhead)
        headroom = device.headroom(self.total, offloading=offloading)
        if allocator := device.allocator:
            headroom = max(headroom, min(_FREE_BLOCKS * self.typical_size, int(self.total * _MOST_HEADROOM)))
            # Holes alone can make the pool grow until small blocks find no page, before anything has left.
            if self.can_compact and not (orders.compacting or is_planned):
                orders.compacting = allocator.would_crowd_out_others(incoming + interval)
        self.limit = orders.limit = self.total - self.overhead - headroom
        orders.plentiful = min(orders.plentiful, self.plentiful)
        if offloading and device.reads_host:
            from_before = max(status.resident - status.allocated, 0)  # tensors of PyTorch's own allocator
            self.limit_cache(self.limit + int(headroom * _CACHE_HEADROOM) - from_before)

    def limit_cache(self, size: int) -> None:
        """Sets what the CPU's caching allocator may hold, in use or not, until the next `update`."""
        orders.cache_limit = max(size, 0)
        native.shrink_cpu_cache()

    def forget_overhead(self, *, of_this_step: bool) -> None:
        self.overhead, self._step_overhead = 0 if of_this_step else self._step_overhead, 0

    def lift(self) -> None:
        self.limit = orders.limit = UNLIMITED
        orders.compacting = self.can_compact = False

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
            f"with {format_size(status.resident)} of tensors resident. {advice}"
        )

    def error(self, message: str) -> BudgetError:
        """Tools that search for a batch size know running out of memory by PyTorch's words for it.

        Trainers catch it, and skip the batch or halve it. So the advice is also logged, the first time.
        """
        tell, self.on_first_error = self.on_first_error, str
        tell(self.other_cause or message)
        words = (
            "DefaultCPUAllocator: can't allocate memory" if self._device.reads_host else "CUDA out of memory"
        )
        return BudgetError(f"{words}. {self.other_cause or message}")

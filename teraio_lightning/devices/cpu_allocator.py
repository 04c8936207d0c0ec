"""Keeps the memory of dead and evicted tensors for the next tensor of that size.

PyTorch caches a GPU's memory, but not a CPU's. Under a budget, malloc must keep returning pages to the
kernel, and faulting them in again takes longer than most operators do.
"""

from __future__ import annotations

from teraio_lightning.torch_private import Storage


class CpuCachingAllocator:
    """Owns freed memory. That counts against the budget, and is the first to go when the budget is short."""

    def __init__(self) -> None:
        self.bytes = 0
        self._by_size: dict[int, list[Storage]] = {}  # the size that was asked for last comes last

    def add(self, memory: Storage, size: int) -> None:
        if memory.resizable():
            self._by_size.setdefault(size, []).append(memory)
            self.bytes += size

    def __contains__(self, size: int) -> bool:
        return bool(self._by_size.get(size))

    def take(self, size: int) -> Storage | None:
        if not (alike := self._by_size.pop(size, None)):
            return None
        self._by_size[size] = alike
        self.bytes -= size
        return alike.pop()

    def shrink_to(self, most: int) -> None:
        while self.bytes > most and self._by_size:
            size, alike = next(iter(self._by_size.items()))
            if alike:
                self.bytes -= size
                del alike[0]
            else:
                del self._by_size[size]

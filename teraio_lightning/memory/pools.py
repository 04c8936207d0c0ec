"""Keeps the runtime out of the memory pools that the user opens with `torch.cuda.use_mem_pool`.

Such a pool receives all that its thread allocates, and gives nothing back until it is deleted. Fetched
tensors must not land there, and the allocator flushes no cache while one is open.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from teraio_lightning.torch_private import Pool, enter_pool_again, leave_pool


class Pools:
    """Owns each thread's list of open pools. Its callers hold the gate's lock."""

    def __init__(self) -> None:
        self._open: dict[int, list[Pool]] = {}
        self._count = 0

    @property
    def are_in_use(self) -> bool:
        return self._count > 0

    def note(self, pool: Pool, *, is_open: bool) -> None:
        pools = self._open.setdefault(threading.get_ident(), [])
        if is_open:
            pools.append(pool)
            self._count += 1
        elif pool in pools:
            pools.remove(pool)
            self._count -= 1

    @contextmanager
    def left(self) -> Iterator[None]:
        """Meanwhile the calling thread allocates as if it had opened none."""
        pools = self._open.pop(threading.get_ident(), [])
        for pool in pools:
            leave_pool(pool)
        try:
            yield
        finally:
            self._open[threading.get_ident()] = pools
            for pool in pools:
                enter_pool_again(pool)

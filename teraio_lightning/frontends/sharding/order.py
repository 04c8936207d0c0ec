"""Checks that all ranks start the same collectives in the same order.

Blocks are as a rule of one size, so FSDP2 would otherwise join one rank's shard of one block with another
rank's shard of another, without any error. The first rank to reach a collective names it in the process
group's key-value store, and later ranks compare. No rank waits for another, or for its GPU.
"""

from __future__ import annotations

import atexit
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch.distributed import PrefixStore  # type: ignore[attr-defined]

from teraio_lightning.errors import ConfigError

WAY_OUT = 'Or use strategy="teraio", which does not shard.'

_KEYS = 1 << 14  # used in turn; far more collectives than a host can run ahead of its GPU
_POLL_SECONDS = 0.001


class Order:
    """Owns this rank's count of collectives."""

    def __init__(self, group: Any) -> None:
        store, self._rank, self._size = group.get_group_store(), group.rank(), group.size()
        # A launcher's store outlives a process group, so each new group gets keys of its own.
        self._store: Any = PrefixStore(f"teraio{store.add(f'teraio/{self._rank}', 1)}", store)
        self._count = self._rounds = 0
        self._agreed: dict[str, str] = {}

    def check(self, what: str) -> None:
        """`what` completes "Rank 0 is at"."""
        first = self._offer(f"{self._count} {what}")
        self._agreed[str(self._count % _KEYS)] = first
        self._count += 1
        if first != f"{self._count - 1} {what}":
            raise ConfigError(
                f"Rank {self._rank} is at {what}, where another rank is at {first.partition(' ')[2]}. With "
                "sharding, all ranks must run the same modules and read the same weights, in the same "
                f"order. {WAY_OUT}"
            )

    def follow(self, actions: Mapping[str, Callable[[], object]]) -> None:
        """Joins in the other ranks' collectives, with the action for each, until all have called this."""
        self._rounds += 1
        ends = [f"end {self._rounds} {rank}" for rank in range(self._size)]
        self._store.set(ends[self._rank], str(self._count))
        while True:
            agreed = self._agreed.get(str(self._count % _KEYS), "")
            found = self._offer(agreed)  # which changes nothing
            if self._store.check(ends) and self._count >= max(map(int, self._store.multi_get(ends))):
                return
            if found == agreed:
                time.sleep(_POLL_SECONDS)
            else:
                actions.get(found.partition(" ")[2], lambda: self.check("the end of its batches"))()

    def _offer(self, value: str) -> str:
        """Returns what the first rank has said of the present collective."""
        key = str(self._count % _KEYS)
        return str(self._store.compare_set(key, self._agreed.get(key, ""), value).decode())


_orders: WeakKeyDictionary[Any, Order] = WeakKeyDictionary()


def order() -> Order:
    if (world := dist.group.WORLD) not in _orders:
        _orders[world] = Order(world)
    return _orders[world]


@atexit.register
def _check_the_end() -> None:
    """A rank that goes on to use the model alone then gets the error, and does not wait for this one."""
    for known in _orders.values():
        with suppress(dist.DistError):  # the store ends with rank 0
            known.check("the end of its script")

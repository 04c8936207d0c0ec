"""Gathers shards and reduces gradients, for this rank and for any other that asks."""

from __future__ import annotations

import atexit
import itertools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from teraio_lightning.errors import ConfigError, TeraIOError
from teraio_lightning.frontends.sharding import private
from teraio_lightning.frontends.sharding.coordinator import MAX_KEYS, Barrier, Coordinator, Reason
from teraio_lightning.units import MIB

_BUCKET_SIZE = 25 * MIB  # of gradients, which otherwise wait for the next gather


@dataclass(eq=False)
class Shard:
    """This rank's rows of one tensor, or all of a scalar. Every rank knows it by the same key."""

    collectives: Collectives
    key: int
    local: torch.Tensor
    shape: torch.Size
    strides: tuple[int, ...]  # of the whole tensor
    parameter: Any = None  # whose data this is
    # What was gathered next the last time, in forward (False) and in backward (True).
    followers: dict[bool, Sequence[Shard]] = field(default_factory=dict)


def rows_of(whole: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor:
    """This rank's part, as DTensor's `Shard(0)` has it."""
    if not whole.dim():
        return whole
    count = -(-len(whole) // mesh.size())
    return whole[mesh.get_local_rank() * count :][:count]


class Collectives:
    """Owns the keys of all shards, what is gathered ahead of its use, and the gradients not yet reduced.

    A rank that waits for the others answers their requests meanwhile. So any rank may read any shard at any
    time, provided that shards change only behind a barrier. There is one instance for a process group, and it
    outlives `fit`, as the sharded model does.
    """

    current: ClassVar[Collectives | None] = None

    def __init__(
        self,
        device: torch.device,
        timeout: timedelta | None,
        accumulate: Callable[[Shard, torch.Tensor], None],
    ) -> None:
        """`accumulate` adds this rank's rows of a reduced gradient to a shard's parameter."""
        self.device, self._accumulate = device, accumulate
        self._world = dist.group.WORLD
        assert self._world is not None
        self.mesh = DeviceMesh.from_group(self._world, device.type)
        self.overlap = device.type != "cpu"  # the runtime cannot tell when gloo is done with a tensor
        self.failed = False  # after an exception the other ranks cannot be counted on
        self._coordinator = Coordinator(timeout)
        self._thread, self._busy = threading.get_ident(), False
        self._keys = itertools.count(1)
        self._shards: WeakValueDictionary[int, Shard] = WeakValueDictionary()
        self._gathered: dict[int, tuple[torch.Tensor, dist.Work | None]] = {}
        self._latest: tuple[Shard, bool] | None = None
        self._gradients: dict[int, torch.Tensor] = {}
        self._reducing: list[tuple[Shard, torch.Tensor, dist.Work | None]] = []
        if Collectives.current is None:
            private.before_collectives(answer_before_collective)
            atexit.register(_answer_before_exit)
        Collectives.current = self

    @property
    def is_open(self) -> bool:
        return dist.is_initialized() and dist.group.WORLD is self._world

    def register(self, local: torch.Tensor, shape: torch.Size, strides: tuple[int, ...]) -> Shard:
        """All ranks must do this in the same order."""
        shard = Shard(self, next(self._keys), local, shape, strides)
        self._shards[shard.key] = shard
        return shard

    def prefetch(self, shards: Sequence[Shard]) -> None:
        """Starts to gather these, and those that followed them the last time. Drops any others."""
        backward = private.in_backward()
        if self._latest:
            self._latest[0].followers[self._latest[1]] = shards
        self._latest = shards[0], backward
        followers = [shard for shard in shards[0].followers.get(backward, ()) if shard.parameter is not None]
        keys = dict.fromkeys(shard.key for shard in (*shards, *followers))
        self._drop([key for key in self._gathered if key not in keys])
        self._request([key for key in keys if key not in self._gathered])

    def gather(self, shard: Shard, *, keep: bool = False) -> torch.Tensor:
        """The whole tensor, in memory of its own unless it was kept before."""
        if shard.key not in self._gathered:
            self._request([shard.key])
        padded, work = self._gathered[shard.key] if keep else self._gathered.pop(shard.key)
        _wait(work)
        with private.outside_autograd():
            whole = (padded[: shard.shape[0]] if shard.shape else padded).to(shard.local.device)
            if whole.stride() != shard.strides:  # as for channels-last weights
                whole = whole.new_empty_strided(shard.shape, shard.strides).copy_(whole)
            return whole.detach()

    def add_gradient(self, shard: Shard, gradient: torch.Tensor) -> None:
        """Takes this rank's whole gradient. Ranks that have none when it is reduced contribute zeros."""
        if shard.key in self._gradients:
            self._request([])
        self._gradients[shard.key] = gradient
        if sum(waiting.nbytes for waiting in self._gradients.values()) > _BUCKET_SIZE:
            self._request([])

    def finish_gradients(self) -> None:
        if self._gradients:
            self._request([])
        self._finish_reducing()

    def wait_for_all(self, barrier: Barrier) -> None:
        """Answers the other ranks until all are at this barrier."""
        self._request([], barrier)
        self._finish_reducing()
        if barrier.reason != Reason.COLLECTIVE:
            self._drop(list(self._gathered))
            self._latest = None

    def answer_before_collective(self, ranks: int) -> None:
        """A rank inside someone else's collective cannot answer, so it first waits here for the others."""
        in_training = threading.get_ident() == self._thread or private.in_backward()
        if in_training and not self._busy and self.is_open and ranks == self.mesh.size():
            self.wait_for_all(Barrier(Reason.COLLECTIVE))

    def _request(self, keys: list[int], barrier: Barrier = Barrier()) -> None:  # noqa: B008
        while keys or self._gradients or barrier.reason:
            gather, keys = keys[:MAX_KEYS], keys[MAX_KEYS:]
            reduce = list(self._gradients)[: MAX_KEYS - len(gather)]
            last = not keys and len(reduce) == len(self._gradients)
            with self._communicating():
                agreement = self._coordinator.agree(gather, reduce, barrier if last else Barrier())
                self._finish_reducing()
                for key in agreement.gather:
                    padded, work = self._all_gather(self._find(key))
                    if key in gather:
                        self._gathered[key] = padded, work
                    else:
                        _wait(work)
                for key in agreement.reduce:
                    self._reduce_scatter(self._find(key))
            if agreement.all_arrived:
                return

    @contextmanager
    def _communicating(self) -> Iterator[None]:
        if not self.is_open:
            raise ConfigError(
                "The process group that this model is sharded over is gone. Load it from a checkpoint."
            )
        self._busy = True
        try:
            with private.outside_autograd():
                yield
        finally:
            self._busy = False

    def _find(self, key: int) -> Shard:
        if key not in self._shards:
            raise ConfigError(
                "Another rank reads an earlier gradient or weight, whose shard this rank no longer has. "
                "Keep it on all ranks, or keep a clone()."
            )
        return self._shards[key]

    def _all_gather(self, shard: Shard) -> tuple[torch.Tensor, dist.Work | None]:
        if not shard.shape:
            return shard.local.clone(), None
        count = self._rows_a_rank(shard)
        padded = shard.local.new_empty((count * self.mesh.size(), *shard.shape[1:]), device=self.device)
        # Not from the shard itself: the runtime would take it for changed, and write it to disk again.
        mine = rows_of(padded, self.mesh)
        mine[: len(shard.local)].copy_(shard.local)
        return padded, private.all_gather_single(_real(padded), _real(mine), async_op=self.overlap)

    def _reduce_scatter(self, shard: Shard) -> None:
        ranks, gradient = self.mesh.size(), self._gradients.pop(shard.key, None)
        # Divided first, as in DDP: the sum could overflow in half precision.
        share = shard.local.new_zeros(shard.shape) if gradient is None else gradient.to_dense() / ranks
        if shard.shape:
            count = self._rows_a_rank(shard)
            share = _padded(share, count * ranks)
            result = share.new_empty((count, *shard.shape[1:]))
            work = private.reduce_scatter_single(_real(result), _real(share), async_op=self.overlap)
            result = result[: len(shard.local)]
        else:
            result, work = share, dist.all_reduce(share, async_op=self.overlap)
        self._reducing.append((shard, result, work))

    def _finish_reducing(self) -> None:
        while self._reducing:
            shard, result, work = self._reducing.pop(0)
            _wait(work)
            with private.outside_autograd():
                self._accumulate(shard, result.detach())

    def _drop(self, keys: list[int]) -> None:
        for key in keys:
            _wait(self._gathered.pop(key)[1])

    def _rows_a_rank(self, shard: Shard) -> int:
        return -(-shard.shape[0] // self.mesh.size())


def _wait(work: dist.Work | None) -> None:
    if work is not None:
        work.wait()


def _padded(tensor: torch.Tensor, rows: int) -> torch.Tensor:
    if len(tensor) < rows:
        tensor = torch.cat([tensor, tensor.new_zeros((rows - len(tensor), *tensor.shape[1:]))])
    return tensor.contiguous()


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def answer_before_collective(ranks: int) -> None:
    if Collectives.current:
        Collectives.current.answer_before_collective(ranks)


def _answer_before_exit() -> None:
    """Scripts often end with rank 0 alone saving or sampling the model."""
    collectives = Collectives.current
    if collectives and collectives.is_open and not collectives.failed and not hasattr(sys, "last_value"):
        with suppress(TeraIOError):
            collectives.wait_for_all(Barrier(Reason.END_OF_PROGRAM))

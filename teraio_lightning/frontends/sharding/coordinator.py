"""Lets ranks that run different code agree on their next collectives."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from enum import IntEnum
from typing import NamedTuple

import torch
import torch.distributed as dist

from teraio_lightning.errors import ConfigError, TeraIOError
from teraio_lightning.gate.library import unseen

MAX_KEYS = 124  # in one request, which then takes a kilobyte
_HEADER = 4
_ROUNDING = 1e-4  # of a tensor's norm: what nondeterministic kernels may add to its sum


class Reason(IntEnum):
    """Why a rank waits for all others."""

    NONE = 0
    END_OF_BACKWARD = 1
    WRITE_TO_PARAMETERS = 2
    COLLECTIVE = 3
    END_OF_RUN = 4
    END_OF_PROGRAM = 5


class Barrier(NamedTuple):
    """A point that all ranks must reach. A write names its target, and the sum and norm of what it writes."""

    reason: Reason = Reason.NONE
    key: int = 0
    total: float = 0.0
    norm: float = 0.0


class Agreement(NamedTuple):
    """What the ranks will do next."""

    gather: list[int]
    reduce: list[int]
    all_arrived: bool


class Coordinator:
    """Owns a gloo group on which ranks exchange requests, so that no GPU has to be waited for."""

    def __init__(self, timeout: timedelta | None) -> None:
        self._group = dist.new_group(backend="gloo", timeout=timeout)

    def agree(self, gather: Sequence[int], reduce: Sequence[int], barrier: Barrier) -> Agreement:
        """Waits for one request from every rank, and returns their union. Keys are positive."""
        keys = [*gather, *(-key for key in reduce)]
        # How often a rank has to answer varies, and must not show in the trace of its step.
        rows = unseen(self._all_gather, [*barrier, *keys, *[0] * (MAX_KEYS - len(keys))])
        barriers = [Barrier(Reason(int(row[0])), int(row[1]), row[2], row[3]) for row in rows]
        all_arrived = all(barrier.reason for barrier in barriers)
        if all_arrived:
            _check_alike(barriers)
        union = dict.fromkeys(int(key) for row in rows for key in row[_HEADER:] if key)
        return Agreement([key for key in union if key > 0], [-key for key in union if key < 0], all_arrived)

    def _all_gather(self, request: list[float]) -> list[list[float]]:
        mine = torch.tensor(request, dtype=torch.float64, device="cpu")
        received = [torch.empty_like(mine) for _ in range(self._group.size())]
        try:
            dist.all_gather(received, mine, self._group)
        except RuntimeError as error:
            raise TeraIOError(
                "Another rank has ended or does not answer, and this one needs its shards. If it shows "
                "no error of its own, keep it running until all ranks are done with the model, as with "
                "trainer.strategy.barrier()."
            ) from error
        return [row.tolist() for row in received]


def _check_alike(barriers: list[Barrier]) -> None:
    first = barriers[0]
    for rank, other in enumerate(barriers):
        if (other.reason, other.key) != (first.reason, first.key):
            here, there = (barrier.reason.name.lower().replace("_", " ") for barrier in (first, other))
            raise ConfigError(
                f"The ranks disagree on what comes next. Rank 0: {here}. Rank {rank}: "
                f"{'another ' * (here == there)}{there}. Each holds a part of every parameter, so all must "
                "run each backward pass and make each change to a parameter or its gradient. Remove the "
                "condition on the rank."
            )
        if abs(other.total - first.total) > _ROUNDING * first.norm:
            raise ConfigError(
                f"Ranks 0 and {rank} write different values to a parameter or its gradient, of which "
                "teraio_fsdp keeps only one copy. Seed all ranks alike or broadcast the values, or use "
                'strategy="teraio", where each rank has its own copy.'
            )

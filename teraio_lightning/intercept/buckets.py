"""Keeps DDP's buckets within the budget, and its sums as they are in stock wherever that is possible."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from teraio_lightning.memory.budget import Budget, slice_size
from teraio_lightning.patching import patched
from teraio_lightning.units import MIB

_STOCK_BUCKET_SIZE = 25 * MIB
_LARGEST_BUCKET = 0.6  # of the budget


@contextmanager
def fitting_buckets(
    budget: Budget,
    module: torch.nn.Module,
    ranks: int,
    options: dict[str, Any],
    warn: Callable[[str], object],
) -> Iterator[None]:
    """Surrounds the construction of `DistributedDataParallel`, and may add to its `options`."""
    size = slice_size()
    gradients = sum(p.nbytes for p in module.parameters() if p.requires_grad)
    # A sum of two is the same in any order. With more ranks its rounding depends on the buckets.
    split_first_step = ranks <= 2 or gradients > budget.total * _LARGEST_BUCKET
    if ranks <= 2 and size < _STOCK_BUCKET_SIZE and options.get("bucket_cap_mb") is None:
        options["bucket_cap_mb"] = size / MIB
    elif ranks > 2 and split_first_step and not options.get("find_unused_parameters"):
        warn(
            "DDP's first step reduces all gradients in one bucket, which does not fit in memory_budget. "
            "It is split, so that step's sums may round differently from stock DDP. With "
            "find_unused_parameters=True both use small buckets and agree bit for bit."
        )

    def broadcast(original: Callable[..., Any], group: Any, tensors: Any, bucket: int, *rest: Any) -> Any:
        return original(group, tensors, min(bucket, size), *rest)

    def assign(original: Callable[..., Any], tensors: Any, sizes: list[int], *rest: Any) -> Any:
        is_first_step = split_first_step and sizes == [sys.maxsize]
        return original(tensors, [min(size, _STOCK_BUCKET_SIZE)] if is_first_step else sizes, *rest)

    with patched("ddp_broadcast", broadcast), patched("ddp_buckets", assign):
        yield

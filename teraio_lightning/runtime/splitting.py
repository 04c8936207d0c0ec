"""Splits `foreach` and fused operators, which would need all their tensors in memory at once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from teraio_lightning.runtime.operators import Operator


def runs_within(sizes: Sequence[int], limit: int) -> list[slice]:
    """Cuts a sequence into runs whose sizes sum to at most `limit`, or that hold a single item."""
    runs, start, total = [], 0, 0
    for index, size in enumerate(sizes):
        if total + size > limit and index > start:
            runs.append(slice(start, index))
            start, total = index, 0
        total += size
    return [*runs, slice(start, len(sizes))]


def split_call(
    op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], runs: list[slice]
) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
    count = runs[-1].stop
    # These overloads pack one scalar for each tensor into their last argument.
    packed = op.name.startswith(("aten._foreach_addcdiv", "aten._foreach_addcmul")) and op.name.endswith(
        "Tensor"
    )

    def part(value: Any, run: slice) -> Any:
        return value[run] if isinstance(value, (list, tuple)) and len(value) == count else value

    for run in runs:
        parts = tuple(part(value, run) for value in args)
        if packed:
            parts = (*parts[:-1], parts[-1][run])
        yield parts, {name: part(value, run) for name, value in kwargs.items()}


def join_results(results: list[Any]) -> Any:
    if isinstance(results[0], tuple):
        return tuple(join_results(list(column)) for column in zip(*results, strict=True))
    if isinstance(results[0], list):
        return [item for result in results for item in result]
    return results[0]

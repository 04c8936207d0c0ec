"""How large an operator's results would be, without running it: for errors' advice, and for estimates."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import torch

from teraio_lightning.runtime.operators import Operator
from teraio_lightning.torch_private import storage_of, tree_leaves


class _Shape(NamedTuple):
    """A tensor argument, as part of a cache key."""

    size: torch.Size
    dtype: torch.dtype


def forecast(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device) -> int | None:
    """None where only running the operator can tell."""
    if not op.builtin:
        return None
    if op.in_place:
        return 0
    try:
        if not _allocates_on(device, args, kwargs):
            return 0
        return _run_on_meta(op, _describe(args), tuple((name, _describe(v)) for name, v in kwargs.items()))
    except (TypeError, RuntimeError):  # an argument that cannot be a key, or a tensor without plain sizes
        return None


def _allocates_on(device: torch.device, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if (target := kwargs.get("device")) is None:
        tensors = (item for value in args for item in (value if type(value) is list else (value,)))
        return any(isinstance(item, torch.Tensor) and item.device == device for item in tensors) or (
            device.type == "cpu"
        )
    if target.type == device.type == "cuda" and target.index is None:
        return torch.cuda.current_device() == device.index
    return bool(target.type == device.type and target.index in (None, device.index or 0))


def _describe(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return _Shape(value.shape, value.dtype)
    if isinstance(value, (list, tuple)):
        return tuple(map(_describe, value))
    if type(value) is float:  # learning rates and the like would make every step a new entry
        return 1.0
    return None if isinstance(value, torch.Generator) else value


def _build(value: Any) -> Any:
    if isinstance(value, _Shape):
        return torch.empty(value.size, dtype=value.dtype, device="meta")
    if isinstance(value, tuple):
        return [_build(item) for item in value]
    return torch.device("meta") if isinstance(value, torch.device) else value


@lru_cache(maxsize=4096)
def _run_on_meta(op: Operator, args: tuple[Any, ...], kwargs: tuple[tuple[str, Any], ...]) -> int | None:
    inputs, options = _build(args), {name: _build(value) for name, value in kwargs}
    given = [storage_of(leaf) for leaf in tree_leaves((inputs, options)) if isinstance(leaf, torch.Tensor)]
    if not (given or "device" in options):
        return None  # it could really run, and draw random numbers or worse
    try:
        result = op.func(*inputs, **options)
    except Exception:  # no meta kernel, or one that needs the data
        return None
    made = [storage_of(leaf) for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
    return sum(storage.nbytes() for storage in made if not any(storage is other for other in given))

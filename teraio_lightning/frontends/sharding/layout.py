"""What a sharded checkpoint holds: the directory of Lightning's `ModelParallelStrategy`, and an outline.

`torch.distributed.checkpoint` stores each tensor under its path in the checkpoint, joined by dots. Optimizer
`i` is at `optimizer_i`, with its state keyed by parameter name. All else is in `meta.pt`. Paths lose ties,
empty containers and the types of keys, so `meta.pt` also outlines those entries, with meta tensors.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from teraio_lightning.frontends.sharding import private
from teraio_lightning.torch_private import has_storage, storage_of

META_FILE = "meta.pt"
OUTLINE = "teraio_outline"
OPTIMIZER = "optimizer_"


def is_optimizer(entry: object) -> bool:
    return re.fullmatch(rf"{OPTIMIZER}\d+", str(entry)) is not None


def map_tensors(function: Callable[[str, torch.Tensor], Any], value: Any, path: str = "") -> Any:
    """Passes each tensor with its path. Dictionaries keep their class and attributes, such as `_metadata`."""
    if isinstance(value, torch.Tensor):
        return function(path.removeprefix("."), value)
    if isinstance(value, dict):
        mapped = copy.copy(value)
        for key, item in value.items():
            mapped[key] = map_tensors(function, item, f"{path}.{key}")
        return mapped
    if type(value) is list:
        return [map_tensors(function, item, f"{path}.{index}") for index, item in enumerate(value)]
    return value


def identity_of(name: str, tensor: torch.Tensor) -> Hashable:
    """Equal for tied tensors, and on every rank for the same ones."""
    local = private.local_of(tensor) if isinstance(tensor, DTensor) else tensor
    if not has_storage(local) or local.is_nested or local.is_conj() or local.is_neg():
        return name
    return id(storage_of(local)), local.storage_offset(), local.stride(), tensor.shape, tensor.dtype


def canonical(name: str) -> str:
    """Without what `torch.compile` and `checkpoint_wrapper` add, as `ModelParallelStrategy` has it."""
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


def rekeyed(state: dict[str, Any], keys: dict[Any, Any]) -> dict[str, Any]:
    """An optimizer's state dict with other keys for its parameters."""
    return state | {
        "state": {keys.get(key, key): value for key, value in state["state"].items()},
        "param_groups": [
            group | {"params": [keys[key] for key in group["params"]]} for group in state["param_groups"]
        ],
    }


def keys_of(state: dict[str, Any]) -> list[Any]:
    return [key for group in state["param_groups"] for key in group["params"]]

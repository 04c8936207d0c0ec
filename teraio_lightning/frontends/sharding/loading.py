"""Reads a sharded checkpoint into the dictionary that an ordinary one holds, for any number of ranks."""

from __future__ import annotations

import copy
import importlib
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from fsspec.core import url_to_fs
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from teraio_lightning.errors import ConfigError
from teraio_lightning.frontends.checkpoints import mapped_empty
from teraio_lightning.frontends.sharding import layout, private
from teraio_lightning.frontends.sharding.tensor import laid_out_like


def is_directory(path: str | Path) -> bool:
    filesystem, name = url_to_fs(os.fspath(path))
    return not os.fspath(path).startswith("http") and bool(filesystem.isdir(name))


def load_directory(
    path: str | Path,
    allocate: Callable[[str, torch.Tensor], torch.Tensor],
    weights_only: bool | None,
    wanted: Callable[[str], bool] = lambda entry: True,
) -> dict[str, Any]:
    """Reads each tensor into what `allocate` makes of its path and a meta tensor. Needs no other rank."""
    filesystem, name = url_to_fs(os.fspath(path))
    if not filesystem.exists(f"{name}/{layout.META_FILE}"):
        raise ConfigError(f"{path} has no {layout.META_FILE}, so it is not a complete sharded checkpoint.")
    with filesystem.open(f"{name}/{layout.META_FILE}") as file:
        checkpoint: dict[str, Any] = torch.load(file, _keep_meta, weights_only=weights_only)
    url = filesystem.unstrip_protocol(name)
    outline = checkpoint.pop(layout.OUTLINE, None) or _outline_from_paths(url)
    targets: dict[str, torch.Tensor] = {}
    allocated: dict[int, torch.Tensor] = {}  # tied tensors have one placeholder

    def target(name: str, placeholder: torch.Tensor) -> torch.Tensor:
        if id(placeholder) not in allocated:
            allocated[id(placeholder)] = targets[name] = allocate(name, placeholder)
        return allocated[id(placeholder)]

    checkpoint |= layout.map_tensors(target, {key: value for key, value in outline.items() if wanted(key)})
    _read(targets, url)
    while (key := f"{layout.OPTIMIZER}{len(checkpoint.get('optimizer_states', ()))}") in checkpoint:
        state = {"state": {}} | checkpoint.pop(key)
        checkpoint.setdefault("optimizer_states", []).append(_numbered(state))
    return checkpoint


def load_shards(
    path: str | Path,
    module: torch.nn.Module,
    device: torch.device,
    scratch: Path,
    weights_only: bool | None,
    *,
    optimizers: bool,
) -> dict[str, Any]:
    """Each rank reads only its part of the sharded weights and of their optimizer state."""
    parameters = {layout.canonical(name): p for name, p in module.named_parameters(remove_duplicate=False)}

    def allocate(path: str, saved: torch.Tensor) -> torch.Tensor:
        entry, _, name = path.partition(".")
        is_state = layout.is_optimizer(entry)
        name = name.removeprefix("state.").rpartition(".")[0] if is_state else layout.canonical(name)
        like = parameters.get(name)
        if isinstance(like, DTensor) and like.shape == saved.shape:
            return torch.empty_like(like, dtype=saved.dtype)
        if not is_state:
            return mapped_empty(saved.shape, saved.dtype, scratch)
        return torch.empty_like(saved, device=device if saved.dim() else "cpu")

    return load_directory(
        path, allocate, weights_only, lambda entry: optimizers or not layout.is_optimizer(entry)
    )


def model_state(saved: dict[str, Any], module: torch.nn.Module) -> dict[str, Any]:
    """With the module's own names, and with its parameters' placements."""
    state = copy.copy(saved)
    for name, like in module.state_dict().items():
        if name not in state and layout.canonical(name) in state:
            state[name] = state.pop(layout.canonical(name))
        if name in state:
            state[name] = laid_out_like(state[name], like)
    return state


def optimizer_state(saved: dict[str, Any], optimizer: Optimizer) -> dict[str, Any]:
    """With each tensor laid out like its parameter, if it has that one's shape."""
    parameters = (p for group in optimizer.param_groups for p in group["params"])
    state = dict(saved["state"])
    for key, parameter in zip(layout.keys_of(saved), parameters, strict=False):
        if isinstance(state.get(key), dict):
            state[key] = {name: laid_out_like(value, parameter) for name, value in state[key].items()}
    return saved | {"state": state}


def in_optimizer_order(
    saved: dict[str, Any], optimizer: Optimizer, module: torch.nn.Module
) -> dict[str, Any]:
    """`ModelParallelStrategy`'s files number parameters as the model lists them, and sort each group."""
    numbers = {parameter: number for number, parameter in enumerate(module.parameters())}
    groups = [[numbers.get(p, -1) for p in group["params"]] for group in optimizer.param_groups]
    if [sorted(group) for group in groups] != [group["params"] for group in saved["param_groups"]]:
        return saved
    keys, state = layout.keys_of(saved), saved["state"]
    if keys == list(range(len(keys))):
        # An ordinary file has these numbers too. Its shapes then fit, and its state is in the groups' order.
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        shapes_fit = all(
            value.shape in (parameters[key].shape, ())
            for key in state
            for value in state[key].values()
            if isinstance(value, torch.Tensor)
        )
        in_model_order = list(state) == [number for group in groups for number in group if number in state]
        if not in_model_order or (shapes_fit and list(state) == sorted(state)):
            return saved
    regrouped = [group | {"params": mine} for group, mine in zip(saved["param_groups"], groups, strict=True)]
    return _numbered(saved | {"param_groups": regrouped})


def _numbered(state: dict[str, Any]) -> dict[str, Any]:
    return layout.rekeyed(state, {key: index for index, key in enumerate(layout.keys_of(state))})


def _keep_meta(storage: Any, location: str) -> Any:
    return None if location == "meta" else storage


def _outline_from_paths(url: str) -> dict[str, Any]:
    """For a directory that `ModelParallelStrategy` wrote."""
    metadata = private.checkpoint_reader(url).read_metadata()
    entries = metadata.state_dict_metadata
    values: dict[str, Any] = {name: None for name, entry in entries.items() if not hasattr(entry, "size")}
    _read(values, url)
    for name, entry in entries.items():
        if name not in values:
            values[name] = torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")
    return private.nest({name: values[name] for name in metadata.planner_data}, metadata.planner_data)


def _read(targets: dict[str, Any], url: str) -> None:
    dcp: Any = importlib.import_module("torch.distributed.checkpoint")  # slow, and untyped
    with warnings.catch_warnings(), private.without_overrides():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        dcp.load(targets, storage_reader=private.checkpoint_reader(url), no_dist=True)

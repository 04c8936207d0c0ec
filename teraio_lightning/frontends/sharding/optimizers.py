"""Lets an optimizer update each rank's shards alone, where that gives the same result."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import optim
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.experimental import implicit_replication

from teraio_lightning.errors import ConfigError
from teraio_lightning.frontends.sharding import private
from teraio_lightning.frontends.sharding.collectives import Collectives
from teraio_lightning.frontends.sharding.coordinator import Barrier, Reason
from teraio_lightning.frontends.sharding.tensor import ReplacedParameter, ShardedTensor, on_shards, split

# Their update of one element depends on no other. Others see whole tensors, and keep whole state.
_ELEMENTWISE = frozenset(
    inspect.unwrap(kind.step)
    for kind in (
        *(optim.ASGD, optim.Adadelta, optim.Adagrad, optim.Adam, optim.AdamW),
        *(optim.Adamax, optim.NAdam, optim.RAdam, optim.RMSprop, optim.SGD),
    )
)
# State that has no dimensions whatever its parameter has.
_COUNTERS = ("step", "eta", "mu", "mu_product")


def prepare(optimizer: optim.Optimizer, collectives: Collectives) -> None:
    if isinstance(optimizer, optim.SparseAdam):
        raise ConfigError(
            'teraio_fsdp reduces dense gradients, which SparseAdam refuses. Use Adam, or strategy="teraio".'
        )
    _follow_replacements(optimizer)
    if _is_elementwise(optimizer) and "zero_grad" not in vars(optimizer):
        for name in ("step", "zero_grad"):
            setattr(optimizer, name, MethodType(_on_shards(getattr(optimizer, name), collectives), optimizer))


def laid_out_for(optimizer: optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """A state dict with each tensor whole or sharded, as this optimizer keeps it."""
    indices = (index for group in saved["param_groups"] for index in group["params"])
    parameters = dict(
        zip(indices, (p for group in optimizer.param_groups for p in group["params"]), strict=False)
    )
    state, elementwise = dict(saved["state"]), _is_elementwise(optimizer)
    for index, parameter in parameters.items():
        if isinstance(state.get(index), dict):
            whole = isinstance(parameter, ShardedTensor) and not elementwise
            state[index] = _state_like(state[index], None if whole else parameter)
    return saved | {"state": state}


def laid_out_like(value: Any, like: torch.Tensor | None) -> Any:
    """A tensor with the placement of `like`, if it has its shape. Otherwise a whole one."""
    if not isinstance(value, torch.Tensor):
        return value
    if not isinstance(like, DTensor) or like.shape != value.shape:
        return value.full_tensor() if isinstance(value, DTensor) else value
    if isinstance(value, DTensor):
        if (value.device_mesh, value.placements) == (like.device_mesh, like.placements):
            return value
        value = value.full_tensor()
    if isinstance(like, ShardedTensor):
        local = split(value, like.device_mesh, like.device)
        return private.wrap_local(DTensor, local, like.device_mesh, like.placements[0], like.shape)
    return distribute_tensor(value.detach(), like.device_mesh, like.placements, src_data_rank=None)


def _state_like(state: dict[str, Any], parameter: torch.Tensor | None) -> dict[str, Any]:
    return {
        name: laid_out_like(value, None if name in _COUNTERS else parameter) for name, value in state.items()
    }


def _is_elementwise(optimizer: optim.Optimizer) -> bool:
    # Complex parameters are updated through a real view, which DTensor may turn into a copy.
    has_complex = any(p.is_complex() for group in optimizer.param_groups for p in group["params"])
    return inspect.unwrap(type(optimizer).step) in _ELEMENTWISE and not has_complex


def _follow_replacements(optimizer: optim.Optimizer) -> None:
    """For parameters that were listed before sharding."""
    for group in optimizer.param_groups:
        for index, parameter in enumerate(group["params"]):
            if type(parameter) is ReplacedParameter:
                group["params"][index] = parameter.sharded
                if parameter in optimizer.state:
                    optimizer.state[parameter.sharded] = optimizer.state.pop(parameter)


def _on_shards(method: Callable[..., Any], collectives: Collectives) -> Callable[..., Any]:
    barrier = Barrier(Reason.WRITE_TO_PARAMETERS)

    def on_whole(closure: Callable[[], Any]) -> Any:
        with on_shards(False):
            loss = closure()
        collectives.wait_for_all(barrier)
        return loss

    @functools.wraps(method)
    def wrapper(optimizer: optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        _follow_replacements(optimizer)
        collectives.wait_for_all(barrier)
        elementwise = _is_elementwise(optimizer)  # groups may have been added
        misplaced = torch.Tensor if elementwise else DTensor  # Adagrad and `load_state_dict` make whole state
        for parameter, state in optimizer.state.items():
            if any(type(value) is misplaced and name not in _COUNTERS for name, value in state.items()):
                state.update(_state_like(state, parameter if elementwise else None))
        args = tuple(functools.partial(on_whole, value) if callable(value) else value for value in args)
        if callable(kwargs.get("closure")):
            kwargs["closure"] = functools.partial(on_whole, kwargs["closure"])
        with on_shards(elementwise), implicit_replication():
            return method(*args, **kwargs)

    return wrapper

"""Shards a module's parameters, and gathers them for its forward."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from teraio_lightning.errors import ConfigError
from teraio_lightning.frontends.blocks import repeated_blocks
from teraio_lightning.frontends.sharding import private
from teraio_lightning.frontends.sharding.collectives import Collectives, answer_before_collective
from teraio_lightning.frontends.sharding.gathering import ACCUMULATION_HOOKS, Call, Copy, gather_all
from teraio_lightning.frontends.sharding.tensor import (
    ReplacedParameter,
    ShardedTensor,
    attributes_of,
    left_alone,
)
from teraio_lightning.torch_private import storage_of

_Slot = tuple[dict[str, Any], str, ShardedTensor]  # a module's table of parameters, a name in it, its value
_RECURSE = "_teraio_gathers_children"  # set on the modules that have the hooks

_forwards: list[tuple[nn.Module, ExitStack, list[Copy]]] = []


def shards_itself(module: nn.Module) -> bool:
    return any(isinstance(p, DTensor) and not isinstance(p, ShardedTensor) for p in module.parameters())


def shard(module: nn.Module, collectives: Collectives) -> None:
    """Every rank gets its rows of rank 0's parameters. Those that are sharded already stay as they are."""
    ignored = private.names_that_ddp_ignores(module)
    whole = {
        name: parameter
        for name, parameter in module.named_parameters()
        if not isinstance(parameter, (ShardedTensor, ReplacedParameter)) and name not in ignored
    }
    _check(module, whole)
    for parameter in whole.values():
        if type(parameter) is nn.Parameter:
            _replace(parameter, collectives)
    for child in module.modules():
        table = private.own_parameters(child)
        table.update({name: old.sharded for name, old in table.items() if type(old) is ReplacedParameter})
    blocks = set(repeated_blocks(module))
    inside = {child for block in blocks for child in block.modules()}
    for child in module.modules():
        if (child in blocks or (child not in inside and _slots([child]))) and _RECURSE not in vars(child):
            setattr(child, _RECURSE, child in blocks)
            child.register_forward_pre_hook(_before_forward, prepend=True)
            child.register_forward_hook(_after_forward, always_call=True)


def broadcast_buffers(module: nn.Module, group: dist.ProcessGroup) -> None:
    ignored = private.names_that_ddp_ignores(module)
    buffers = [b for name, b in module.named_buffers() if name not in ignored and not isinstance(b, DTensor)]
    if buffers and group.size() > 1:
        answer_before_collective(group.size())
        private.broadcast_coalesced(buffers, group)


@contextmanager
def moving_to(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Moves the shards, for `Module.to` to move the rest meanwhile. Needs no other rank."""
    for _, _, parameter in _slots(module.modules()):
        parameter.move(device)
        with private.without_overrides():
            if isinstance(parameter.grad, ShardedTensor):
                parameter.grad.move(device)
    with left_alone():
        yield


@contextmanager
def ending_forwards() -> Iterator[None]:
    """PyTorch skips forward hooks after Ctrl-C, and after any exception in a compiled module."""
    depth = len(_forwards)
    try:
        yield
    finally:
        while len(_forwards) > depth:
            _forwards.pop()[1].close()


def _check(module: nn.Module, parameters: dict[str, nn.Parameter]) -> None:
    spans = []
    for name, parameter in parameters.items():
        if type(parameter) is not nn.Parameter:
            if nn.parameter.is_lazy(parameter):
                raise ConfigError(f"{name} has no shape yet. Run the lazy module once in configure_model.")
            if parameter.requires_grad:
                raise ConfigError(
                    f"teraio_fsdp cannot shard {name}, a trainable {type(parameter).__name__}. Make it an "
                    'nn.Parameter, call fully_shard in configure_model, or use strategy="teraio".'
                )
        elif private.has_accumulation_hooks(parameter):
            raise ConfigError(ACCUMULATION_HOOKS)
        elif parameter.numel():
            start = int(parameter.storage_offset()) * parameter.element_size()
            spans.append((id(storage_of(parameter)), start, start + parameter.nbytes, name))
    for (storage, _, end, first), (other, start, _, second) in pairwise(sorted(spans)):
        if storage == other and start < end:
            raise ConfigError(
                f"{first} and {second} are two parameters in the same memory, which sharding would part. "
                "Tie them by assigning the one nn.Parameter to both modules."
            )
    for name, child in module.named_modules():
        if isinstance(child, (nn.Embedding, nn.EmbeddingBag)) and child.max_norm is not None:
            raise ConfigError(
                f"With max_norm, each rank changes other rows of {name}, but teraio_fsdp keeps one copy. "
                'Call weight.renorm_ in on_train_batch_end instead, or use strategy="teraio".'
            )


def _replace(parameter: Any, collectives: Collectives) -> None:
    with private.outside_autograd():
        if dist.get_rank():
            whole = torch.empty(parameter.shape, dtype=parameter.dtype, device=collectives.device)
        else:
            whole = parameter.detach().to(collectives.device).contiguous()
        dist.broadcast(whole, 0)
        sharded = ShardedTensor.from_whole(whole, collectives)
    sharded.shard.parameter = sharded
    sharded.shard.strides = torch.empty_like(parameter, device="meta").stride()
    vars(sharded).update(vars(parameter))
    private.mark_as_parameter(sharded)
    for hook in private.gradient_hooks(parameter):
        sharded.requires_grad_().register_hook(hook)
    sharded.requires_grad_(parameter.requires_grad)
    parameter.grad, parameter.data = None, parameter.new_empty(0)
    parameter.__class__, parameter.sharded = ReplacedParameter, sharded


def _slots(modules: Iterable[nn.Module]) -> list[_Slot]:
    tables = map(private.own_parameters, modules)
    return [(table, name, p) for table in tables for name, p in table.items() if type(p) is ShardedTensor]


@contextmanager
def _installed(slots: list[_Slot], values: list[Any]) -> Iterator[None]:
    try:
        for (table, name, _), value in zip(slots, values, strict=True):
            table[name] = value
        yield
    finally:
        for (table, name, parameter), value in zip(slots, values, strict=True):
            if name in table and table[name] is value:
                table[name] = parameter


@private.not_compiled
def _before_forward(module: nn.Module, _: Any) -> None:
    """Gives kernels and compiled code real tensors, and lets one request serve a whole block."""
    stack, copies = ExitStack(), list[Copy]()
    _forwards.append((module, stack, copies))
    slots = _slots(module.modules() if getattr(module, _RECURSE) else [module])
    slots = [slot for slot in slots if slot[2].shard.parameter is slot[2]]  # not `functional_call`'s aliases
    if shards := list(dict.fromkeys(parameter.shard for _, _, parameter in slots)):
        copies += gather_all(stack.enter_context(Call()), shards)
        for copy in copies:
            vars(copy.whole).update(attributes_of(copy.shard.parameter))
        wholes = {copy.shard: copy.whole for copy in copies}
        stack.enter_context(_installed(slots, [wholes[parameter.shard] for _, _, parameter in slots]))


@private.not_compiled
def _after_forward(module: nn.Module, *_: Any) -> None:
    if not _forwards or _forwards[-1][0] is not module:  # an earlier hook raised
        return
    stack, copies = _forwards.pop()[1:]
    stack.close()
    for copy in copies:
        # A write needs all ranks, so one that changed nothing, as when cuDNN flattens weights, is left out.
        if copy.changed and not torch.equal(copy.whole, copy.shard.collectives.gather(copy.shard)):
            ShardedTensor.wrap(copy.shard).write(copy.whole)

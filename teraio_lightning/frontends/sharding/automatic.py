"""Applies `fully_shard` to a model that does not shard itself.

Each repeated block becomes one FSDP2 unit, and so does each other module that has parameters. What FSDP2
cannot shard stays whole on every rank, and model.py averages its gradients as DDP would.
"""

from __future__ import annotations

import os
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor

from teraio_lightning.errors import ConfigError
from teraio_lightning.frontends.blocks import repeated_blocks
from teraio_lightning.frontends.sharding import private
from teraio_lightning.frontends.sharding.tensor import ShardedTensor, laid_out_like
from teraio_lightning.frontends.sharding.unit import UNIT
from teraio_lightning.torch_private import base_of, in_backward, storage_of, tree_map

# An attribute of the models that were sharded here. It calls a function as if that were their forward.
RUN_AS_FORWARD = "teraio_run_as_forward"

_NEVER_CALLED = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_ADAPTERS = 0.05  # of the model's bytes: trainable parameters below this are not worth sharding


class ReplacedParameter(nn.Parameter):
    """What is left of a parameter once FSDP2 has put another in its place. Calls go to that one."""

    sharded: torch.Tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(replacement_of, (args, kwargs or {}))
        return func(*args, **kwargs)


def replacement_of(value: Any) -> Any:
    return value.sharded if type(value) is ReplacedParameter else value


def follow_replacements(optimizer: torch.optim.Optimizer) -> None:
    """For an optimizer that was given its parameters before they were sharded."""
    for group in optimizer.param_groups:
        group["params"][:] = map(replacement_of, group["params"])
    for old in [key for key in optimizer.state if type(key) is ReplacedParameter]:
        state = optimizer.state.pop(old)
        optimizer.state[old.sharded] = {
            name: laid_out_like(value, old.sharded) for name, value in state.items()
        }


def shard(module: nn.Module, mesh: DeviceMesh) -> None:
    """One unit at a time is whole on the device. Every rank gets its rows of rank 0's parameters."""
    units = _units(module)
    sharded = {parameter for _, own in units for parameter in own}
    whole = {parameter for parameter in module.parameters() if parameter not in sharded}
    for unit, own in units:
        names = {parameter: name for name, parameter in unit.named_parameters()}
        for parameter in own:
            if not parameter.is_meta:
                parameter.data = parameter.detach().to(mesh.device_type)
                dist.broadcast(parameter.data, group=mesh.get_group(), group_src=0)
        fully_shard(unit, mesh=mesh, reshard_after_forward=True, ignored_params=whole)
        for parameter in own:
            _replace(parameter, unit.get_parameter(names[parameter]))
    for unit, _ in units:
        for layer in unit.modules():
            if (
                type(layer) is nn.Linear
                and isinstance(layer.weight, DTensor)
                and "forward" not in vars(layer)
            ):
                layer.forward = partial(_linear_without_keeping_the_cast, unit, layer)  # type: ignore[method-assign]
    fully_shard(module, mesh=mesh, ignored_params=whole)  # which owns nothing, but lets the units overlap
    setattr(module, RUN_AS_FORWARD, lambda function: function())
    register_fsdp_forward_method(module, RUN_AS_FORWARD)


def _replace(old: Any, new: Any) -> None:
    new.__class__ = ShardedTensor
    old.grad, old.data = None, old.new_empty(0)
    old.__class__, old.sharded = ReplacedParameter, new


def _units(module: nn.Module) -> list[tuple[nn.Module, list[nn.Parameter]]]:
    """With the parameters of each. Inner ones come first, as `fully_shard` requires."""
    modules, blocks = dict(module.named_modules(remove_duplicate=False)), set(repeated_blocks(module))
    paths: dict[nn.Parameter, list[list[str]]] = defaultdict(list)
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if nn.parameter.is_lazy(parameter):
            raise ConfigError(f"{name} has no shape yet. Run the lazy module once in configure_model.")
        paths[parameter].append(name.split(".")[:-1])
    units: dict[str, list[nn.Parameter]] = defaultdict(list)
    unshardable = set(_unshardable(module))
    for parameter, places in paths.items():
        common = os.path.commonprefix(places)  # noqa: RUF071 (these are lists of names)
        owners = [".".join(common[: end + 1]) for end in range(len(common))]
        owners = [name for name in owners if not isinstance(modules[name], _NEVER_CALLED)]
        # A weight that is tied across blocks, or between the embedding and the head, has no unit.
        block = [name for name in owners if modules[name] in blocks] or owners[-1:] * (len(places) == 1)
        if block and parameter not in unshardable:
            units[block[0]].append(parameter)
    for own in units.values():  # a unit's gradients must have one dtype
        trained = [parameter for parameter in own if parameter.requires_grad] or own
        usual = max(trained, key=torch.numel).dtype
        own[:] = [parameter for parameter in own if parameter.dtype == usual or not parameter.requires_grad]
    return [(modules[name], units[name]) for name in sorted(units, key=lambda name: -name.count("."))]


def _unshardable(module: nn.Module) -> Iterator[nn.Parameter]:
    parameters, ignored = dict(module.named_parameters()), private.names_that_ddp_ignores(module)
    trained = sum(p.nbytes for p in parameters.values() if p.requires_grad)
    has_adapters = trained < _ADAPTERS * sum(p.nbytes for p in parameters.values())
    plain = {
        p: (id(storage_of(p)), p.storage_offset()) for p in parameters.values() if type(p) is nn.Parameter
    }
    starts = Counter(plain.values())
    for name, p in parameters.items():
        is_usual = (
            p in plain and starts[plain[p]] == 1 and p.dim() and p.is_contiguous() and p.is_floating_point()
        )
        if not is_usual or name in ignored or (has_adapters and p.requires_grad):
            yield p
    for child in module.modules():
        # These write to their weights in forward, have sparse gradients, or are replaced by SyncBatchNorm.
        is_special = getattr(child, "max_norm", None) or getattr(child, "sparse", None) is True
        if is_special or isinstance(child, nn.RNNBase) or hasattr(child, "running_mean"):
            yield from child.parameters(recurse=False)


def _linear_without_keeping_the_cast(unit: nn.Module, layer: nn.Linear, input: torch.Tensor) -> torch.Tensor:
    """Autocast would keep a 16-bit copy of each gathered weight for backward: a whole model on every rank.

    This frees the copy as FSDP2 frees the weight, and makes it again in backward, with the same bits.
    """
    weight, device = layer.weight, input.device.type
    casts = (
        torch.is_autocast_enabled(device) and weight.dtype == torch.float32 and type(weight) is nn.Parameter
    )
    if torch.compiler.is_compiling() or not (casts and torch.is_grad_enabled()) or in_backward():
        return nn.functional.linear(input, weight, layer.bias)
    cast = weight.to(dtype := torch.get_autocast_dtype(device))
    output = nn.functional.linear(input, cast, layer.bias)
    saved, size = weakref.ref(storage_of(cast)), cast.nbytes

    def cast_again(_: Any) -> None:
        if (storage := saved()) is not None:
            getattr(unit, UNIT).enter_backward()
            storage.resize_(size)
            weight.new_empty(0, dtype=dtype).set_(storage).view(weight.shape).copy_(weight.detach())

    # The hook goes on the view's base, since an in-place operator would replace the view's own node.
    if node := (output if (base := base_of(output)) is None else base).grad_fn:
        node.register_prehook(cast_again)
        storage_of(cast).resize_(0)
    return output
